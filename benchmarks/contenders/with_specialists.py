"""Tools for effects that vary, and for counterfactuals on a graph, each with its defaults."""

import numpy as np
import pandas as pd
from protocol import serve, timed


def _as_answer(seconds, mean, low, high):
    return {"seconds": seconds, "mean": mean, "low": low, "high": high}


def bcf(data):
    """stochtree's Bayesian causal forest, with its own propensity model and 500 draws."""
    from stochtree import BCFModel

    def run():
        model, arm = BCFModel(), np.zeros(len(data["scored"]))
        model.sample(
            *(data[k] for k in ("x", "t", "y")),
            X_test=data["scored"],
            Z_test=arm,
            num_mcmc=500,
            general_params={"random_seed": 0},
        )
        return model.tau_hat_test.reshape(len(arm), -1)

    seconds, draws = timed(run)
    return _as_answer(seconds, draws.mean(1), *np.quantile(draws, [0.025, 0.975], axis=1))


def causal_forest(data):
    """EconML's `CausalForestDML`."""
    from econml.dml import CausalForestDML

    def run():
        model = CausalForestDML(discrete_treatment=True, random_state=0)
        model.fit(data["y"], data["t"], X=data["x"])
        return model.effect(data["scored"]), *model.effect_interval(data["scored"], alpha=0.05)

    seconds, answer = timed(run)
    return _as_answer(seconds, *answer)


def gcm(data):
    """DoWhy-GCM's automatic mechanisms, of its best quality but for AutoGluon."""
    import networkx as nx
    from dowhy import gcm

    gcm.config.disable_progress_bars()
    gcm.util.general.set_random_seed(0)
    table = pd.DataFrame({name: data[name] for name in np.unique(data["edges"]).tolist()})

    def run():
        model = gcm.InvertibleStructuralCausalModel(nx.DiGraph(data["edges"].tolist()))
        gcm.auto.assign_causal_mechanisms(model, table, gcm.auto.AssignmentQuality.BETTER)
        gcm.fit(model, table)
        questions = zip(data["set"].tolist(), data["to"], strict=True)
        return [
            gcm.counterfactual_samples(model, {k: lambda _, x=x: x}, observed_data=table)["y"]
            for k, x in questions
        ]

    seconds, answers = timed(run)
    return {"seconds": seconds, "mean": np.stack(answers)}


serve(globals())
