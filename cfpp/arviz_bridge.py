"""Every call into ArviZ, which is slow to import and so is imported on first use."""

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
        "ess_tail": lambda: az.ess(data, method="tail"),
        "r_hat": lambda: az.rhat(data),
    }
    measures = {name: measure for name, measure in measures.items() if name in (only or measures)}
    found = {name: np.full(draws.shape[-1], np.nan) for name in measures}
    for name, measure in measures.items():
        if usable.any() and (name != "r_hat" or len(draws) > 1):
            with np.errstate(all="ignore"):
                found[name][usable] = measure()["x"].values
    return found


def pareto_k(log_ratios: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(arviz().psislw(log_ratios.copy())[1])


def container(groups: Mapping[str, xr.Dataset]) -> Any:
    return arviz().InferenceData(**groups)
