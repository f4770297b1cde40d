"""The No-U-Turn sampler, run by nutpie."""

import inspect
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from tqdm import tqdm

from cfpp import arviz_bridge
from cfpp.compiling.native import Native
from cfpp.cores import cores
from cfpp.errors import FitError, slow_path
from cfpp.inference.nuts_models import InC, InPython
from cfpp.inference.potential import Density

_LOW_RANK_LIMIT = 500  # dimensions, beyond which learning correlations costs more than it saves
_PATIENCE = 15.0  # seconds, after which a user would like to know why they wait
_STATS = {
    "diverging": "diverging",
    "energy": "energy",
    "logp": "lp",
    "depth": "tree_depth",
    "maxdepth_reached": "reached_max_treedepth",
    "n_steps": "n_steps",
    "step_size": "step_size",
    "mean_tree_accept": "acceptance_rate",
}


def sample(
    make_density: Callable[[], Density],
    start: Callable[[np.random.Generator], np.ndarray],
    dim: int,
    *,
    draws: int,
    chains: int,
    warmup: int,
    target_accept: float,
    seed: int,
    parallel: bool,
    progress: bool,
    native: Native | None = None,
    hindrance: str = "",
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Draws over (chain, draw, dim), and the sampler's statistics under ArviZ's names."""
    arviz_bridge.arviz()  # nutpie imports it, with a notice that is not for our users
    import nutpie

    threads = min(chains, cores()) if parallel else 1
    density = InC(native, threads) if native else InPython(make_density)
    low_rank = dim <= _LOW_RANK_LIMIT
    adaptation: dict[str, Any] = {"low_rank_modified_mass_matrix": low_rank}
    if "adaptation" in inspect.signature(nutpie.sample).parameters:  # the line for ArviZ 1
        adaptation = {"adaptation": "low_rank" if low_rank else "diag"}
    sampler = nutpie.sample(
        density.model(dim, lambda seed: start(np.random.default_rng(seed))),
        draws=draws,
        tune=warmup,
        chains=chains,
        cores=threads,
        seed=seed % 2**63,
        save_warmup=False,
        progress_bar=False,
        target_accept=target_accept,
        blocking=False,
        **adaptation,
    )
    trace: Any = None
    began = time.monotonic()
    try:
        with tqdm(
            total=chains * (warmup + draws),
            desc="NUTS",
            unit=" draws",
            disable=not progress,
            mininterval=0.5,
        ) as bar:
            while trace is None and not density.raised:
                with suppress(TimeoutError):
                    trace = sampler.wait(timeout=0.1)
                bar.update(density.draws - bar.n)
                if hindrance and time.monotonic() - began > _PATIENCE:
                    slow_path(f"The model is only partly compiled, because {hindrance}.")
        if density.raised:
            raise density.raised
    except BaseException as error:
        density.stop = True
        with suppress(RuntimeError, ValueError):  # it has ended, or fails as it is stopped
            sampler.cancel()
        if isinstance(error, RuntimeError) and not density.raised:
            raise FitError(f"NUTS failed: {error}") from error
        raise
    stats = {ours: trace.sample_stats[theirs].values for theirs, ours in _STATS.items()}
    return trace.posterior["x"].values, stats
