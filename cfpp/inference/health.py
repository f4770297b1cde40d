"""Whether a fit can be trusted, in words."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from cfpp import arviz_bridge

_MAX_CHECKED = 300  # elements of one array; more would take longer than the fit


@dataclass(frozen=True)
class Diagnostics:
    """How inference went. `problems` is empty if nothing casts doubt on it."""

    method: str
    problems: tuple[str, ...] = ()
    figures: Mapping[str, float] = field(default_factory=dict)

    def __getitem__(self, name: str) -> float:
        return self.figures[name]

    def __str__(self) -> str:
        shown = ", ".join(f"{name} {value:.4g}" for name, value in self.figures.items())
        return "\n".join([f"{self.method}: {shown}" if shown else self.method, *self.problems])


def of_chains(draws: Mapping[str, np.ndarray], stats: Mapping[str, np.ndarray]) -> Diagnostics:
    """For arrays over (chain, draw, ...)."""
    names, columns = [], []
    for name, values in draws.items():
        flat = values.reshape(*values.shape[:2], -1)
        columns.append(flat[..., :: -(-flat.shape[2] // _MAX_CHECKED)])
        names += [name] * columns[-1].shape[2]
    array = np.concatenate(columns, 2)
    found = arviz_bridge.diagnostics(array, only=("r_hat", "ess_bulk", "ess_tail"))
    r_hat = np.nan_to_num(found["r_hat"], nan=-np.inf)
    ess = np.nan_to_num(np.fmin(found["ess_bulk"], found["ess_tail"]), nan=np.inf)
    divergences, (chains, length) = int(stats["diverging"].sum()), array.shape[:2]
    problems = []
    if (np.ptp(stats["lp"], axis=1) == 0).any() and stats["diverging"].any():
        problems.append("A chain never moved. Look for a hard boundary or a jump in the model.")
    if r_hat.max() > 1.01:
        problems.append(
            f"The chains disagree about {names[r_hat.argmax()]!r} (R-hat {r_hat.max():.3f}; it "
            "should be under 1.01). Take more draws; if that does not help, the posterior has "
            "several modes or the data does not identify it."
        )
    if ess.min() < min(100 * chains, 400) or length < 4:
        problems.append(
            f"The draws of {names[ess.argmin()]!r} are worth only {min(ess.min(), chains * length):.0f} "
            "independent ones (ESS), too few for reliable intervals. Take more draws."
        )
    if divergences:
        problems.append(
            f"{divergences} of {chains * length} transitions diverged, so part of the posterior may "
            "have been missed. Raise `target_accept`, or write group effects as `mu + tau * z`."
        )
    figures = {"r_hat": r_hat.max(), "ess": ess.min(), "divergences": divergences}
    return Diagnostics(
        "nuts",
        tuple(problems),
        {k: float(v) if np.isfinite(v) else np.nan for k, v in figures.items()},
    )


def of_guide(log_ratios: np.ndarray, elbo: np.ndarray, converged: bool) -> Diagnostics:
    problems = []
    # With ratios this even the guide is all but exact, and a fit to their tail is only noise.
    even = log_ratios.std() < 0.25 or len(log_ratios) < 25
    k = 0.0 if even else arviz_bridge.pareto_k(log_ratios)
    if not converged:
        problems.append(f"SVI had not converged after {len(elbo):,} steps. Raise `max_steps`.")
    if not k < 0.7:
        problems.append(
            f"The guide is a poor match for the posterior (Pareto k {k:.2f}; it should be under "
            "0.7), so intervals are probably too narrow. Use `method='nuts'` or a richer guide."
        )
    last = elbo[-100:][np.isfinite(elbo[-100:])]
    figures = {
        "pareto_k": k,
        "elbo": float(last.mean()) if len(last) else np.nan,
        "steps": len(elbo),
    }
    return Diagnostics("svi", tuple(problems), figures)
