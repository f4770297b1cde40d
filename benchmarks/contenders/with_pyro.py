"""Pyro's own NUTS, and a stock SVI loop."""

import os
import time

import numpy as np
import pyro
import pyro_models
import torch
from protocol import serve
from pyro.infer import MCMC, NUTS

torch.set_default_dtype(torch.float64)


def nuts(data, problem, settings):
    """A chain for each core. It runs fewer draws than the others, to finish in minutes."""
    tuned, chains = settings == "tuned", min(os.cpu_count(), 4)
    torch.set_num_threads(1)
    pyro.set_rng_seed(0)
    start = time.perf_counter()
    kernel = NUTS(
        getattr(pyro_models, problem),
        jit_compile=tuned,
        ignore_jit_warnings=True,
        full_mass=tuned and problem != "unit_latent",
    )
    mcmc = MCMC(kernel, 400, num_chains=chains, mp_context="fork", disable_progbar=True)
    mcmc.run(**{name: torch.tensor(column) for name, column in data.items()})
    draws = {name: np.asarray(a) for name, a in mcmc.get_samples(group_by_chain=True).items()}
    return {"seconds": time.perf_counter() - start, **draws}


if __name__ == "__main__":
    serve(globals())
