"""Errors in known effects: `python -m benchmarks.accuracy PYTHON [STUDY ...]`.

`PYTHON` is that of the peers' environment. cfpp always gets `SCM.from_graph` and its defaults.
"""

import argparse
import os
import time

import numpy as np
import pandas as pd

import cfpp
from benchmarks import known_effects
from benchmarks.run import call, show
from models import petshop


def by_cfpp(study):
    """Every covariate is a parent of the treatment and of the outcome."""
    start, covariates = time.perf_counter(), list(study.scored)
    edges = [("t", "y"), *((x, effect) for x in covariates for effect in ("t", "y"))]
    scm = cfpp.SCM.from_graph(edges, study.table, treatments=["t"])
    fit = scm.fit(study.table, seed=0, progress=False)
    effects = cfpp.estimands.conditional_effects(fit.abduct(study.scored), "t", "y")
    seconds, draws = time.perf_counter() - start, effects.values.reshape(-1, len(study.truth))
    low, high = np.quantile(draws, [0.025, 0.975], axis=0)
    return {"seconds": seconds, "mean": draws.mean(0), "low": low, "high": high}


def by_peer(python, peer, study):
    x = pd.get_dummies(pd.concat([study.table[list(study.scored)], study.scored])).to_numpy(float)
    table = {name: study.table[name].to_numpy(float) for name in ("t", "y")}
    data = table | {"x": x[: len(study.table)], "scored": x[len(study.table) :]}
    return call("with_specialists", peer, data, python=python)


def scores(answer, truth):
    """The root of the PEHE, the coverage of 95% intervals, and the seconds."""
    is_covered = (answer["low"] <= truth) & (truth <= answer["high"])
    return np.sqrt(np.mean((answer["mean"] - truth) ** 2)), is_covered.mean(), answer["seconds"]


def conditional_effects(studies, contenders, python):
    show("contender", "root PEHE", "coverage", "mean seconds", "most seconds")
    studies = list(studies)
    for name in (name for name in ("cfpp", "bcf", "causal_forest") if name in contenders):
        answers = (by_cfpp(s) if name == "cfpp" else by_peer(python, name, s) for s in studies)
        table = np.array([scores(a, s.truth) for a, s in zip(answers, studies, strict=True)])
        show(name, *(f"{mean:.3f}" for mean in table.mean(0)), table[:, 2].max())


def acic(contenders, python):
    conditional_effects(known_effects.acic(), contenders, python)


def ihdp(contenders, python):
    conditional_effects(known_effects.ihdp(), contenders, python)


def _counterfactuals(name, table, python):
    questions = known_effects.QUESTIONS
    if name == "gcm":
        asked = {
            "edges": known_effects.GRAPH,
            "set": list(questions),
            "to": list(questions.values()),
        }
        return call("with_specialists", "gcm", dict(table) | asked, python=python)["mean"]
    scm = cfpp.SCM.from_graph(known_effects.GRAPH, table, treatments=["b"])
    world = scm.fit(table, draws=100, seed=0, progress=False).abduct()
    return [world.do({k: x})["y"].mean(("chain", "draw")).values for k, x in questions.items()]


def graphs(contenders, python):
    """The root mean square error of each unit's `y`, over its sd, on three graphs of each kind."""
    show("noise", "contender", *(f"do({k}={x})" for k, x in known_effects.QUESTIONS.items()))
    for noise in known_effects.NOISES:
        for name in (name for name in ("cfpp", "gcm") if name in contenders):
            errors = []
            for table, truths in (known_effects.nonlinear_graph(noise, seed) for seed in range(3)):
                gaps = np.subtract(_counterfactuals(name, table, python), list(truths.values()))
                errors.append(np.sqrt(np.mean(gaps**2, 1)) / table["y"].std())
            show(noise, name, *(f"{error:.3f}" for error in np.mean(errors, 0)))


def pet_shop(contenders, python):
    if "cfpp" not in contenders:
        return
    folder = known_effects.reference("petshop")
    options = {"method": "svi", "seed": 0, "progress": False}
    results = petshop.diagnoses(folder, **options)
    results["right"] = results["blamed"] == results["cause"]
    show("metric", "incidents", "true cause first", "with an alarm", "false alarms")
    for metric, rows in results.groupby("metric"):
        rate = petshop.false_alarms(folder, metric, **options)
        show(metric, len(rows), int(rows["right"].sum()), int(rows["alarm"].sum()), f"{rate:.1%}")


STUDIES = {study.__name__: study for study in (acic, ihdp, graphs, pet_shop)}
CONTENDERS = "cfpp", "bcf", "causal_forest", "gcm"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("studies", nargs="*", default=list(STUDIES))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    arguments = parser.parse_args()
    if "CFPP_REFERENCE_DATA" not in os.environ:
        parser.error("set CFPP_REFERENCE_DATA to the folder with acic2016/ and ihdp.npz")
    for name in arguments.studies:
        print(f"\n### {name}")
        STUDIES[name](arguments.contenders, arguments.python)
