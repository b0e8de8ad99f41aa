"""Joint noise between real daemons: what a window costs, random kills, and a member that sends rubbish."""

import random
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from wardmesh.experiments.evaluation import auroc_of
from wardmesh.experiments.faults.node import Node, until
from wardmesh.experiments.faults.visits import visits
from wardmesh.experiments.faults.witnessed import RUBBISH, Witnessed, witness
from wardmesh.experiments.launch.launch import found_replays
from wardmesh.experiments.plan.plan import Plan
from wardmesh.models.privacy.ledger import Budget
from wardmesh.node.live import Live
from wardmesh.node.setup.settings import JointTerms
from wardmesh.node.store import facts
from wardmesh.node.store.learning import backlog, versions
from wardmesh.node.store.pseudonyms import Pseudonyms
from wardmesh.node.store.sharing import held

PATIENCE_S = 900.0
FILE_ROWS = 60
_QUICK = JointTerms(deadline=3.0, tick=0.05)
_SPENT = """SELECT patient, total(cost) FROM (SELECT patient, cost FROM charges
UNION ALL SELECT patient, coalesce(own_cost, cost) FROM spent JOIN ledger USING (entry)) GROUP BY patient"""


@dataclass(frozen=True)
class Window:
    members: int
    records: int
    questions: int
    closed: int
    """The daemons that released the joint model."""
    alarmed: int
    """Those that raise an alarm of joint noise. Neither count includes the member that died or lied."""
    cpu_s: float
    """Of all daemons from their start, with learning the records and building each mesh model."""
    seconds: float
    gains: list[float]
    """Each honest member's AUROC with its peers, less that alone."""


@dataclass(frozen=True)
class Kills:
    kills: int
    in_windows: int
    """The kills of a node that was in a joint window."""
    kept: int
    void: int
    """Windows, at all nodes together."""
    records: int
    released: int
    most_spent: float
    """The largest share of a budget that any patient has spent, by the ledger."""
    uncharged: int
    """Patients whose records were in shares that left, for more than the ledger has charged them."""
    answered_twice: int
    not_learned: int


@contextmanager
def _cluster() -> Iterator[Witnessed]:
    with tempfile.TemporaryDirectory() as root, Witnessed(Path(root)) as cluster:
        yield cluster


def _wait(cluster: Witnessed, condition: Callable[[], object], poll_s: float = 0.5) -> None:
    def holds() -> object:
        cluster.require_running()
        return condition()

    until(holds, PATIENCE_S, poll_s)


def _shares(node: Node) -> int:
    return int(node.rows("SELECT count(*) FROM shares")[0][0])


def _is_in_window(node: Node) -> bool:
    return bool(node.rows("SELECT 1 FROM joint_state WHERE part = 'position'"))


def window(plan: Plan, *, rubbish: bool = False) -> Window:
    """A backfill at every member, by default settings. The last is killed in mid-round, or sends rubbish."""
    with _cluster() as cluster:
        nodes = [Node(folder.path, cluster) for folder in found_replays(plan, cluster.root).values()]
        *honest, last = nodes
        if rubbish:
            (last.path / RUBBISH).touch()
        began = time.monotonic()
        for node in nodes:
            node.start()
        if not rubbish:
            _wait(cluster, lambda: _shares(last) >= 3, poll_s=0.1)
            cluster.kill(last.path)

        def has_ended(node: Node) -> bool:
            if not _shares(node) or _is_in_window(node) or node.read(backlog.count_to_learn):
                return False
            heard = node.read(held.by_sender)
            settled = node.read(facts.SETTLED.get) >= max((each.at for each in heard.values()), default=0)
            return settled and (rubbish or len(heard) >= len(honest) - 1)

        _wait(cluster, lambda: all(map(has_ended, honest)))
        cpu_s, seconds = cluster.cpu_s(), time.monotonic() - began
        models = [node.read(versions.load).model for node in honest]
        return Window(
            members=len(nodes),
            records=len(plan.pooled),
            questions=_shares(honest[0]),
            closed=sum(bool(node.count("windows")) for node in honest),
            alarmed=sum(any(a.kind.startswith("joint") for a in node.status().alarms) for node in honest),
            cpu_s=cpu_s,
            seconds=seconds,
            gains=[(auroc_of(m.mesh, plan.test) or 0) - (auroc_of(m.alone, plan.test) or 0) for m in models],
        )


def kills(members: int, count: int, seed: int) -> Kills:
    """Windows follow each other without a pause. Each patient comes twice, in two files."""
    rng, in_windows, files = random.Random(seed), 0, Counter[str]()
    with _cluster() as cluster:
        names = [f"member{number}" for number in range(members)]
        nodes = cluster.run(*names, strategy="replay", every=2.0, joint_noise=_QUICK)

        def feed(node: Node) -> None:
            frame = visits(files[node.name] * FILE_ROWS, FILE_ROWS)
            node.drop(frame.assign(patient=[f"p{_patient(serial)}" for serial in frame.serial]))
            files[node.name] += 1

        for _ in range(count):
            feed(rng.choice(nodes))
            _wait(cluster, lambda: all(Live.read(each.folder) for each in nodes), poll_s=0.05)
            time.sleep(rng.expovariate(1 / 1.5))
            victim = rng.choice(nodes)
            cluster.kill(victim.path)
            in_windows += _is_in_window(victim)
            victim.start()
        _wait(cluster, lambda: not any(any((node.path / "inbox").glob("*.csv")) for node in nodes))
        _wait(cluster, lambda: all(node.read(backlog.is_empty) for node in nodes))
        cluster.stop([node.path for node in nodes])
        return _account(nodes, count, in_windows, {name: FILE_ROWS * files[name] for name in names})


def _patient(serial: int) -> int:
    return serial // (2 * FILE_ROWS) * FILE_ROWS + serial % FILE_ROWS


def _account(nodes: list[Node], count: int, in_windows: int, offered: dict[str, int]) -> Kills:
    most, uncharged, twice = 0.0, 0, 0
    for node in nodes:
        lines, answers, witnessed = witness(node.path), defaultdict(set), Counter[int]()
        for line in lines:
            if "sent" in line and line["step"]:
                answers[line["window"], line["step"]].add(line["sent"])
        sent = set().union(*answers.values())
        for line in lines:
            if line.get("made") in sent:
                witnessed.update(dict.fromkeys(map(_patient, line["serials"]), line["cost"]))
        spent = dict(node.rows(_SPENT))
        keys = Pseudonyms(node.folder.secret()).of("patient", (f"p{each}" for each in witnessed))
        uncharged += sum(
            cost > spent.get(key, 0) + 1e-9 for key, cost in zip(keys, witnessed.values(), strict=True)
        )
        twice += sum(len(each) > 1 for each in answers.values())
        most = max(most, max(spent.values(), default=0) / Budget().rho)
    return Kills(
        kills=count,
        in_windows=in_windows,
        kept=sum(node.count("windows") for node in nodes),
        void=sum(node.log.count("window is void") for node in nodes),
        records=sum(offered.values()),
        released=sum(node.count("released") + node.count("not_yet_released") for node in nodes),
        most_spent=most,
        uncharged=uncharged,
        answered_twice=twice,
        not_learned=sum(abs(offered[node.name] - node.count("learned")) for node in nodes),
    )
