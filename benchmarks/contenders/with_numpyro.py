"""NumPyro's NUTS. The latent class is summed out by hand, which is its fastest form."""

import time

import numpyro

numpyro.set_host_device_count(4)
numpyro.enable_x64()

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
import numpyro.distributions as dist  # noqa: E402
from numpyro.infer import MCMC, NUTS, init_to_median  # noqa: E402
from protocol import serve  # noqa: E402


def normal(name, sd, *shape):
    return numpyro.sample(name, dist.Normal(0.0, sd).expand(shape).to_event())


def nhefs(X, intensity, t, y):
    k = X.shape[-1]
    a0, a = normal("a0", 2.5), normal("a", 1.0, k)
    b0, b, gain = normal("b0", 10.0), normal("b", 5.0, k), normal("gain", 10.0, 2)
    sigma = numpyro.sample("sigma", dist.HalfNormal(10.0))
    numpyro.sample("t", dist.Bernoulli(logits=a0 + X @ a), obs=t)
    numpyro.sample("y", dist.Normal(b0 + X @ b + t * (gain[0] + gain[1] * intensity), sigma), obs=y)


def hierarchical(group, x, t, y):
    b, z = normal("b", 2.0, 3), normal("z", 1.0, 40)
    tau = numpyro.sample("tau", dist.HalfNormal(1.0))
    numpyro.sample("y", dist.Bernoulli(logits=b[0] + tau * z[group] + b[1] * x + b[2] * t), obs=y)


def latent_class(x, t, y):
    a, b = normal("a", 2.0, 4), normal("b", 2.0, 3)
    gap = numpyro.sample("gap", dist.LogNormal(1.0, 0.5))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2.0))
    joint = [
        dist.Bernoulli(logits=a[0] + a[1] * x).log_prob(c)
        + dist.Bernoulli(logits=a[2] + a[3] * c).log_prob(t)
        + dist.Normal(b[0] + b[1] * t + b[2] * x + gap * c, sigma).log_prob(y)
        for c in (0, 1)
    ]
    numpyro.factor("rows", jnp.logaddexp(*joint))


def unit_latent(w, t, y):
    a, b, u = normal("a", 2.0, 2), normal("b", 1.0, 3), normal("u", 1.0, len(w))
    numpyro.sample("w", dist.Normal(u, 0.7), obs=w)
    numpyro.sample("t", dist.Bernoulli(logits=a[0] + a[1] * u), obs=t)
    numpyro.sample("y", dist.Poisson(jnp.exp(b[0] + b[1] * t + b[2] * u)), obs=y)


def sample(model, data, seed, warmup=1000, **options):
    start = time.perf_counter()
    mcmc = MCMC(
        NUTS(model, **options),
        num_warmup=warmup,
        num_samples=1000,
        num_chains=4,
        progress_bar=False,
    )
    mcmc.run(jax.random.key(int(seed)), **data)
    draws = {name: np.asarray(a) for name, a in mcmc.get_samples(group_by_chain=True).items()}
    return {"seconds": time.perf_counter() - start, **draws}


def nuts(data, problem, settings, seed):
    """Tuned: a dense mass matrix for the shared parameters, a start at the prior median, and
    a shorter warm-up."""
    model = globals()[problem]
    if settings != "tuned":
        return sample(model, data, seed)
    dense = [("a", "b")] if problem == "unit_latent" else True
    return sample(model, data, seed, 600, dense_mass=dense, init_strategy=init_to_median)


if __name__ == "__main__":
    serve(globals())
