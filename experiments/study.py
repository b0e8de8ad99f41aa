"""One run with everything that the benchmarks measure of it, so that they can share it."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import BaseModel

from wardmesh.experiments.continual import Diffusion, Retention, diffusion, retention
from wardmesh.experiments.evaluation import Judged, averaged
from wardmesh.experiments.plan import Plan, RunOptions, make_plan
from wardmesh.experiments.results import Results, Which, evaluate
from wardmesh.experiments.simulator import Simulator, Trace

MAX_DETAILED_HOSPITALS = 12
"""Beyond this a study has final scores only: the rest would cost more than the learning."""


class Study(BaseModel):
    results: Results
    cpu_seconds: float | None
    """Of all the members' learning, in the simulator."""
    retention: Retention | None
    diffusion: Diffusion | None

    def scores(self, which: Which = "mesh") -> Judged:
        """The mean over the hospitals."""
        return averaged([getattr(site, which) for site in self.results.sites.values()])


def study(options: RunOptions) -> Study:
    plan = make_plan(options)
    started = time.thread_time()
    traces = Simulator(plan, keep=None if len(plan.sites) <= MAX_DETAILED_HOSPITALS else ()).run()
    return _measured(plan, traces, time.thread_time() - started)


def study_daemons(options: RunOptions) -> Study:
    from wardmesh.experiments.launch import launch

    plan = make_plan(options)
    with TemporaryDirectory() as folder:
        return _measured(plan, launch(plan, Path(folder)), None)


def _measured(plan: Plan, traces: dict[str, Trace], cpu_seconds: float | None) -> Study:
    detailed = len(plan.sites) <= MAX_DETAILED_HOSPITALS
    by_hospital = detailed and plan.test_is_held_out
    return Study(
        results=evaluate(plan, traces, pooled=False, curves=detailed),
        cpu_seconds=cpu_seconds,
        retention=retention(plan, traces) if by_hospital else None,
        diffusion=diffusion(plan, traces) if by_hospital and len(plan.sites) > 1 else None,
    )
