"""Whether a fit can be trusted, in words."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from scipy import special

from cfpp.inference import arviz_bridge
from cfpp.inference.density.log_density import Evaluated, LogDensity
from cfpp.inference.optimise import Climb

# A problem that more draws would cure ends in these words. That is its only mark, because a saved
# fit holds its problems as plain text.
_MORE_DRAWS = "Take more draws."
_FAR_APART = 1.05  # an R-hat above which more draws may not be the cure
_LEAST_WIDTH = 0.75  # of a guide, as a share of the posterior's standard deviation
_LEAST_EFFICIENCY = 0.25  # the effective share of a guide's draws, under importance weights
CHECKED = 2000  # draws of a guide at which the posterior is evaluated
_MAX_WORK = 2 * 10**8  # such draws times rows
_SUSPECTS = 12  # elements of one array that ArviZ looks at, by each of three measures


@dataclass(frozen=True)
class Diagnostics:
    """How inference went. `problems` is empty if nothing casts doubt on it."""

    method: str
    problems: tuple[str, ...] = ()
    figures: Mapping[str, float] = field(default_factory=dict)

    def __getitem__(self, name: str) -> float:
        return self.figures[name]

    @property
    def warning(self) -> str:
        """The problems as one message, which says how grave they are. It is empty if none."""
        mild = [problem for problem in self.problems if problem.endswith(_MORE_DRAWS)]
        grave = [problem for problem in self.problems if problem not in mild]
        sentences = ["This fit cannot be trusted as it stands.", *grave] if grave else []
        if mild:
            causes = "".join(problem.removesuffix(_MORE_DRAWS) for problem in mild)
            subject = "It also" if grave else "This fit"
            sentences.append(f"{subject} needs more draws. {causes}Raise `draws`.")
        return " ".join(sentences)

    def __str__(self) -> str:
        shown = ", ".join(f"{name} {value:.4g}" for name, value in self.figures.items())
        return "\n".join([f"{self.method}: {shown}" if shown else self.method, *self.problems])


def _suspects(draws: np.ndarray) -> np.ndarray:
    """The elements that mix worst by quick measures. ArviZ's, for all, would outlast the fit.

    They are the spread of the means of runs of draws, and of their mean squares, and the same
    for whole chains.
    """
    chains, length, count = draws.shape
    if count <= 3 * _SUSPECTS or length < 20:
        return np.arange(min(count, 3 * _SUSPECTS))
    scores = []
    for start in range(0, count, 256):
        part = draws[:, : length // 10 * 10, start : start + 256]
        with np.errstate(all="ignore"):
            z = (part - part.mean((0, 1))) / part.std((0, 1))
        means, squares = (a.reshape(chains, 10, -1, z.shape[2]).mean(2) for a in (z, z**2))
        scores.append([means.var((0, 1)), squares.var((0, 1)), means.mean(1).var(0)])
    return np.unique(np.nan_to_num(np.concatenate(scores, 1)).argsort(1)[:, -_SUSPECTS:])


def of_chains(draws: Mapping[str, np.ndarray], stats: Mapping[str, np.ndarray]) -> Diagnostics:
    """For arrays over (chain, draw, ...), by what a message calls them."""
    names, columns = [], []
    for name, values in draws.items():
        flat = values.reshape(*values.shape[:2], -1)
        columns.append(flat[..., _suspects(flat)])
        names += [name] * columns[-1].shape[2]
    array = np.concatenate(columns, 2)
    by_measure = arviz_bridge.diagnostics(array, only=("r_hat", "ess_bulk", "ess_tail"))
    r_hat = np.nan_to_num(by_measure["r_hat"], nan=-np.inf)
    ess = np.nan_to_num(np.fmin(by_measure["ess_bulk"], by_measure["ess_tail"]), nan=np.inf)
    divergences, (chains, length) = int(stats["diverging"].sum()), array.shape[:2]
    problems = []
    if (np.ptp(stats["lp"], axis=1) == 0).any() and stats["diverging"].any():
        problems.append("A chain never moved. Look for a hard boundary or a jump in the model.")
    if 1.01 < r_hat.max() <= _FAR_APART:
        problems.append(
            f"The chains have not quite mixed for {names[r_hat.argmax()]} (R-hat "
            f"{r_hat.max():.4f}; it should be under 1.01). {_MORE_DRAWS}"
        )
    if r_hat.max() > _FAR_APART:
        problems.append(
            f"The chains disagree about {names[r_hat.argmax()]} (R-hat {r_hat.max():.4f}; it "
            "should be under 1.01). Take more draws; if that does not help, the posterior has "
            "several modes or the data does not identify it."
        )
    if ess.min() < min(100 * chains, 400) or length < 4:
        problems.append(
            f"The draws of {names[ess.argmin()]} are worth only "
            f"{min(ess.min(), chains * length):.0f} independent ones (ESS), too few for reliable "
            f"intervals. {_MORE_DRAWS}"
        )
    if divergences:
        problems.append(
            f"{divergences} of {chains * length} transitions diverged, so part of the posterior "
            "may have been missed. Raise `target_accept`, or write group effects as `mu + tau * "
            "z`."
        )
    figures = {"r_hat": r_hat.max(), "ess": ess.min(), "divergences": divergences}
    return Diagnostics(
        "nuts",
        tuple(problems),
        {k: float(v) if np.isfinite(v) else np.nan for k, v in figures.items()},
    )


def _narrowest(x: np.ndarray, slopes: np.ndarray) -> float:
    """The guide's standard deviation over the posterior's, along the direction where it is least.

    Under the posterior, the covariance of a position with the log density's slope is minus the
    identity (Stein's lemma). Under a guide that is too narrow it falls short.
    """
    count, d = x.shape
    if not 0 < 10 * d <= count:
        return np.nan
    spread = x.std(0)
    if (spread <= 1e-12 * np.abs(x[0])).any():
        return 0.0
    z = (x - x.mean(0)) / spread
    least = np.linalg.eigvals(-z.T @ (slopes * spread) / count).real.min()
    by_chance = 1 - np.sqrt(d / count)  # the least that an exact guide would show in so few draws
    return min(np.sqrt(max(least, 0)) / by_chance, 1.0)


def checked_draws(log_density: LogDensity) -> int:
    """At how many draws of a guide the posterior is evaluated: fewer where the table is long."""
    if not log_density.sizes.latents:
        return 1
    return int(np.clip(_MAX_WORK // log_density.unknowns.roles.n, CHECKED // 4, CHECKED))


def pareto_k_limit(draws: int) -> float:
    """The largest Pareto k at which this many draws are reliable (Vehtari et al. 2024)."""
    return min(1 - 1 / math.log10(draws), 0.7)


def of_guide(
    log_density: LogDensity, x: np.ndarray, log_q: np.ndarray, evaluated: Evaluated, climb: Climb
) -> Diagnostics:
    """For vectors drawn from a guide, with its log density and the posterior's at the first few."""
    log_p, slopes = evaluated
    x = x[: len(log_p)]
    possible, shared, problems = np.isfinite(log_p), slice(log_density.sizes.shared), []
    ratios = (log_p - log_q[: len(x)])[possible]
    # If the importance ratios are this even, the guide is all but exact and their tail is noise.
    even = len(ratios) < 25 or ratios.std() < 0.25
    k = 0.0 if even else arviz_bridge.pareto_k(ratios)
    # In a funnel k falls on either side of its limit by chance, but the weights are always uneven.
    efficiency = 1.0 if even else 1 / (len(ratios) * np.square(special.softmax(ratios)).sum())
    width = _narrowest(x[possible, shared], slopes[possible, shared])
    if not climb.converged:
        problems.append(
            f"SVI had not converged after {len(climb.values):,} steps. Raise `max_steps`."
        )
    about_convergence = len(problems)
    if not possible.all():
        problems.append("The guide draws values at which the data is impossible.")
    if width < _LEAST_WIDTH:
        problems.append(
            "The guide is too narrow: along some combination of the parameters it has about "
            f"{width:.2f} of the posterior's standard deviation."
        )
    if not (even or (k < pareto_k_limit(len(ratios)) and efficiency > _LEAST_EFFICIENCY)):
        problems.append(
            f"The guide is a poor match for the posterior (Pareto k {k:.2f} and efficiency "
            f"{efficiency:.2f}; with {len(ratios):,} draws they should be under "
            f"{pareto_k_limit(len(ratios)):.2f} and over {_LEAST_EFFICIENCY})."
        )
    if len(problems) > about_convergence:
        problems.append("Use `method='nuts'` or a richer guide.")
    last = climb.values[-100:][np.isfinite(climb.values[-100:])]
    elbo = float(last.mean()) if len(last) else np.nan
    figures = {"pareto_k": k, "efficiency": float(efficiency), "sd_ratio": float(width)}
    return Diagnostics("svi", tuple(problems), figures | {"elbo": elbo, "steps": len(climb.values)})
