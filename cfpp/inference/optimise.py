"""Climbing an objective whose coordinates may differ in scale by many orders of magnitude."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.optimize

Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]

_ROUND = 100  # steps between looks at the progress
_HALVINGS = 5  # of the step size, before the climb is called converged


def natural_scale(
    objective: Objective, x: np.ndarray, start: np.ndarray | None = None
) -> np.ndarray:
    """Steps, one for each coordinate, along which the curvature is about 1.

    This is Ruiz's (2001) equilibration of the Hessian, whose row norms come from random products.
    """
    rng, slope = np.random.default_rng(0), objective(x)[1]
    scale = np.full(len(x), 1e-4) if start is None else start
    flat = np.ones(len(x), dtype=bool)
    for _ in range(8 if start is None else 3):
        products = []
        for _ in range(4):
            value, moved = objective(x + 1e-2 * scale * rng.normal(size=len(x)))
            if np.isfinite(value):
                products.append((moved - slope) * scale / 1e-2)
        if not products:
            scale = scale / 10
            continue
        norms = np.sqrt(np.mean(np.square(products), 0))
        flat = norms == 0
        scale = np.where(flat, scale, scale / np.sqrt(norms.clip(1e-4, 1e6))).clip(max=1e8)
    return np.where(flat, 1.0, scale)


def quasi_newton(
    objective: Objective, x: np.ndarray, scale: np.ndarray, steps: int
) -> tuple[np.ndarray, float]:
    """L-BFGS in units of `scale`: the point reached, and how much was gained."""
    base = objective(x)[0]

    def loss(z: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = objective(x + scale * z)
        if not np.isfinite(value):  # a wall that the line search can back away from
            return abs(base) + 1e3, np.zeros_like(z)
        return base - value, -slope * scale

    options = {"maxiter": steps, "maxcor": 30, "ftol": 1e-10, "gtol": 1e-3}
    result = scipy.optimize.minimize(
        loss, np.zeros(len(x)), jac=True, method="L-BFGS-B", options=options
    )
    return (x + scale * result.x, -result.fun) if result.fun < 0 else (x, 0.0)


def tolerance(has_network: bool, rows: int) -> float:
    """A gain in the ELBO too small to wait for. A network can gain a little for ever."""
    return 0.05 + 2e-3 * rows if has_network else 0.05


@dataclass(frozen=True)
class Climb:
    """Where an optimiser ended, and how it got there."""

    x: np.ndarray
    values: np.ndarray  # the objective at each step
    converged: bool


def adam(
    objective: Objective,
    x: np.ndarray,
    scale: np.ndarray,
    max_steps: int,
    tolerance: float,
    tick: Callable[[], object],
) -> Climb:
    """Adam (Kingma and Ba 2015), until neither a noisy objective nor its gradient shows progress.

    A coordinate that keeps going one way gets longer steps. When a round gains nothing, all steps
    are halved. The result is the average of the last round.
    """
    rate, boost = 0.1, np.ones(len(x))
    mean, square, count = np.zeros(len(x)), np.zeros(len(x)), 0
    history: list[float] = []
    before, halvings, waited, average, safe = -np.inf, 0, 0, x, x
    while len(history) < max_steps and halvings < _HALVINGS:
        start, values = x, []
        total, pull, power = np.zeros(len(x)), np.zeros(len(x)), np.zeros(len(x))
        for _ in range(min(_ROUND, max_steps - len(history))):
            value, slope = objective(x)
            history.append(value)
            tick()
            if not np.isfinite(value):
                x, mean = (x + safe) / 2, mean * 0
                continue
            safe, count, slope = x, count + 1, slope * scale
            values.append(value)
            mean, square = 0.9 * mean + 0.1 * slope, 0.98 * square + 0.02 * slope**2
            size = np.sqrt(square / (1 - 0.98**count)) + 1e-3
            total, pull, power = total + x, pull + slope, power + slope**2
            x = x + rate * boost * scale * mean / (1 - 0.9**count) / size
        if len(values) < 2:
            return Climb(safe, np.array(history), False)
        average = total / len(values)
        # The distance that each coordinate moved, as a share of the most that it could have.
        steady = np.abs(x - start) / (rate * boost * scale * len(values))
        boost = np.where(
            steady > 0.5, boost * 4, np.where(steady < 0.1, np.maximum(boost / 4, 1), boost)
        )
        now, error = float(np.mean(values)), np.std(np.diff(values)) / np.sqrt(len(values))
        evidence = pull**2 / (power + 1e-4 * len(values))  # squared t statistics of the gradient
        drifting = evidence.mean() > 2.5 or evidence.max() > 4 + 2 * np.log(len(x))
        stalled = now - before < 2 * error + tolerance and (boost < 16).all()
        waited = waited + 1 if stalled else 0
        if stalled and (not drifting or error < tolerance or waited >= 8):
            rate, halvings, waited = rate / 2, halvings + 1, 0
        before = now
    return Climb(average, np.array(history), halvings == _HALVINGS)
