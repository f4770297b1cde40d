"""The speed of models from formulas and graphs: `python -m benchmarks.formula_speed`."""

import resource
import time

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist

import cfpp
from benchmarks import nhefs
from benchmarks.accuracy import by_cfpp, scores
from benchmarks.known_effects import long_table, reference
from benchmarks.run import show


def analyses():
    """Each one's table, its two outcomes in order, and its covariates for a formula and by hand."""
    table = nhefs.load()
    yield "NHEFS", table, ["qsmk", "wt82_71"], nhefs.COVARIATES, nhefs.covariates(table)
    table = pd.read_csv(reference("jobs2.csv"))
    names = ["treat", "depress1", "econ_hard", "sex", "age", "occp", "marital", "nonwhite", "educ"]
    names.append("income")
    known = pd.get_dummies(table[names], drop_first=True)
    yield "JOBS II", table, ["job_seek", "depress2"], " + ".join(names), known
    table = pd.read_csv(reference("rhc_72.csv.gz"))
    known = table.drop(columns=["RHC", "survival"])
    yield "RHC", table, ["RHC", "survival"], " + ".join(f"`{name}`" for name in known), known


def by_hand(table, outcomes, known):
    first, second = outcomes
    is_binary = {name: table[name].nunique() == 2 for name in outcomes}

    def model(X):
        a, b = (
            pyro.sample(k, dist.Normal(0, 5).expand([X.shape[1] + n]).to_event(1))
            for k, n in (("a", 1), ("b", 2))
        )
        sds = {k: pyro.sample(f"sd {k}", dist.HalfNormal(10)) for k in outcomes if not is_binary[k]}

        def site(name, mean):
            law = dist.Bernoulli(logits=mean) if is_binary[name] else dist.Normal(mean, sds[name])
            return pyro.sample(name, law)

        with cfpp.units():
            site(second, b[0] + b[1] * site(first, a[0] + X @ a[1:]) + X @ b[2:])

    standardised = (known.astype(float) - known.mean()) / known.std()
    return cfpp.SCM(model, {"X": list(known)}), standardised.join(table[outcomes])


def by_formulas(table, outcomes, terms):
    first, second = outcomes
    return cfpp.SCM.from_formulas(
        [f"{first} ~ {terms}", f"{second} ~ {first} + {terms}"], table
    ), table


def flexible():
    """It runs first, as the peak of memory is that of the whole process."""
    show("rows", "root PEHE", "coverage", "seconds", "peak GB")
    for count in 25_000, 100_000:
        study = long_table(count)
        result = scores(by_cfpp(study), study.truth)
        show(count, *result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)


def against_hand_written():
    """From the table to NUTS's draws, with the smallest ESS. Imports are left out."""
    rng = np.random.default_rng(0)
    warm_up = pd.DataFrame(rng.normal(size=(100, 2)), columns=["x", "y"])
    cfpp.SCM.from_formulas("y ~ x", warm_up).fit(warm_up, seed=0, progress=False)
    show("analysis", "model", "seconds", "ESS/s")
    for name, table, outcomes, terms, known in analyses():
        for make, columns in (by_hand, known), (by_formulas, terms):
            start = time.perf_counter()
            scm, data = make(table, outcomes, columns)
            ess = scm.fit(data, seed=0, progress=False).diagnostics["ess"]
            seconds = time.perf_counter() - start
            show(name, make.__name__, seconds, ess / seconds)


if __name__ == "__main__":
    flexible()
    against_hand_written()
