"""Would a cull of lynxes have saved hares?

The two populations follow the Lotka-Volterra differential equations, as a site that reads its own
lag. The counts are thousands of pelts bought by the Hudson's Bay Company. The priors are those of
Carpenter (2018), "Predator-prey population dynamics: the Lotka-Volterra model in Stan".
"""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import cfpp

# fmt: off
HARES = [30.0, 47.2, 70.2, 77.4, 36.3, 20.6, 18.1, 21.4, 22.0, 25.4, 27.1,
         40.3, 57.0, 76.6, 52.3, 19.5, 11.2, 7.6, 14.6, 16.2, 24.7]
LYNXES = [4.0, 6.1, 9.8, 35.2, 59.4, 41.7, 19.0, 13.0, 8.3, 9.1, 7.4,
          8.0, 12.3, 19.5, 45.7, 51.1, 29.7, 15.8, 9.7, 10.1, 8.6]
# fmt: on
df = pd.DataFrame({"year": range(1900, 1921), "hare": HARES, "lynx": LYNXES, "cull": 0.0})


def positive_normal(name, mean, sd):
    value = pyro.sample(name, dist.ImproperUniform(dist.constraints.positive, (), ()))
    pyro.factor(f"{name} prior", dist.Normal(mean, sd).log_prob(value))
    return value


def model(year, cull):
    alpha, gamma = (positive_normal(name, 1, 0.5) for name in ("alpha", "gamma"))
    beta, delta = (positive_normal(name, 0.05, 0.05) for name in ("beta", "delta"))
    sigma = pyro.sample("sigma", dist.LogNormal(-1, 1).expand([2]).to_event(1))
    start = pyro.sample("start", dist.LogNormal(np.log(10), 1).expand([2]).to_event(1))

    def rates(state):
        hares, lynxes = state.unbind(-1)
        changes = (alpha - beta * lynxes) * hares, (delta * hares - gamma - cull) * lynxes
        return torch.stack(changes, -1)

    with cfpp.units():
        years = torch.where(year > 1900, 1.0, 0.0)[:, None]  # the first row is the start itself
        before = cfpp.lag("state", initial=start)
        state = pyro.deterministic("state", cfpp.terms.integrate(rates, before, years))
        pyro.sample("hare", dist.LogNormal(state[:, 0].log(), sigma[0]))
        pyro.sample("lynx", dist.LogNormal(state[:, 1].log(), sigma[1]))


scm = cfpp.SCM(model, time="year")

if __name__ == "__main__":
    fit = scm.fit(df, seed=0)
    world = fit.abduct()
    plans = {
        "a cull from 1910": lambda v: 0.3 * (v.time >= 1910),
        "a cull above 30,000 lynxes": lambda v: 0.3 * (v.lag("state", initial=0)[:, 1] > 30),
    }
    for name, plan in plans.items():
        more_hares = cfpp.contrast(world.do(cull=plan), world, "hare").mean("time")
        print(cfpp.summary(more_hares.rename(name)).round(2))
