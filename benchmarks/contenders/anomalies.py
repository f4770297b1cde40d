"""DoWhy's attribution of anomalies."""

import networkx as nx
import numpy as np
import pandas as pd
from protocol import serve, timed


def dowhy_shares(data):
    """Of the gap from the mean, with linear mechanisms and otherwise its defaults."""
    from dowhy import gcm

    gcm.config.disable_progress_bars()
    graph = nx.relabel_nodes(nx.DiGraph(data["edges"].T), str)
    names, model = list(graph), gcm.InvertibleStructuralCausalModel(graph)
    for name in names:
        regression = gcm.AdditiveNoiseModel(gcm.ml.create_linear_regressor())
        model.set_causal_mechanism(
            name, regression if graph.pred[name] else gcm.EmpiricalDistribution()
        )
    gcm.fit(model, pd.DataFrame(data["table"], columns=names))
    anomalies = pd.DataFrame(data["anomalies"], columns=names)
    seconds, shares = timed(
        lambda: gcm.attribute_anomalies(model, names[-1], anomalies, attribute_mean_deviation=True)
    )
    return {"seconds": seconds, "shares": np.stack([shares[name] for name in names], 1)}


serve(globals())
