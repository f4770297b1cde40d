"""Every call into ArviZ, whose 0.23 and 1.x lines differ. It is slow to import, so that waits."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import xarray as xr


def arviz() -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*ArviZ is undergoing", FutureWarning)
        import arviz

    return arviz


def diagnostics(
    draws: np.ndarray, markov: bool = True, only: Collection[str] = ()
) -> dict[str, np.ndarray]:
    """Diagnostics of an array over (chain, draw, item); NaN for constant or empty items."""
    az = arviz()
    usable = np.isfinite(draws).all((0, 1)) & (np.ptp(draws, axis=(0, 1)) > 0)
    usable &= markov and draws.shape[1] >= 4
    data = xr.Dataset({"x": (("chain", "draw", "item"), draws[..., usable])})
    measures = {
        "mcse_mean": lambda: az.mcse(data, method="mean"),
        "mcse_sd": lambda: az.mcse(data, method="sd"),
        "ess_bulk": lambda: az.ess(data, method="bulk"),
        "ess_tail": lambda: az.ess(data, method="tail", prob=(0.05, 0.95)),
        "r_hat": lambda: az.rhat(data),
    }
    measures = {name: measure for name, measure in measures.items() if name in (only or measures)}
    by_measure = {name: np.full(draws.shape[-1], np.nan) for name in measures}
    for name, measure in measures.items():
        if usable.any() and (name != "r_hat" or len(draws) > 1):
            with np.errstate(all="ignore"):
                by_measure[name][usable] = measure()["x"].values
    return by_measure


def is_old() -> bool:
    return arviz().__version__.startswith("0.")


def pareto_k(log_ratios: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        if is_old():
            return float(arviz().psislw(log_ratios.copy())[1])
        from arviz_stats.base import array_stats

        return float(array_stats.psislw(-log_ratios)[1])  # it expects a log likelihood


def container(groups: Mapping[str, xr.Dataset]) -> Any:
    return arviz().InferenceData(**groups) if is_old() else xr.DataTree.from_dict(dict(groups))
