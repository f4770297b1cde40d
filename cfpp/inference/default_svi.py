"""SVI with the default guide, on the traced density."""

import itertools
from collections.abc import Iterator

import numpy as np
from tqdm import tqdm

from cfpp.errors import FitError
from cfpp.inference import gaussian, health, optimise
from cfpp.inference.health import Diagnostics
from cfpp.inference.minibatches import Estimates, Minibatches
from cfpp.inference.options import Options
from cfpp.inference.potential import Density, Evaluated, Potential, at_each


def _possible(
    guide: gaussian.Gaussian, params: np.ndarray, density: Density, count: int, checked: int
) -> tuple[np.ndarray, np.ndarray, Evaluated]:
    """Draws at which the data is possible.

    A wall is met first by the outermost draws, so if those and the first `checked` are all
    possible, the rest are not evaluated.
    """
    x, log_q = guide.sample(params, count)
    values, slopes = at_each(density, x[:checked])
    outermost = np.unique([x.argmin(0), x.argmax(0)])
    if np.isfinite(values).all() and np.isfinite(at_each(density, x[outermost])[0]).all():
        return x, log_q, (values, slopes)
    parts = []
    for _ in range(20):
        values, slopes = at_each(density, x)
        parts.append([a[np.isfinite(values)] for a in (x, log_q, values, slopes)])
        if sum(len(part[0]) for part in parts) >= count:
            x, log_q, values, slopes = (np.concatenate(a)[:count] for a in zip(*parts, strict=True))
            return x, log_q, (values[:checked], slopes[:checked])
        x, log_q = guide.sample(params, count)
    raise FitError("SVI ended where the data is nearly always impossible. Use `method='nuts'`.")


def fit(potential: Potential, options: Options) -> tuple[np.ndarray, Diagnostics]:
    """With minibatches, the whole table is passed over only to find the posterior and check it."""
    rng, density = np.random.default_rng(options.seed), potential.density()
    steps: Iterator[Density] = itertools.repeat(density)
    with tqdm(desc="SVI", unit=" steps", disable=not options.progress, mininterval=0.5) as bar:
        pilot = None
        if isinstance(potential, Minibatches):
            pilot = gaussian.warm_start(potential, potential.of_batch(), rng, bar.update)
            pilot = pilot if np.isfinite(density(pilot.x)[0]) else None
        start = gaussian.warm_start(potential, density, rng, bar.update, pilot)
        if isinstance(potential, Minibatches):
            steps = Estimates(potential, start.x, rng)
        guide = gaussian.Gaussian(potential, density, start, rng)
        climb = optimise.adam(
            lambda params: guide.elbo(params, next(steps)),
            guide.initial,
            guide.scale,
            options.max_steps,
            optimise.tolerance(potential.program.has_modules, potential.unknowns.roles.n),
            bar.update,
        )
    count, checked = options.chains * options.draws, health.checked_draws(potential)
    x, log_q, found = _possible(guide, climb.x, density, count, checked)
    return x, health.of_guide(potential, x, log_q, found, climb)
