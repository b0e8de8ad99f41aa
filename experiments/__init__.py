"""Many nodes at once: simulations, real daemons on loopback, benchmarks and their reports."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wardmesh.experiments.notebook import simulate

__all__ = ["simulate"]


def __getattr__(name: str) -> Any:
    # Imported on first use: it brings in torch, which most of this package's modules do without.
    if name != "simulate":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from wardmesh.experiments.notebook import simulate

    return simulate
