"""A plan, run by one real daemon for each hospital."""

import math
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from wardmesh.experiments.launch.daemons import Daemons, found_mesh
from wardmesh.experiments.member import Trace
from wardmesh.experiments.plan.plan import Plan, Site
from wardmesh.experiments.polling import poll_daemons
from wardmesh.models.registry import strategy_named
from wardmesh.models.strategy import RELEASE
from wardmesh.node.live import Live
from wardmesh.node.runtime.backfill import store_history
from wardmesh.node.runtime.replayer import PATIENCE_S
from wardmesh.node.setup.configuration import Setup
from wardmesh.node.setup.folder import Folder
from wardmesh.node.setup.settings import (
    DEFAULT_LONGEST_WINDOW,
    DEFAULT_PERIOD,
    Consortium,
    IntakeSettings,
    JointTerms,
    NodeConfig,
    Privacy,
    ReplayFile,
    Voting,
    Windows,
)
from wardmesh.node.store import facts
from wardmesh.node.store.database import Database
from wardmesh.node.store.intake.cases import SharedKey
from wardmesh.node.store.learning import versions
from wardmesh.node.store.learning.backlog import count_to_learn
from wardmesh.node.store.sharing import held, joint
from wardmesh.node.store.sharing.releases import last_version, ledger_size
from wardmesh.node.store.sharing.windows import latest_sizes
from wardmesh.node.web.access import dashboard_link
from wardmesh.protocol.names import member_name
from wardmesh.streams.documents import validate
from wardmesh.streams.errors import InputError

REPLAY_FILE = "replay.npz"
MAX_DAEMONS = 50
RESTARTS = 3
POLL_S = 0.1


@dataclass(frozen=True)
class DaemonProgress:
    """How far one daemon has come."""

    batches: int
    records: int
    releases: int
    peers: int
    """Those from which it has stored a message."""


Watcher = Callable[[Mapping[str, DaemonProgress]], None]


class Launched:
    def __init__(self, plan: Plan, folders: Mapping[str, Folder], daemons: Daemons, stack: ExitStack) -> None:
        self.folders = folders
        self._plan = plan
        self.daemons = daemons
        self._databases = {site: stack.enter_context(folder.open()) for site, folder in folders.items()}
        self._deaths: Counter[str] = Counter()

    def standings(self) -> dict[str, DaemonProgress]:
        return {site: self._standing(site) for site, database in self._databases.items()}

    def dashboards(self) -> dict[str, str]:
        """The links of those that are up, each with its token."""
        return {
            site: dashboard_link(folder, live.address)
            for site, folder in self.folders.items()
            if (live := Live.read(folder)) and live.address
        }

    def finish(self, watcher: Watcher = lambda _: None) -> dict[str, Trace]:
        """Wait until every replay has ended and every last release has been learned from."""
        deadline = math.inf
        while True:
            self.revive()
            watcher(standings := self.standings())
            if all(each.batches == self._plan.batches for each in standings.values()):
                deadline = min(deadline, time.monotonic() + PATIENCE_S)
                if not (behind := self._behind()):
                    break
                if time.monotonic() > deadline:
                    raise InputError(f"{behind} never took in its peers' last releases; see its node.log")
            time.sleep(POLL_S)
        for folder in self.folders.values():
            (folder.path / REPLAY_FILE).unlink(missing_ok=True)
        traces = {site: self._trace(site) for site in self.folders}
        if poll_daemons(self._plan, self.folders, traces):
            for site, trace in traces.items():
                trace.messages, trace.bytes_sent = ledger_size(self._databases[site])
        return traces

    def revive(self) -> None:
        """Start again any daemon that has died. It goes on from its database."""
        for site, folder in self.folders.items():
            status = self.daemons.status(folder.path)
            if status is None:
                continue
            self._deaths[site] += 1
            if status > 0 or self._deaths[site] > RESTARTS:
                log = folder.path / "node.log"
                last = log.read_text(errors="replace").strip().rpartition("\n")[2].removeprefix("wardmesh: ")
                raise InputError(f"the daemon of {site} stopped: {last} (see {log})")
            self.daemons.start(folder.path)

    def _standing(self, site: str) -> DaemonProgress:
        database, batches = self._databases[site], self._plan.batches
        with database.snapshot():
            counts, done = database.counts(), len(facts.REPLAYED.get(database))
            if _is_backfill(self._plan):
                learned = counts.get("learned", 0)
                done = (batches - 1) * learned // max(1, learned + count_to_learn(database))
                done = batches if _has_backfilled(database) else done
            peers = len(held.by_sender(database))
        return DaemonProgress(done, counts.get("learned", 0), counts.get("windows", 0), peers)

    def _behind(self) -> str | None:
        """A site that has yet to learn from a release, such as one that a revived node made late."""
        sent = {member_name(site): last_version(each, RELEASE) for site, each in self._databases.items()}
        for site, database in self._databases.items():
            taken = {name: each.version for name, each in held.by_sender(database, RELEASE).items()}
            if any(taken.get(name, 0) != last for name, last in sent.items() if name != member_name(site)):
                return site
            if any(each.at > facts.SETTLED.get(database) for each in held.by_sender(database).values()):
                return site
        return None

    def _trace(self, site: str) -> Trace:
        database = self._databases[site]
        numbers = dict(enumerate(facts.REPLAYED.get(database))) | {
            self._plan.batches - 1: versions.latest(database)
        }
        loaded = {number: versions.load(database, number).model for number in set(numbers.values()) if number}
        messages, size = ledger_size(database)
        live = Live.read(self.folders[site])
        releases = database.counts().get("windows", 0)
        return Trace(
            {batch: loaded[number] for batch, number in numbers.items() if number},
            messages=messages,
            bytes_sent=size,
            rejected=live.dropped.get("rejected", 0) if live else 0,
            releases=releases,
            released_records=sum(latest_sizes(database, releases)),
        )


def found_replays(plan: Plan, out: Path, pace: float = 0.0) -> dict[str, Folder]:
    """Nodes in `out`/nodes that will replay the plan, a batch taking `pace` seconds at least."""
    if len(plan.sites) > MAX_DAEMONS:
        raise InputError(f"{len(plan.sites)} daemons are too many for one machine; use `wardmesh simulate`")
    folders = {site: Folder(out / "nodes" / site) for site in plan.sites}
    configs = {folders[name].path: _config(plan, name, site, pace) for name, site in plan.sites.items()}
    consortium = Consortium(
        name=plan.schema.name,
        strategy=plan.strategy,
        seed=plan.seed,
        settings=dict(plan.settings),
        joint_noise=_joint_terms(plan),
    )
    # A replay numbers its rows, which lets a node follow patients in a table that has no ids.
    numbered = plan.schema.patient and not plan.schema.id
    found_mesh(configs, consortium, plan.schema.model_copy(update={"id": "row"} if numbered else {}))
    if plan.strategy == "vote":
        SharedKey.create(*folders.values())
    # A span starts with a period and lies wholly in the past, so that no release waits for its time to leave.
    start = ((time.time() - (plan.span or 0)) // DEFAULT_PERIOD - 1) * DEFAULT_PERIOD
    for name, site in plan.sites.items():
        if _is_backfill(plan):
            with folders[name].open() as database:
                store_history(database, Setup.load(folders[name].path), site.replay.records, lambda _: None)
        else:
            span = site.replay.span and replace(site.replay.span, start=start)
            replace(site.replay, span=span).save(folders[name].path / REPLAY_FILE)
        if site.mapping:
            shutil.copyfile(site.mapping, folders[name].mapping)
    return folders


@contextmanager
def launched(
    plan: Plan, out: Path, pace: float = 0.0, starter: Callable[[], Daemons] = Daemons
) -> Iterator[Launched]:
    folders = found_replays(plan, out, pace)
    with starter() as daemons, ExitStack() as stack:
        for folder in folders.values():
            daemons.start(folder.path)
        yield Launched(plan, folders, daemons, stack)


def launch(plan: Plan, out: Path) -> dict[str, Trace]:
    with launched(plan, out) as mesh:
        return mesh.finish()


def _is_backfill(plan: Plan) -> bool:
    """Whether the nodes take their rows as history. A strategy of rounds would wait a week for its next."""
    return plan.backfill and RELEASE in strategy_named(plan.strategy).kinds


def _joint_terms(plan: Plan) -> JointTerms | None:
    if plan.budget is None or plan.colluders is None:
        return None
    return JointTerms(epsilon=plan.budget.epsilon, delta=plan.budget.delta, colluders=plan.colluders)


def _config(plan: Plan, name: str, site: Site, pace: float) -> NodeConfig:
    budget: dict[str, object] = {"accept_without_guarantee": [plan.strategy]}
    if plan.budget:
        budget = {"epsilon": plan.budget.epsilon, "delta": plan.budget.delta}
        budget |= {"joint_noise": plan.colluders is not None, "colluders": plan.colluders}
    return NodeConfig(
        name=member_name(name),
        privacy=validate(Privacy, budget | {"distinct_patients": not plan.schema.patient}, "the options"),
        windows=Windows()
        if plan.windows and not _is_backfill(plan)
        else Windows(longest=DEFAULT_LONGEST_WINDOW),
        intake=IntakeSettings(absent=site.absent),
        vote=Voting(answers_per_day=len(plan.test) + 10_000) if plan.strategy == "vote" else None,
        replay=None if _is_backfill(plan) else ReplayFile(file=REPLAY_FILE, pace=pace),
    )


def _has_backfilled(database: Database) -> bool:
    """Its history is learned, has met its window or cannot, and is in the model that it serves."""
    waiting = facts.BACKFILLING.get(database) and not joint.TROUBLE.get(database)
    if waiting or joint.JOINED.get(database) or count_to_learn(database):
        return False
    learned, model = database.counts().get("learned", 0), versions.load_latest(database)
    return not learned or bool(facts.UNFIT.get(database) or (model and model.records == learned))
