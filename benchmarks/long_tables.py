"""Long tables: `python -m benchmarks.long_tables PYTHON [STUDY ...]`.

`PYTHON` is that of the peers' environment. Run `cohort` first or alone, as the peak of memory is
that of the whole process.
"""

import resource
import sys
import time

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
from scipy.special import expit

import cfpp
from benchmarks.known_effects import reference
from benchmarks.run import call, show
from cfpp.inference import arviz_bridge
from models import g_formula, lynx_hare


def timed(function, *arguments, **options):
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def model(age):
    b = pyro.sample("b", dist.Normal(0, 2).expand([7]).to_event(1))
    with cfpp.units():
        mean = b[0] * cfpp.lag("A", initial=0) + b[1] * cfpp.lag("L", initial=0)
        level = pyro.sample("L", dist.Normal(mean, 1))
        dose = pyro.sample("A", dist.Bernoulli(logits=b[2] + b[3] * level))
        pyro.sample("died", dist.Bernoulli(logits=b[4] + b[5] * dose + b[6] * level + age / 50))


def people(units, periods):
    """From `model`, with few deaths."""
    rng, parts = np.random.default_rng(0), []
    now = pd.DataFrame({"id": range(units), "age": rng.uniform(20, 80, units), "L": 0.0, "A": 0})
    for visit in range(periods):
        now = now.assign(visit=visit, L=rng.normal(0.6 * now["L"] - 0.5 * now["A"]))
        now["A"] = (rng.random(len(now)) < expit(now["L"])).astype("int8")
        logits = -7 - 0.5 * now["A"] + 0.5 * now["L"] + now["age"] / 50
        now["died"] = (rng.random(len(now)) < expit(logits)).astype("int8")
        parts.append(now)
        now = now[now["died"] == 0]
    return pd.concat(parts, ignore_index=True)


def fit_and_plan(table, draws):
    scm = cfpp.SCM(model, unit="id", time="visit", ends="died")
    fitting, fit = timed(scm.fit, table, "svi", draws, chains=1, seed=0, progress=False)
    plan = fit.abduct().do(A=lambda v: (v["L"] > 0) | (v.lag("A", initial=0) == 1))
    return fitting, timed(cfpp.estimands.risk, plan, "died")[0]


def cohort(python):
    table = people(100_000, 20)
    seconds = fit_and_plan(table, 200)
    show("rows", "seconds to fit", "seconds for a plan", "peak GB")
    show(len(table), *seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)


def herd():
    rate = pyro.sample("rate", dist.Gamma(3, 1))
    with cfpp.units():
        arrivals = pyro.sample("arrivals", dist.Poisson(rate))
        stock = pyro.deterministic("stock", (cfpp.lag("stock", initial=0) / 2).floor() + arrivals)
        pyro.sample("seen", dist.Binomial(stock, 0.6))


def hidden_stock(periods):
    table = pd.DataFrame({"t": range(periods), "seen": np.resize([2, 4, 3, 1, 5], periods)})
    seconds, fit = timed(cfpp.SCM(herd, time="t").fit, table, seed=0, progress=False)
    return seconds, timed(fit.abduct().do(arrivals={0: 9}).__getitem__, "stock")[0]


def growth(python):
    show("ten times the", "times the fit", "times the plan")
    fit_and_plan(people(100, 3), 10)  # for the imports
    base = fit_and_plan(people(2000, 10), 1000)
    for name, size in ("units", (20_000, 10)), ("periods", (2000, 100)):
        show(name, *np.divide(fit_and_plan(people(*size), 1000), base))
    show("periods of a hidden stock", *np.divide(hidden_stock(200), hidden_stock(20)))


def gformula(python):
    table = pd.read_csv(reference("gformula_competing.csv"))
    seconds, risks = timed(g_formula.final_risks, table, seed=0, progress=False)
    show("contender", "seconds", *risks)
    show("cfpp", seconds, *(f"{float(risk.mean()):.3f}" for risk in risks.values()))
    run = call("over_time", "gformula", dict(table), 200, python=python)
    show("pygformula", run["seconds"], *(f"{risk:.3f}" for risk in run["risks"]))


def lotka_volterra(python):
    names = ["alpha", "beta", "gamma", "delta"]
    seconds, fit = timed(lynx_hare.scm.fit, lynx_hare.df, seed=0, progress=False)
    ours = {"seconds": seconds, "theta": np.stack([fit.posterior[name] for name in names], -1)}
    theirs = call("over_time", "lotka_volterra", dict(lynx_hare.df), python=python)
    show("contender", "seconds", "ESS", *names)
    for name, run in ("cfpp", ours), ("NumPyro", theirs):
        ess = arviz_bridge.diagnostics(run["theta"], only=["ess_bulk"])["ess_bulk"].min()
        show(name, run["seconds"], ess, *(f"{mean:.4f}" for mean in run["theta"].mean((0, 1))))


STUDIES = {study.__name__: study for study in (cohort, growth, gformula, lotka_volterra)}

if __name__ == "__main__":
    for name in sys.argv[2:] or STUDIES:
        print(f"\n### {name}")
        STUDIES[name](sys.argv[1])
