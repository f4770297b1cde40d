"""Which hospitals lose more patients than an ordinary one would have? The data is simulated.

Hospitals differ in size and in how sick their patients are. `risk` is a patient's log odds of death
by a standard score. Partial pooling keeps a small hospital's bad luck from passing for bad care.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist

import cfpp

COUNT = 20


def load() -> pd.DataFrame:
    rng = np.random.default_rng(0)
    place = np.repeat(np.arange(COUNT), np.geomspace(20, 500, COUNT).astype(int))
    risk = rng.normal(rng.normal(-2, 0.5, COUNT)[place], 0.8)
    died = rng.logistic(risk + rng.normal(0, 0.4, COUNT)[place]) > 0
    return pd.DataFrame({"hospital": [f"H{i:02}" for i in place], "risk": risk, "died": died})


def model(hospital, risk):
    usual = pyro.sample("usual", dist.Normal(0, 1))
    spread = pyro.sample("spread", dist.HalfNormal(0.5))
    with cfpp.groups("hospital"):
        own = pyro.sample("own", dist.Normal(0, 1))
    with cfpp.units():
        pyro.sample("died", dist.Bernoulli(logits=risk + usual + spread * own[hospital]))


def answers(picture: Path = Path("output/hospitals.png"), **options) -> dict:
    table = load()
    fit = cfpp.SCM(model).fit(table, target_accept=0.95, **options)
    world = fit.abduct()
    ordinary = world.do(own=0)
    excess = cfpp.contrast(world, ordinary, "died", by="hospital")

    # A hospital that the fit did not see, where 10 of the first 30 patients have died.
    patients = pd.DataFrame({"hospital": "New", "risk": -2.0, "died": np.arange(30) < 10})
    new = fit.abduct(patients, seed=fit.seed)
    excess_of_new = cfpp.contrast(new, new.do(own=0), "died", target="sample")

    # The funnel: how far chance alone takes a hospital from its expected deaths.
    crude = table.groupby("hospital")["died"].agg(["mean", "size"])
    expected = cfpp.estimands.trajectory(ordinary, ["died"], by="hospital").squeeze("step")
    raw = crude["mean"] - expected.mean(["chain", "draw"]).to_pandas()
    sizes, rate = np.geomspace(15, 550), table["died"].mean()
    limit = 1.96 * np.sqrt(rate * (1 - rate) / sizes)
    mean, (low, high) = (
        excess.mean(["chain", "draw"]),
        excess.quantile([0.05, 0.95], ["chain", "draw"]),
    )
    figure, ax = cfpp.plots.panels(1, 4)
    ax.fill_between(sizes, -limit, limit, color="0.9", label="95% of ordinary hospitals")
    ax.plot(crude["size"], raw, "x", color="0.3", label="observed less expected")
    ax.errorbar(crude["size"], mean, [mean - low, high - mean], fmt="o", label="pooled, with 90%")
    ax.set(xscale="log", xlabel="patients", ylabel="excess deaths per patient")
    ax.set_xticks(ticks := [20, 50, 100, 200, 500], ticks)
    ax.minorticks_off()
    ax.legend(frameon=False)
    picture.parent.mkdir(exist_ok=True)
    figure.savefig(picture, dpi=120)
    return {"excess deaths per patient": excess, "in a new hospital": excess_of_new}


if __name__ == "__main__":
    for question, draws in answers(seed=0).items():
        print(cfpp.summary(draws.rename(question)))
