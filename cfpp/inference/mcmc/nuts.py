"""The No-U-Turn sampler (Hoffman and Gelman 2014), run by nutpie."""

import inspect
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from cfpp.compiling.compiled import Compiled
from cfpp.compiling.cores import cores
from cfpp.errors import FitError, slow_path
from cfpp.inference import arviz_bridge
from cfpp.inference.density.log_density import Density
from cfpp.inference.mcmc.nutpie_models import InC, InPython, Start

_LOW_RANK_LIMIT = 500  # dimensions, beyond which learning correlations costs more than it saves
# Learning correlations costs the cube of the draws in a window of the warm-up. Those of many units'
# unknowns all pass through the few that they share, so a window of half the usual length will do.
_SHORT_WINDOW = 40  # draws
_MANY_UNKNOWNS = 200  # above which it is taken
_FEW_SHARED = 80  # unless more than these are shared
_PATIENCE = 15.0  # seconds, after which a user would like to know why they wait
_WIND_DOWN = 1.0  # seconds, for chains that cannot be joined to finish their last call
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


def _run(
    density: InC | InPython,
    dim: int,
    start: Start,
    tick: Callable[[], None] = lambda: None,
    is_diagonal: bool = False,
    **settings: Any,
) -> Any:
    """nutpie's trace. However this ends, it leaves no chain running."""
    arviz_bridge.arviz()  # nutpie imports it, with a notice that is not for our users
    import nutpie

    low_rank = dim <= _LOW_RANK_LIMIT and not is_diagonal
    if "adaptation" in inspect.signature(nutpie.sample).parameters:  # the line for ArviZ 1
        settings["adaptation"] = "low_rank" if low_rank else "diag"
    else:
        settings["low_rank_modified_mass_matrix"] = low_rank
    sampler = nutpie.sample(
        density.model(dim, start), save_warmup=False, progress_bar=False, blocking=False, **settings
    )
    trace: Any = None
    try:
        while trace is None and density.raised is None:
            try:
                with suppress(TimeoutError):
                    trace = sampler.wait(timeout=0.1)
            except RuntimeError as error:
                # nutpie has let go of the other chains, so `cancel` will not wait for them. One
                # that calls Python while the interpreter exits would abort the process.
                density.stop = True
                time.sleep(_WIND_DOWN)
                if density.raised is None:
                    raise FitError(f"NUTS failed: {error}") from error
            tick()
        if density.raised is not None:
            raise density.raised
    except BaseException:
        density.stop = True
        with suppress(RuntimeError, ValueError):  # it has ended, or fails as it is stopped
            sampler.cancel()
        raise
    return trace


def _chain_seeds(density: InC | InPython, dim: int, run: Callable[..., Any]) -> list[int]:
    """The seed with which each chain will ask for its starting point.

    It is all that nutpie tells of which chain is asking, so a rehearsal of one draw finds them.
    """
    seeds = []

    def note_seed(seed: int) -> np.ndarray:
        seeds.append(seed)
        return np.zeros(dim)

    density.stop = True  # so that the model is not run
    run(density, dim, note_seed, draws=1, tune=1, return_raw_trace=True)
    return sorted(seeds)


def _takes_c(density: InC, dim: int) -> bool:
    """Whether this release of nutpie calls C functions as `InC` expects, by a rehearsal."""
    try:
        _chain_seeds(density, dim, partial(_run, chains=1, cores=1, seed=0))
    except (ImportError, AttributeError, TypeError, ValueError, FitError):
        return False
    return density.stand_in_calls > 0 and density.draws > 0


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
    is_diagonal: bool = False,
    shared_dim: int | None = None,
    machine_code: Compiled | None = None,
    hindrance: str = "",
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Draws over (chain, draw, dim), and the sampler's statistics under ArviZ's names.

    `shared_dim` is the number of shared unknowns, if the rows are independent given them.
    """
    if machine_code and not _takes_c(InC(machine_code, 1, make_density), dim):
        slow_path("NUTS calls the model through Python, because this nutpie takes no C function.")
        machine_code, parallel = None, False
    threads = min(chains, cores()) if parallel else 1
    run = partial(_run, is_diagonal=is_diagonal, chains=chains, cores=threads, seed=seed % 2**63)
    is_costly_to_adapt = _MANY_UNKNOWNS < dim <= _LOW_RANK_LIMIT and not is_diagonal
    if is_costly_to_adapt and shared_dim is not None and shared_dim <= _FEW_SHARED:
        run = partial(run, mass_matrix_switch_freq=_SHORT_WINDOW)

    def new_density() -> InC | InPython:
        return InC(machine_code, threads, make_density) if machine_code else InPython(make_density)

    # Finding a start runs the model, which may fail or be slow, so it is not left to the chains.
    seeds = _chain_seeds(new_density(), dim, run)
    starts = {chain_seed: start(np.random.default_rng(chain_seed)) for chain_seed in seeds}

    def chain_start(chain_seed: int) -> np.ndarray:
        """A chain that rejects its own start asks again with a new seed, and gets another's."""
        return starts.get(chain_seed, starts[seeds[chain_seed % len(seeds)]])

    density, began = new_density(), time.monotonic()
    total = chains * (warmup + draws)
    with tqdm(
        total=total, desc="NUTS", unit=" draws", disable=not progress, mininterval=0.5
    ) as bar:

        def tick() -> None:
            bar.update(density.draws - bar.n)
            is_often_diverted = isinstance(density, InC) and density.calls_of_python > density.draws
            reason = "torch branches on a value in it" if is_often_diverted else hindrance
            if reason and time.monotonic() - began > _PATIENCE:
                slow_path(f"The model is only partly compiled, because {reason}.")

        trace = run(
            density, dim, chain_start, tick, draws=draws, tune=warmup, target_accept=target_accept
        )
    stats = {ours: trace.sample_stats[theirs].values for theirs, ours in _STATS.items()}
    return trace.posterior["x"].values, stats
