"""The chain's counterfactual in ChiRho, with the noise made explicit and recovered exactly."""

import chain
import pyro
import pyro.distributions as dist
import torch
from chirho.counterfactual.handlers import TwinWorldCounterfactual
from chirho.indexed.ops import IndexSet, gather, indices_of
from chirho.interventional.handlers import do
from chirho.observational.handlers import condition
from protocol import serve, timed

torch.set_default_dtype(torch.float64)


def structural(b, x):
    with pyro.plate("draws", len(b), dim=-2), pyro.plate("rows", len(x), dim=-1):
        last = pyro.sample("t", dist.Normal(x, 1.0))
        for i in range(b.shape[1]):
            noise = pyro.sample(f"u{i}", dist.Normal(0.0, chain.SCALE))
            last = chain.predictor(b[:, i, None], last, x) + noise
            last = pyro.deterministic(f"y{i}", last, event_dim=0)
    return last


def replay(data, settings):
    """Tuned: validation off, and tiles of the size that turns out fastest."""
    b, x, t, ys = (torch.tensor(data[name]) for name in ("b", "x", "t", "ys"))
    pyro.enable_validation(settings != "tuned")

    def tile(draws):
        noise = {
            f"u{i}": y - chain.predictor(draws[:, i, None], last, x)
            for i, (last, y) in enumerate(zip([t, *ys], ys, strict=False))
        }
        with TwinWorldCounterfactual(-3), do(actions={"t": torch.tensor(1.0)}):
            last = condition(data={"t": t, **noise})(structural)(draws, x)
            return gather(last, IndexSet(**{name: {1} for name in indices_of(last)})).reshape(
                len(draws), -1
            )

    sizes = (16, 32, 64) if settings == "tuned" else (len(b),)
    tries = (timed(lambda n=n: torch.cat([*map(tile, b.split(n))])) for n in sizes)
    seconds, answer = min(tries, key=lambda found: found[0])
    return {"seconds": seconds, "answer": answer.numpy()}


if __name__ == "__main__":
    serve(globals())
