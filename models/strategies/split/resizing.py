"""Carrying a stored state to another default cut, after an upgrade or an edit of the schema."""

from collections.abc import Mapping

import numpy as np

from wardmesh.models.classifier import State
from wardmesh.models.nn.mlp import Layers, Weights
from wardmesh.models.strategies.split.network import CUTS, OFFSET, Segment, SplitNetwork

_EARLIEST_CUT = 32  # the default of release 0.1.0


def resized(state: Mapping[str, State], network: SplitNetwork) -> Mapping[str, State]:
    """The state with the cut of `network`, which is for the schema that it was stored under.

    An added unit starts as any first layer's does, and the top does not heed it yet, so predictions stay as
    they were. A dropped unit leaves its usual output in the top's biases. A turn in progress is taken again.
    """
    standing, (cut, *above) = state["standing"], network.top.sizes
    tops = {Layers(each, *above).size: each for each in (_EARLIEST_CUT, *CUTS)}
    old = tops.get(len(standing["top"]["tensor"]), cut)
    if old == cut:
        return state
    stored, kept = Layers(old, *above), min(old, cut)

    def first(weights: Weights) -> Weights:
        result = network.initial[: network.first.size].copy()
        result.reshape(-1, cut)[:, :kept] = weights.reshape(-1, old)[:, :kept]
        return result

    def top(weights: Weights) -> Weights:
        result = stored.carry_inputs(weights, np.append(np.arange(kept), np.full(cut - kept, -1)))
        dropped = stored.matrices(weights)[0][kept:-1]
        network.top.matrices(result)[0][-1] += OFFSET / old**0.5 * dropped.sum(axis=0)
        return result

    def whole(weights: Weights) -> Weights:
        return np.concatenate([first(weights[: -stored.size]), top(weights[-stored.size :])])

    alone = state["alone"]["part"]
    return {
        **state,
        "first": state["first"] | {"part": Segment.at(first(state["first"]["part"][0]))},
        "alone": {"part": alone and Segment.at(whole(alone[0]))},
        "standing": {
            "top": standing["top"] | {"tensor": top(standing["top"]["tensor"])},
            "owed": standing["owed"],
            "window_closed": standing["window_closed"],
        },
    }
