"""The chain's counterfactual under do(t=1), written out in torch and in SciPy."""

import time

import chain
import numpy as np
import torch
from protocol import serve, timed
from scipy import special, stats

LAWS = {
    "Bernoulli": lambda eta: stats.bernoulli(special.expit(eta - 1)),
    "Poisson": lambda eta: stats.poisson(np.exp(eta)),
    "NegativeBinomial": lambda eta: stats.nbinom(5, special.expit(1.5 - eta)),
    "Gamma": lambda eta: stats.gamma(1 + np.exp(eta), scale=0.5),
}


def in_torch(data):
    """In tiles of the size that turns out fastest."""
    b, x, t, ys = (torch.tensor(data[name]) for name in ("b", "x", "t", "ys"))

    def tile(draws):
        factual, changed = t, torch.ones_like(t)
        for own, y in zip(draws.transpose(0, 1)[:, :, None], ys, strict=True):
            noise = y - chain.predictor(own, factual, x)
            factual, changed = y, chain.predictor(own, changed, x) + noise
        return changed

    tries = (timed(lambda n=n: torch.cat([*map(tile, b.split(n))]), 3) for n in (8, 16, 32, 64))
    seconds, answer = min(tries, key=lambda found: found[0])
    return {"seconds": seconds, "answer": answer.numpy()}


def in_scipy(data, family):
    b, x, rng = torch.tensor(data["b"]), torch.tensor(data["x"]), np.random.default_rng(0)
    start, inverting = time.perf_counter(), 0
    factual, changed = data["t"], np.ones(len(x))
    for own, y in zip(b.transpose(0, 1)[:, :, None], data["ys"], strict=True):
        before, after = (
            LAWS[family](chain.predictor(own, torch.tensor(last), x).numpy())
            for last in (factual, changed)
        )
        u = before.cdf(y)
        if family != "Gamma":
            u -= rng.random(u.shape) * before.pmf(y)
        seconds, changed = timed(lambda law=after, u=u: law.ppf(u))
        factual, inverting = y, inverting + seconds
    return {"seconds": time.perf_counter() - start, "ppf": inverting, "answer": changed}


if __name__ == "__main__":
    serve(globals())
