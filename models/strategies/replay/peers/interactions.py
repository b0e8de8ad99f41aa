"""What the peers' gradients along their gated features say about our own interactions.

Members' gates are much alike, since each is the risk score or a principal component. So a peer's are taken
to be ours, but for their signs.
"""

from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np

from wardmesh.models.encoding import Floats
from wardmesh.models.glm.blocks import times
from wardmesh.models.glm.laplace import discount
from wardmesh.models.strategies.replay.local.memory import LocalMemory
from wardmesh.models.strategies.replay.peers.weighting import Consensus
from wardmesh.models.strategies.replay.release.interactions import GatedCurvature, can_interact


def interaction_advice(memory: LocalMemory, consensus: Consensus) -> Floats | None:
    """The change of the memory's weights, beside the advice on its main effects.

    A peer's interactions lose as much of their worth as its main effects did. A peer with other columns has
    other gates, and is left out.
    """
    expansion, width, panel = memory.expansion, memory.expansion.encoding.width, consensus.evidence.panel
    claims = zip(panel.peers, panel.readings[-1].worth, consensus.reading.worth, strict=True)
    peers = [
        (theirs, given * np.minimum(1, theirs.reading.worth / (claimed + 1e-9)) + 1e-9)
        for peer, claimed, given in claims
        if (theirs := peer.release.generator.interactions) and theirs.expansion.keys == expansion.keys
    ]
    if not (peers and memory.gates.any() and can_interact(expansion)):
        return None
    ours, groups = memory.main_effects, expansion.groups[width:]
    curvature = GatedCurvature(memory.past.curvature, memory.records, ours.prior)
    main, gated = ours.weights + consensus.advice, memory.past.weights[:, 1 + width :]
    precision = memory.records * curvature.slope + np.diag(memory.precisions[groups])
    # Our weights have an error too, which shows in every peer's residuals.
    unsure = (curvature.slope * np.linalg.solve(precision, curvature.slope)).sum(axis=1)
    along = times(ours.curvature.scatter.sum(axis=0, keepdims=True), memory.gates[:-1, 1:])
    readings = []
    for theirs, worth in peers:
        signs = np.sign((theirs.gates[:-1, 1:] * along).sum(axis=1))
        gradient = theirs.reading.gradient * np.append(np.float32(1), signs[groups - 1])
        reading = replace(theirs.reading, gradient=gradient, worth=worth)
        residual = curvature.residual(reading, main, gated)
        variances = np.diagonal(curvature.covariance(reading), axis1=1, axis2=2) / reading.worth[:, None]
        readings.append(reading * discount(float((residual**2 / (variances + unsure)).sum()), residual.size))
    reading = reduce(add, readings)
    return curvature.step(reading, curvature.residual(reading, main, gated), precision)
