"""One FedAvg job, which wardmesh's daemons and Flower's sites can each be made to run."""

import json
import os
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from wardmesh.experiments.plan import Plan, RunOptions, make_plan
from wardmesh.experiments.rivals.environment import ONE_THREAD, Environment
from wardmesh.experiments.rivals.flower import Route, run_flower
from wardmesh.experiments.rivals.flower_job import Job, Training
from wardmesh.experiments.rivals.processes import Cost, processes
from wardmesh.models.averaging.fedavg import FedAvgSettings, Perceptron
from wardmesh.models.classifier import Classifier
from wardmesh.models.encoding import Encoding
from wardmesh.models.metrics import score
from wardmesh.models.mlp import MLP
from wardmesh.node.folder import Folder
from wardmesh.node.store import versions
from wardmesh.node.store.database import Database

HIDDEN = (104, 48)
"""About 100 KB of weights on the built-in cohort's columns."""
BATCH = 64
RATE = 0.01


@dataclass(frozen=True)
class Outcome:
    cost: Cost
    auroc: float | None


@dataclass(frozen=True)
class Contest:
    """`rounds` of one epoch each, among five sites that share `visits` of the built-in cohort."""

    visits: int
    rounds: int
    seed: int

    @cached_property
    def plan(self) -> Plan:
        return make_plan(RunOptions(rows=self.visits, batches=1, seed=self.seed))

    @property
    def settings(self) -> dict[str, Any]:
        """Flower's FedAvg does not mask updates, slow down or penalise weights, so ours does none of that."""
        training = {"hidden": HIDDEN, "batch_size": BATCH, "rate": RATE, "optimiser": "momentum"}
        return {**training, "rounds": self.rounds, "decay": 1, "penalty": 0, "masked": False}

    def on_flower(self, environment: Environment, route: Route, training: Training, folder: Path) -> Outcome:
        encoding = Encoding(self.plan.schema)
        learner = Perceptron(encoding, FedAvgSettings(**self.settings))
        start = MLP.shape(encoding, HIDDEN).matrices(learner.initial(np.random.default_rng(self.seed)))
        records = [site.labelled for site in self.plan.sites.values()]
        sites = [(np.ascontiguousarray(encoding.features(each.values)), each.labels) for each in records]
        job = Job(len(sites), self.rounds, training, BATCH, RATE)
        cost, weights = run_flower(environment, route, job, start, sites, folder)
        return Outcome(cost, self._auroc(learner.classifier(np.concatenate(weights, axis=None))))

    def on_wardmesh(self, folder: Path, *, fedavg: bool = True) -> Outcome:
        """By `wardmesh launch`, whose own work counts too. Without `fedavg`, one private release each."""
        command = [sys.executable, "-P", "-m", "wardmesh.cli", "launch", "--keep-running", "--out=run"]
        command += [f"--rows={self.visits}", "--batches=1", f"--seed={self.seed}"]
        if fedavg:
            command += ["--strategy=fedavg", "--no-privacy"]
            command += [f"--set={key}={json.dumps(value)}" for key, value in self.settings.items()]
        nodes = [Folder(folder / "run" / "nodes" / name) for name in self.plan.sites]
        folder.mkdir(parents=True)
        with processes(folder, {**os.environ, **ONE_THREAD}) as running, ExitStack() as stack:
            running.start("launch", command, sites="its children")
            running.wait(lambda: all(node.config.exists() for node in nodes))
            databases = [stack.enter_context(node.open()) for node in nodes]
            cost = running.measure(lambda: min(map(self._completed, databases)), self.rounds)
            return Outcome(cost, self._auroc(versions.load(databases[0]).model.mesh))

    def _completed(self, node: Database) -> int:
        """A node sends an update once it has the last round's model, and serves the final one."""
        if node.fact("replay_finished"):
            return self.rounds
        return int(node.value("SELECT max(version) FROM ledger WHERE kind = 'update'") or 1) - 1

    def _auroc(self, classifier: Classifier) -> float | None:
        test = self.plan.test[self.plan.test.labels >= 0]
        return score(test.labels, classifier.predict(test.values)).auroc
