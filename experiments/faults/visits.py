"""Made-up visits whose serial numbers can be followed through a node."""

import numpy as np
import pandas as pd

from wardmesh.streams.schema import Schema

SCHEMA = Schema.model_validate(
    {
        "name": "visits",
        "label": "admitted",
        "classes": ("0", "1"),
        "id": "visit",
        "patient": "patient",
        "columns": {
            "serial": {"type": "number", "range": (0, 10_000_000)},
            "age": {"type": "number", "range": (0, 110), "bins": (18, 40, 60, 80)},
            "sex": {"type": "category", "values": ("F", "M")},
            "ambulance": {"type": "flag"},
        },
    }
)


def visits(start: int, count: int) -> pd.DataFrame:
    """Numbered from `start`, each of another patient. The old are admitted more often."""
    rng = np.random.default_rng(start)
    serials, age = np.arange(start, start + count), rng.integers(0, 100, count)
    ambulance = rng.random(count) < 0.3
    risk = 1 / (1 + np.exp(4 - age / 20 - 1.5 * ambulance))
    return pd.DataFrame(
        {
            "visit": [f"v{serial}" for serial in serials],
            "patient": [f"p{serial}" for serial in serials],
            "serial": serials,
            "age": age,
            "sex": rng.choice(["F", "M"], count),
            "ambulance": ambulance.astype(int),
            "admitted": (rng.random(count) < risk).astype(int),
        }
    )
