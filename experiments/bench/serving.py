"""How soon a daemon answers one prediction, idle and while it trains; and `predict` on a million rows."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from http.client import HTTPConnection
from itertools import count, cycle
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from pandas import DataFrame

from wardmesh.experiments.daemons import Daemons, found_mesh
from wardmesh.experiments.page import Cell, Section, Table
from wardmesh.experiments.workbench import Bench
from wardmesh.node.config import Consortium, NodeConfig, Windows
from wardmesh.node.folder import Folder, Setup
from wardmesh.node.web.access import token
from wardmesh.streams.errors import InputError
from wardmesh.streams.export import to_frame, write_csv

FULL_SIZE = 1_000_000
PHASE_S = 15.0
GAP_S = 0.005
"""Between requests, so that they meet the training thread at any point of its work."""
BATCH = 1_000
WINDOW_S = 3.0
PATIENCE_S = 240.0

_PANDAS = """
import sys, numpy, pandas
rows = len(pandas.read_csv(sys.argv[1]))
answers = numpy.random.default_rng(0).random((rows, int(sys.argv[2])), numpy.float32)
pandas.DataFrame(answers).to_csv(sys.stdout, index=False)
"""


class _Client:
    def __init__(self, folder: Folder) -> None:
        self._connection = HTTPConnection(*Setup.load(folder.path).config.http.address, timeout=PATIENCE_S)
        self._headers = {"Authorization": f"Bearer {token(folder)}", "Content-Type": "application/json"}

    def send(self, path: str, body: bytes | None = None) -> None:
        self._connection.request("POST" if body else "GET", path, body, self._headers)

    def answer(self) -> Any:
        response = self._connection.getresponse()
        content = json.loads(response.read())
        if response.status != 200:
            raise InputError(f"the daemon answered {response.status}: {content['detail']}")
        return content

    def wait_for(self, field: str) -> None:
        """Until the daemon is up, and its status has `field`, or has it for each peer."""
        deadline = time.monotonic() + PATIENCE_S
        while time.monotonic() < deadline:
            try:
                self.send("/v1/status")
                status = self.answer()
                if all(each[field] for each in ([status] if field in status else status["peers"])):
                    return
            except ConnectionRefusedError:
                self.close()
            time.sleep(0.25)
        raise InputError(f"the daemon has no {field} after {PATIENCE_S:g} s")

    def close(self) -> None:
        self._connection.close()


def run(bench: Bench, rows: int = FULL_SIZE, phase_s: float = PHASE_S) -> Section:
    roles = {"id": "visit", "patient": "person", "time": None, "label_time": None, "label_delay": 0}
    schema = bench.plan.schema.model_copy(update=roles)
    frame = to_frame(bench.plan.pooled, schema)
    features = frame[list(schema.columns)]
    with tempfile.TemporaryDirectory() as scratch, Daemons() as daemons:
        ours, peer = folders = [Folder(Path(scratch, name)) for name in ("ours", "peer")]
        configs = {
            f.path: NodeConfig(name=f.path.name, windows=Windows(release_every=WINDOW_S)) for f in folders
        }
        found_mesh(configs, Consortium(name=schema.name), schema)
        batches = _batches(frame)
        questions = [_body(features.iloc[[row]]) for row in range(min(500, len(frame)))]
        _warm_up(daemons, folders, batches)
        daemons.stop([peer.path])
        process = psutil.Process(daemons.processes[ours.path].pid)
        training = _latencies(ours, process, questions, batches, phase_s)
        peak = daemons.peak_mib(ours.path)
        daemons.stop([ours.path])
        ours.config.write_text(ours.config.read_text().replace(f'"{WINDOW_S:g}s"', '"3650d"'))
        daemons.start(ours.path)
        idle = _latencies(ours, psutil.Process(daemons.processes[ours.path].pid), questions, None, phase_s)
        daemons.stop([ours.path])
        load = psutil.getloadavg()[0]
        bulk = _bulk(ours, features, rows, 2 * len(schema.classes))
    columns = ["The node is", "Requests", "Median ms", "99th percentile ms", "Daemon's CPU", "Models served"]
    note = f"One record of {len(schema.columns)} columns, explained. The daemon peaked at {peak:.0f} MiB."
    note += f" The machine's load was {load:.1f} on {psutil.cpu_count()} cores."
    return Section("Serving", [Table("A single prediction", columns, [idle, training], note), bulk])


def _body(rows: DataFrame) -> bytes:
    return f'{{"records": {rows.to_json(orient="records")}}}'.encode()


def _batches(frame: DataFrame) -> Iterator[bytes]:
    """Without end: the rows repeat under new ids."""
    for start in count(0, BATCH):
        numbers = np.arange(start, start + BATCH)
        yield _body(frame.iloc[numbers % len(frame)].assign(visit=numbers, person=numbers))


def _warm_up(daemons: Daemons, folders: list[Folder], batches: Iterator[bytes]) -> None:
    """Until the first has a model in which its peer has a share."""
    for folder in folders:
        daemons.start(folder.path)
    for folder in reversed(folders):
        with closing(_Client(folder)) as client:
            client.wait_for("running")
            client.send("/v1/records", next(batches))
            client.answer()
    with closing(_Client(folders[0])) as client:
        client.wait_for("weight")


def _latencies(
    folder: Folder,
    process: psutil.Process,
    questions: list[bytes],
    batches: Iterator[bytes] | None,
    phase_s: float,
) -> list[Cell]:
    """With `batches`, each new model is followed at once by more records to learn."""
    seconds: list[float] = []
    versions: set[int] = set()
    with closing(_Client(folder)) as asking, closing(_Client(folder)) as feeding:
        asking.wait_for("model")
        began, cpu = time.monotonic(), sum(process.cpu_times()[:2])
        for question in cycle(questions):
            sent = time.perf_counter()
            asking.send("/v1/predict", question)
            version = asking.answer()["model_version"]
            seconds.append(time.perf_counter() - sent)
            if batches and version not in versions:
                if versions:
                    feeding.answer()
                feeding.send("/v1/records", next(batches))
            versions.add(version)
            if (elapsed := time.monotonic() - began) > phase_s:
                break
            time.sleep(GAP_S)
    share = (sum(process.cpu_times()[:2]) - cpu) / elapsed
    median, slow = (1000 * np.percentile(seconds, [50, 99])).tolist()
    return ["training" if batches else "idle", len(seconds), median, slow, f"{share:.0%}", len(versions)]


def _bulk(folder: Folder, features: DataFrame, rows: int, answers: int) -> Table:
    path = folder.path.with_name("rows.csv")
    with path.open("wb") as file:
        for start in range(0, rows, len(features)):
            write_csv(features[: rows - start], file, header=not start)
    commands = {
        "wardmesh predict": ["-m", "wardmesh.cli", "predict", str(folder.path), str(path)],
        "pandas, only reading and writing": ["-c", _PANDAS, str(path), str(answers)],
    }
    lines: list[list[Cell]] = []
    for name, arguments in commands.items():
        began, cpu = time.monotonic(), _children_s()
        with path.with_name("answers.csv").open("wb") as out:
            subprocess.run([sys.executable, "-P", *arguments], stdout=out, check=True)
        lines.append([name, time.monotonic() - began, _children_s() - cpu])
    title = f"{rows:,} rows, {path.stat().st_size / 1e6:,.0f} MB of CSV"
    return Table(title, ["", "Wall s", "CPU s"], lines, "Each in a process of its own, start-up included.")


def _children_s() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
