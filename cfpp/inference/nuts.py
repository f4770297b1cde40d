"""The No-U-Turn sampler, run by nutpie."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from tqdm import tqdm

from cfpp import arviz_bridge
from cfpp.errors import FitError
from cfpp.inference.potential import Density

_LOW_RANK_LIMIT = 500  # dimensions, beyond which learning correlations costs more than it saves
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
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Draws over (chain, draw, dim), and the sampler's statistics under ArviZ's names."""
    arviz_bridge.arviz()  # nutpie imports it, with a notice that is not for our users
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    stop, done = threading.Event(), [0] * chains
    raised: list[BaseException] = []

    def make_logp() -> Density:
        density = make_density()

        def logp(x: np.ndarray) -> tuple[float, np.ndarray]:
            if not stop.is_set():
                try:
                    return density(x)
                except Exception as error:  # nutpie would keep only its text
                    raised.append(error)
                    stop.set()
            return -np.inf, np.zeros(dim)  # ends the trajectory at once

        return logp

    def make_record(_seed1: int, _seed2: int, chain: int) -> Callable[[np.ndarray], Any]:
        def record(x: np.ndarray) -> dict[str, np.ndarray]:
            done[chain] += 1
            return {"x": x.copy()}

        return record

    model = from_pyfunc(
        dim,
        make_logp,
        make_record,
        [np.dtype("float64")],
        [(dim,)],
        ["x"],
        make_initial_point_fn=lambda seed: start(np.random.default_rng(seed)),
    )
    sampler = nutpie.sample(
        model,
        draws=draws,
        tune=warmup,
        chains=chains,
        cores=min(chains, os.cpu_count() or 1) if parallel else 1,
        seed=seed % 2**63,
        save_warmup=False,
        progress_bar=False,
        low_rank_modified_mass_matrix=dim <= _LOW_RANK_LIMIT,
        target_accept=target_accept,
        blocking=False,
    )
    trace: Any = None
    try:
        with tqdm(
            total=chains * (warmup + draws),
            desc="NUTS",
            unit=" draws",
            disable=not progress,
            mininterval=0.5,
        ) as bar:
            while trace is None and not raised:
                with suppress(TimeoutError):
                    trace = sampler.wait(timeout=0.1)
                bar.update(sum(done) - bar.n)
        if raised:
            raise raised[0]
    except BaseException as error:
        stop.set()
        with suppress(RuntimeError, ValueError):  # it has ended, or fails as it is stopped
            sampler.cancel()
        if isinstance(error, RuntimeError) and not raised:
            raise FitError(f"NUTS failed: {error}") from error
        raise
    stats = {ours: trace.sample_stats[theirs].values for theirs, ours in _STATS.items()}
    return trace.posterior["x"].values, stats
