"""PyMC, compiled by numba and sampled by nutpie. The latent class is summed out by hand."""

import time

import nutpie
import pymc as pm
import pytensor.tensor as pt
from protocol import serve


def normal(name, sd, *shape):
    return pm.Normal(name, 0.0, sd, shape=shape)


def nhefs(X, intensity, t, y):
    k = X.shape[-1]
    a0, a = normal("a0", 2.5), normal("a", 1.0, k)
    b0, b, gain = normal("b0", 10.0), normal("b", 5.0, k), normal("gain", 10.0, 2)
    sigma = pm.HalfNormal("sigma", 10.0)
    pm.Bernoulli("t", logit_p=a0 + pt.dot(X, a), observed=t)
    pm.Normal("y", b0 + pt.dot(X, b) + t * (gain[0] + gain[1] * intensity), sigma, observed=y)


def hierarchical(group, x, t, y):
    b, z, tau = normal("b", 2.0, 3), normal("z", 1.0, 40), pm.HalfNormal("tau", 1.0)
    pm.Bernoulli("y", logit_p=b[0] + tau * z[group] + b[1] * x + b[2] * t, observed=y)


def latent_class(x, t, y):
    a, b = normal("a", 2.0, 4), normal("b", 2.0, 3)
    gap, sigma = pm.LogNormal("gap", 1.0, 0.5), pm.HalfNormal("sigma", 2.0)
    joint = [
        pm.logp(pm.Bernoulli.dist(logit_p=a[0] + a[1] * x), c)
        + pm.logp(pm.Bernoulli.dist(logit_p=a[2] + a[3] * c), t)
        + pm.logp(pm.Normal.dist(b[0] + b[1] * t + b[2] * x + gap * c, sigma), y)
        for c in (0, 1)
    ]
    pm.Potential("rows", pt.logaddexp(*joint).sum())


def unit_latent(w, t, y):
    a, b, u = normal("a", 2.0, 2), normal("b", 1.0, 3), normal("u", 1.0, len(w))
    pm.Normal("w", u, 0.7, observed=w)
    pm.Bernoulli("t", logit_p=a[0] + a[1] * u, observed=t)
    pm.Poisson("y", pt.exp(b[0] + b[1] * t + b[2] * u), observed=y)


def sample(build, data, settings, seed):
    """Tuned: nutpie's low-rank mass matrix."""
    start = time.perf_counter()
    with pm.Model() as model:
        build(**data)
    compiled = nutpie.compile_pymc_model(model)
    ready = time.perf_counter()
    trace = nutpie.sample(
        compiled,
        draws=1000,
        chains=4,
        seed=int(seed),
        progress_bar=False,
        low_rank_modified_mass_matrix=settings == "tuned",
    )
    draws = {v.name: trace.posterior[v.name].values for v in model.unobserved_RVs}
    end = time.perf_counter()
    return {"seconds": end - start, "again": end - ready, **draws}


def nuts(data, problem, settings, seed):
    return sample(globals()[problem], data, settings, seed)


if __name__ == "__main__":
    serve(globals())
