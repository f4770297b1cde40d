"""The settings of a fit."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class SamplerOptions:
    """The arguments of `SCM.fit` that steer NUTS or SVI."""

    method: str
    draws: int
    chains: int
    seed: int
    progress: bool = False
    guide: Any = None
    warmup: int = 600
    target_accept: float = 0.85
    mass_matrix: str = "auto"
    max_steps: int = 20_000
    batch_size: int | None = None
    optimiser: Any = None
