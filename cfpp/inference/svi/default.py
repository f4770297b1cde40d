"""SVI with the default guide, on the traced density."""

import itertools
from collections.abc import Iterator

import numpy as np
from tqdm import tqdm

from cfpp.errors import FitError
from cfpp.inference import diagnostics, optimise
from cfpp.inference.density.log_density import Density, Evaluated, LogDensity, at_each
from cfpp.inference.diagnostics import Diagnostics
from cfpp.inference.sampler_options import SamplerOptions
from cfpp.inference.svi import gaussian
from cfpp.inference.svi.minibatches import Estimates, Minibatches


class _Objective:
    """The ELBO, as a function of the guide's parameters followed by the model's learned ones."""

    def __init__(
        self,
        log_density: LogDensity,
        density: Density,
        start: gaussian.Start,
        rng: np.random.Generator,
    ) -> None:
        whitening, self.rng = gaussian.Whitening(log_density, density, start), rng
        self.guide = gaussian.Gaussian(whitening, start.x, len(whitening.scale))
        d, _, below = self.guide.sizes
        self._split = 2 * d + below
        self.initial = np.concatenate([np.zeros(self._split), start.x[d:]])
        steps = np.repeat([0.5, 0.3, 0.3 / max(self.guide.k, 1) ** 0.5], self.guide.sizes)
        self.scale = np.concatenate([steps, start.scale[d:]])

    def _draw(
        self, variational: np.ndarray, noise: np.ndarray
    ) -> tuple[gaussian.Draws, np.ndarray]:
        """The guide's draws, and the whole vectors that the log density takes."""
        draws, d = self.guide.draw(variational[: self._split], noise), self.guide.d
        x = np.empty((len(noise), d + len(variational) - self._split))
        x[:, :d], x[:, d:] = draws.x, variational[self._split :]
        return draws, x

    def estimate(self, variational: np.ndarray, density: Density) -> tuple[float, np.ndarray]:
        """The ELBO and its gradient, from two antithetic pairs of draws."""
        d = self.guide.d
        fresh = self.rng.normal(size=(2, d))
        draws, x = self._draw(variational, np.vstack([fresh, -fresh]) if d else fresh[:1])
        values, slopes = at_each(density, x)
        if not (possible := np.isfinite(values)).any():
            return -np.inf, np.zeros_like(variational)
        shares = possible / possible.sum()
        in_x = slopes[:, :d] * shares[:, None]
        in_guide = self.guide.gradient(variational[: self._split], draws, in_x, -shares)
        elbo = float((values - draws.log_q)[possible].mean())
        return elbo, np.concatenate([in_guide, shares @ slopes[:, d:]])

    def sample(self, variational: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Vectors, and their log density under the guide."""
        draws, x = self._draw(variational, self.rng.normal(size=(count, self.guide.d)))
        return x, draws.log_q


def _possible(
    objective: _Objective, variational: np.ndarray, density: Density, count: int, checked: int
) -> tuple[np.ndarray, np.ndarray, Evaluated]:
    """Draws at which the data is possible.

    The outermost draws are the first to leave the support. So if those and the first `checked` are
    all possible, the rest are not evaluated.
    """
    x, log_q = objective.sample(variational, count)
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
        x, log_q = objective.sample(variational, count)
    raise FitError("SVI ended where the data is nearly always impossible. Use `method='nuts'`.")


def fit(log_density: LogDensity, options: SamplerOptions) -> tuple[np.ndarray, Diagnostics]:
    """With minibatches, the whole table is passed over only to find the posterior and check it."""
    rng, density = np.random.default_rng(options.seed), log_density.density()
    steps: Iterator[Density] = itertools.repeat(density)
    with tqdm(desc="SVI", unit=" steps", disable=not options.progress, mininterval=0.5) as bar:
        pilot = None
        if isinstance(log_density, Minibatches):
            pilot = gaussian.warm_start(log_density, log_density.of_batch(), rng, bar.update)
            pilot = pilot if np.isfinite(density(pilot.x)[0]) else None
        start = gaussian.warm_start(log_density, density, rng, bar.update, pilot)
        if isinstance(log_density, Minibatches):
            steps = Estimates(log_density, start.x, rng)
        objective = _Objective(log_density, density, start, rng)
        climb = optimise.adam(
            lambda variational: objective.estimate(variational, next(steps)),
            objective.initial,
            objective.scale,
            options.max_steps,
            optimise.tolerance(log_density.program.has_modules, log_density.unknowns.roles.n),
            bar.update,
        )
    count, checked = options.chains * options.draws, diagnostics.checked_draws(log_density)
    x, log_q, evaluated = _possible(objective, climb.x, density, count, checked)
    return x, diagnostics.of_guide(log_density, x, log_q, evaluated, climb)
