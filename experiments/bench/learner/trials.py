"""One run of the default strategy, perhaps with something done to its hospitals, and what it scores."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from wardmesh.experiments.bench.figures import difference
from wardmesh.experiments.evaluation import Holdout, HoldoutScores, averaged
from wardmesh.experiments.plan.plan import Plan
from wardmesh.experiments.reports.page import Estimate
from wardmesh.experiments.simulator import Simulator, Tamper
from wardmesh.models.strategies.replay.strategy import Replay
from wardmesh.models.strategy import Context, Effects, Message, Strategy
from wardmesh.streams.records import Records


class _Sender(Replay):
    """Makes the same releases as any member, and saves the time of learning a model that nobody scores."""

    def learn(self, batch: Records) -> Effects:
        return ()

    def receive(self, message: Message) -> Effects:
        return ()

    def settle(self) -> None:
        """Under joint noise it would have a model of the joint release."""


@dataclass(frozen=True)
class MeshScores:
    """Means over the scored hospitals."""

    alone: HoldoutScores
    mesh: HoldoutScores
    shares: dict[str, float]
    """Of each peer in their mesh models."""


def simulated(
    plan: Plan, scored: Collection[str], tamper: Tamper | None = None, keep: Collection[int] | None = ()
) -> Simulator:
    def build(context: Context) -> Strategy:
        return (Replay if context.name in scored else _Sender)(context)

    simulator = Simulator(plan, build=build, tamper=tamper, keep=keep)
    simulator.run()
    return simulator


def mesh_scores(simulator: Simulator) -> MeshScores:
    plan = simulator.plan
    holdout = Holdout.of(plan.schema, plan.test, Records.empty(plan.schema))
    models = {name: model for name, trace in simulator.traces.items() if (model := trace.model_after())}
    weights = [simulator.members[name].strategy.peer_weights() for name in models]
    return MeshScores(
        alone=averaged(
            [holdout.score(model.alone, plan.sites[name].absent) for name, model in models.items()]
        ),
        mesh=averaged([holdout.score(model.mesh, plan.sites[name].absent) for name, model in models.items()]),
        shares={
            peer: float(np.mean(held))
            for peer in plan.sites
            if (held := [w[peer] for w in weights if peer in w])
        },
    )


def auroc(outcomes: Sequence[MeshScores], which: str = "mesh") -> Estimate | None:
    return Estimate.of([getattr(each, which).auroc for each in outcomes])


def auroc_gain(outcomes: Sequence[MeshScores], others: Sequence[MeshScores]) -> Estimate | None:
    """The mesh models' AUROC less that in `others`, paired by seed."""
    return difference([each.mesh for each in outcomes], [each.mesh for each in others])
