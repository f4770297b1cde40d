"""Which hospitals lose more patients than an ordinary one would have?

The data is simulated. Hospitals differ in size and in how sick their patients are. `risk` is a
patient's log odds of death by a standard score. Partial pooling keeps a small hospital's bad luck
from passing for bad care.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
from scipy.special import expit

import cfpp

rng = np.random.default_rng(0)
place = np.repeat(np.arange(20), np.geomspace(20, 500, 20).astype(int))
df = pd.DataFrame({"hospital": [f"H{i:02}" for i in place]})
df["risk"] = rng.normal(rng.normal(-2, 0.5, 20)[place], 0.8)
df["died"] = rng.logistic(df["risk"] + rng.normal(0, 0.4, 20)[place]) > 0


def model(hospital, risk):
    usual = pyro.sample("usual", dist.Normal(0, 1))
    spread = pyro.sample("spread", dist.HalfNormal(0.5))
    with cfpp.groups("hospital"):
        own = pyro.sample("own", dist.Normal(0, 1))
    with cfpp.units():
        pyro.sample("died", dist.Bernoulli(logits=risk + usual + spread * own[hospital]))


fit = cfpp.SCM(model).fit(df, target_accept=0.95, seed=0)
world = fit.abduct()
excess = cfpp.contrast(world, world.do(own=0), "died", by="hospital")
print(cfpp.summary(excess.rename("excess deaths per patient")).round(3))

# A hospital that the fit did not see, where 10 of the first 30 patients have died.
patients = pd.DataFrame({"hospital": "New", "risk": -2.0, "died": np.arange(30) < 10})
new = fit.abduct(patients, seed=0)
excess_of_new = cfpp.contrast(new, new.do(own=0), "died", target="sample")
print(cfpp.summary(excess_of_new.rename("in the new hospital")).round(3))

# A funnel plot: how far chance alone takes a hospital from its expected deaths.
expected = expit(df["risk"] + float(fit.posterior["usual"].mean()))
crude = (df["died"] - expected).groupby(df["hospital"]).agg(["mean", "size"])
sizes, rate = np.geomspace(15, 550), df["died"].mean()
limit = 1.96 * np.sqrt(rate * (1 - rate) / sizes)
low, middle, high = excess.quantile([0.05, 0.5, 0.95], ["chain", "draw"])

figure, ax = cfpp.plots.panels(1, height=4)
ax.fill_between(sizes, -limit, limit, color="0.9", label="95% of ordinary hospitals")
ax.plot(crude["size"], crude["mean"], "x", color="0.3", label="observed less expected")
ax.errorbar(crude["size"], middle, [middle - low, high - middle], fmt="o", label="pooled, with 90%")
ax.set(xscale="log", xlabel="patients", ylabel="excess deaths per patient")
ax.legend(frameon=False)
Path("output").mkdir(exist_ok=True)
figure.savefig("output/hospitals.png", dpi=120)
