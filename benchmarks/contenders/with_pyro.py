"""Pyro's own NUTS, and a stock SVI loop."""

import os
import time

import numpy as np
import pyro
import pyro_models
import torch
from protocol import serve, timed
from pyro.infer import MCMC, NUTS, SVI, JitTrace_ELBO, Trace_ELBO
from pyro.infer.autoguide import AutoMultivariateNormal

torch.set_default_dtype(torch.float64)


def nuts(data, problem, settings, seed):
    """A chain for each core. It runs fewer draws than the others, to finish in minutes."""
    tuned, chains = settings == "tuned", min(os.cpu_count(), 4)
    torch.set_num_threads(1)
    pyro.set_rng_seed(int(seed))
    start = time.perf_counter()
    kernel = NUTS(
        getattr(pyro_models, problem),
        jit_compile=tuned,
        ignore_jit_warnings=True,
        full_mass=tuned,
    )
    mcmc = MCMC(kernel, 400, num_chains=chains, mp_context="fork", disable_progbar=True)
    mcmc.run(**{name: torch.tensor(column) for name, column in data.items()})
    draws = {name: np.asarray(a) for name, a in mcmc.get_samples(group_by_chain=True).items()}
    return {"seconds": time.perf_counter() - start, **draws}


def svi(data, settings, goal):
    """It stops as soon as the mean ELBO of its last 100 steps has reached the goal.

    Tuned: compiled, with the fastest of five schedules of step sizes that were tried.
    """
    pyro.set_rng_seed(0)
    pyro.enable_validation(settings != "tuned")
    columns, losses = [torch.tensor(data[name]) for name in ("X", "intensity", "t", "y")], []
    start = time.perf_counter()
    guide = AutoMultivariateNormal(pyro_models.nhefs)
    optimiser, loss = pyro.optim.Adam({"lr": 0.005}), Trace_ELBO()
    if settings == "tuned":
        guide(*columns)
        options = {"lr": 0.03, "lrd": 0.01 ** (1 / 3000), "clip_norm": 1e3}
        optimiser, loss = pyro.optim.ClippedAdam(options), JitTrace_ELBO(ignore_jit_warnings=True)
    loop = SVI(pyro_models.nhefs, guide, optimiser, loss)
    while len(losses) < 5000 and (len(losses) < 100 or -np.mean(losses[-100:]) < float(goal)):
        losses.append(loop.step(*columns))
    seconds = time.perf_counter() - start
    found = {name: np.asarray(a) for name, a in guide.median().items()}
    return {"seconds": seconds, "elbo": -np.mean(losses[-100:]), "steps": len(losses), **found}


def own_guide(data, steps=1000):
    """The stock loop, without validation. Each step takes one draw of the guide."""
    pyro.enable_validation(False)
    columns = [torch.tensor(data[name]) for name in ("X", "intensity", "t", "y")]
    adam = pyro.optim.Adam({"lr": 0.01})
    loop = SVI(pyro_models.nhefs, pyro_models.nhefs_guide, adam, Trace_ELBO())
    loop.step(*columns)
    return {
        "seconds": timed(lambda: [loop.step(*columns) for _ in range(steps)])[0],
        "draws": steps,
    }


if __name__ == "__main__":
    serve(globals())
