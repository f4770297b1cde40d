"""cfpp, always with its default settings. What it imports only when first used is on its clock."""

import resource
from functools import partial, reduce

import chain
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pyro_models
import xarray as xr
from protocol import serve, timed

import cfpp
from cfpp.compiling.libraries import libraries


def _fit(data, problem, seed, method="nuts"):
    return cfpp.SCM(getattr(pyro_models, problem)).fit(data, method, seed=seed, progress=False)


def _draws(fit):
    return {name: draws.values for name, draws in fit.posterior.items()}


def nuts(data, problem, settings, seed):
    seconds, fit = timed(lambda: _fit(data, problem, int(seed)))
    rows, built = np.random.default_rng(0).permutation(len(data["y"])), len(libraries().addresses)
    other = {name: column[rows] for name, column in data.items()}
    other["y"][:20] = other["y"][20:40]
    again, _ = timed(lambda: _fit(other, problem, int(seed)))
    own = {"u": fit.abduct()["u"].values} if problem == "unit_latent" else {}
    figures = {"seconds": seconds, "again": again, "recompiled": len(libraries().addresses) - built}
    return figures | _draws(fit) | own


def svi(data):
    seconds, fit = timed(lambda: _fit(data, "nhefs", 0, "svi"))
    return {"seconds": seconds, "elbo": fit.diagnostics["elbo"], **_draws(fit)}


def own_guide(data, optimiser):
    """The whole fit is timed. A step takes three draws of the guide, or one with Adam."""
    options = {"optimiser": pyro.optim.Adam({"lr": 0.01})} if optimiser == "Adam" else {}
    scm, guide = cfpp.SCM(pyro_models.nhefs), pyro_models.nhefs_guide
    seconds, fit = timed(
        lambda: scm.fit(data, "svi", guide=guide, seed=0, progress=False, **options)
    )
    return {"seconds": seconds, "draws": fit.diagnostics["steps"] * (1 if options else 3)}


def small_queries(data):
    """One unit of NHEFS under one value after another; and `do` on site after site."""
    from benchmarks import nhefs

    table = nhefs.load()
    fit = cfpp.SCM.from_formulas(nhefs.FORMULAS, table).fit(table, seed=0, progress=False)
    world, years = fit.abduct(), iter(np.linspace(5, 40, 100))

    def query():
        return world.do(smokeyrs=next(years)).unit(233, "wt82_71")

    def chained(count, is_observed):
        scm = cfpp.SCM(partial(chain.model, steps=count))
        start, names = scm.simulate({"x": np.linspace(-1, 1, 100)}, 1, 1, seed=0), range(count)
        if is_observed:
            parameters = {f"b{i}": np.full(3, 0.7) for i in names}
            known = cfpp.SCM(cfpp.do(scm.model, parameters))
            start = known.abduct(start.do(parameters).to_frame(), seed=0)
        return timed(lambda: reduce(lambda w, i: w.do({f"y{i}": 1.0}), names, start), 3)[0]

    query()
    figures = {"second query": timed(query)[0], "later queries": timed(query, 50)[0]}
    for units in "simulated", "observed":
        for count in 20, 200:
            figures[f"{count} chained `do`, {units}"] = chained(count, units == "observed")
    return {f"{name}, ms": 1000 * seconds for name, seconds in figures.items()}


def audit(data, study):
    from benchmarks.formula_speed import analyses, by_formulas

    _, table, outcomes, terms, _ = next(a for a in analyses() if a[0] == study)
    scm, _ = by_formulas(table, outcomes, terms)
    fitting, fit = timed(lambda: scm.fit(table, seed=0, progress=False))
    return {"fit": fitting, "audit": timed(lambda: cfpp.audit(fit, *outcomes))[0]}


def textbook(data, kind):
    """Ten rows, with known equations or with parameters to fit."""

    def model():
        b = pyro.sample("b", dist.Normal(0, 5)) if kind == "fitted" else 2.0
        with cfpp.units():
            t = pyro.sample("t", dist.Bernoulli(0.5))
            pyro.sample("y", dist.Normal(b * t, 1.0))

    def answer():
        scm = cfpp.SCM(model)
        world = scm.fit(data, progress=False).abduct() if kind == "fitted" else scm.abduct(data)
        return cfpp.summary(cfpp.effect(world, "t", "y"))["mean"].iloc[0]

    return dict(zip(("seconds", "answer"), timed(answer), strict=True))


def _chain(family="Normal", steps=8, units=5000, draws=1000):
    """A posterior from a few rows, and the table to ask about."""
    scm = cfpp.SCM(partial(chain.model, family=family, steps=steps))
    x = pd.DataFrame({"x": np.random.default_rng(0).normal(size=units)})
    table = scm.simulate(x, draws=1, chains=1, seed=0).to_frame()
    return scm.fit(table[:50], "svi", draws, 1, seed=0, progress=False), table


def replay(data, family):
    fit, table = _chain(family)

    def three_steps():
        return fit.abduct(table, seed=0).do(t=1)["y7"].values[0]

    (seconds, answer), (again, _) = timed(three_steps), timed(three_steps, 3)
    b = np.stack([fit.posterior[f"b{i}"].values[0] for i in range(8)], 1)
    given = {"b": b, "x": table["x"], "t": table["t"], "ys": table.filter(like="y").T}
    return {"seconds": seconds, "again": again, "answer": answer, **given}


def scaling(data):
    """Small and large runs take turns, as the machine's own speed drifts."""

    def question(worlds=1, steps=8, **size):
        fit, table = _chain(steps=steps, **size)
        doses = xr.DataArray(np.linspace(0, 1, worlds), dims="dose")
        return lambda: fit.abduct(table, seed=0).do(t=doses).mean(f"y{steps - 1}")

    small, ratios = question(), {}
    for name, size in {"units": 50_000, "draws": 10_000, "steps": 80, "worlds": 10}.items():
        large = question(**{name: size})
        ratios[name] = np.median([timed(large)[0] / timed(small, 3)[0] for _ in range(3)])
    return ratios


def million(data):
    """An effect of 2 + x / 2, so that each unit's own is known."""

    def model(x, z):
        a = pyro.sample("a", dist.Normal(0, 2).expand([3]).to_event(1))
        b = pyro.sample("b", dist.Normal(0, 5).expand([5]).to_event(1))
        sigma = pyro.sample("sigma", dist.HalfNormal(5))
        with cfpp.units():
            t = pyro.sample("t", dist.Bernoulli(logits=a[0] + a[1] * x + a[2] * z))
            pyro.sample("y", dist.Normal(b[0] + (b[1] + b[2] * x) * t + b[3] * x + b[4] * z, sigma))

    rng = np.random.default_rng(0)
    x, z, u, e = *rng.normal(size=(2, 10**6)), rng.logistic(size=10**6), rng.normal(size=10**6)
    t = x - z > u
    table = pd.DataFrame({"x": x, "z": z, "t": t, "y": 1 + (2 + x / 2) * t + x + z + e})
    fitting, fit = timed(lambda: cfpp.SCM(model).fit(table, "svi", 250, seed=0, progress=False))
    averaging, average = timed(lambda: cfpp.effect(fit.abduct(), "t", "y"))
    ranging, own = timed(lambda: cfpp.summary(cfpp.estimands.unit_effects(fit.abduct(), "t", "y")))
    assert abs(average.mean() - 2) < 4 * average.std()
    assert (abs(own["mean"].to_numpy() - 2 - x / 2) < 4 * own["sd"].to_numpy()).all()
    return {"fitting": fitting, "averaging": averaging, "ranging": ranging, "peak": _peak()}


def million_latents(data):
    """Counts with a latent for each unit. Its 1,000 draws would take 8 GB."""

    def model(x):
        b = pyro.sample("b", dist.Normal(0, 2).expand([3]).to_event(1))
        sd = pyro.sample("sd", dist.HalfNormal(1))
        with cfpp.units():
            u, t = pyro.sample("u", dist.Normal(0, sd)), pyro.sample("t", dist.Bernoulli(logits=x))
            pyro.sample("y", dist.Poisson((b[0] + b[1] * t + b[2] * x + u).exp()))

    rng = np.random.default_rng(0)
    x, u = rng.normal(size=(2, 10**6)) * [[1], [0.6]]
    t, untreated = x > rng.logistic(size=10**6), np.exp(0.5 + 0.3 * x + u)
    table = pd.DataFrame({"x": x, "t": t, "y": rng.poisson(untreated * np.exp(0.4 * t))})
    fitting, fit = timed(lambda: cfpp.SCM(model).fit(table, "svi", 250, seed=0, progress=False))
    averaging, average = timed(lambda: cfpp.effect(fit.abduct(), "t", "y"))
    assert abs(average.mean() - untreated.mean() * np.expm1(0.4)) < 4 * average.std()
    return {"fitting": fitting, "averaging": averaging, "peak": _peak()}


def _peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB


if __name__ == "__main__":
    serve(globals())
