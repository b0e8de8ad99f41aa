"""The smallest settings under which each strategy still goes through all of its exchange."""

from wardmesh.models.registry import STRATEGIES

_ROUNDS = {"rounds": 1, "deadline": 1.5}
_AVERAGING = _ROUNDS | {"hidden": [4]}

SETTINGS = {
    "replay": {},
    "gan": {"effort": 0.02},
    "fedavg": _AVERAGING,
    "fedprox": _AVERAGING,
    "oracle": _AVERAGING,
    "fedcil": _ROUNDS | {"effort": 0.02, "consolidation_steps": 2},
    "split": _ROUNDS | {"steps": 2},
    "forest": {"trees": 2, "share": 0.75, "deadline": 0.5},
    "vote": {"maps": ["pca", "svd"], "steps": 20},
}

EVERY_STRATEGY = list(STRATEGIES)
