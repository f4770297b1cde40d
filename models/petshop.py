"""Which service caused an incident?

This shares out the blame for a web shop's slowness or errors along its call graph, and raises an
alarm when one service's own noise is unusual. Run it with the folder of one scenario of the PetShop
data (Hardt et al. 2024, CC-BY-4.0).
"""

import json
import sys
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist

import cfpp

SITE = "PetSite"
WORSE = {"latency": 1, "availability": -1}
WINDOW = 2  # rows of five minutes, from the start of an incident
FALSE_ALARMS = 0.02  # of the normal windows on which the alarm is set


def metric_of(folder: Path, metric: str) -> pd.DataFrame:
    table = pd.read_csv(folder / "metrics.csv", header=[0, 1, 2], index_col=0)
    return table.xs((metric, "Sum" if metric == "requests" else "Average"), axis=1, level=[1, 2])


class Monitor:
    """A model of one metric in normal running, in which a caller inherits its callees' trouble."""

    def __init__(self, folder: Path, metric: str, rows: slice = slice(None), **options):
        normal, self.sign = metric_of(folder / "noissue", metric)[rows], WORSE[metric]
        calls = nx.DiGraph(pd.read_csv(folder / "graph.csv", index_col=0))
        calls = calls.subgraph(normal.dropna(axis=1, thresh=len(normal) // 2))
        calls = calls.subgraph({SITE, *nx.descendants(calls, SITE)})
        self.services = list(nx.lexicographical_topological_sort(calls))[::-1]
        self.usual = normal[self.services].median()
        requests, table = metric_of(folder / "noissue", "requests").median(), self.trouble(normal)
        spreads, floors = table.std(), 0.001 * self.usual.clip(lower=self.usual[SITE] / 100)

        def model():
            mechanisms = {}
            for name in self.services:
                # A callee's trouble counts once for each call that one request makes to it.
                ratios = {k: min(requests[k] / requests[name], 1) for k in calls[name]}
                laws = {k: dist.LogNormal(np.log(ratio), 0.3) for k, ratio in ratios.items()}
                weights = {k: pyro.sample(f"{k} in {name}", law) for k, law in laws.items()}
                sd = pyro.sample(
                    f"sd of {name}", dist.LogNormal(np.log(spreads[name] + floors[name]), 0.5)
                )
                mechanisms[name] = weights, sd + floors[name]
            with cfpp.units():
                values = {}
                for name, (weights, sd) in mechanisms.items():
                    inherited = sum(weight * values[callee] for callee, weight in weights.items())
                    values[name] = pyro.sample(name, dist.Normal(inherited, sd))

        self.fit = cfpp.SCM(model).fit(table, **{"draws": 100, "chains": 2} | options)
        self.threshold = self.surprise(normal).max(axis=1).quantile(1 - FALSE_ALARMS)

    def trouble(self, metrics: pd.DataFrame) -> pd.DataFrame:
        """How much worse than usual each service is. One that had no requests is as usual."""
        return (self.sign * (metrics.reindex(columns=self.services) - self.usual)).fillna(0)

    def surprise(self, metrics: pd.DataFrame) -> pd.DataFrame:
        """Each service's own noise, in standard deviations, averaged over each window."""
        world = self.fit.abduct(self.trouble(metrics))
        noise = {name: world.noise(name).mean(("chain", "draw")) for name in self.services}
        return pd.DataFrame(noise).rolling(WINDOW).mean().dropna()

    def shares(self, window: pd.DataFrame):
        """Each service's share of the site's trouble."""
        return cfpp.estimands.attribute(
            self.fit.abduct(self.trouble(window).mean().to_dict()), SITE
        )

    def alarms(self, metrics: pd.DataFrame) -> pd.Series:
        return self.surprise(metrics).max(axis=1) > self.threshold


def incidents(folder: Path):
    """Each one's name, its metric, its window, and its true cause."""
    for path in sorted(folder.glob("t*/issue_*")):
        about = json.loads((path / "target.json").read_text())
        metric, start = about["target"]["metric"], about["target"]["timestamp"]
        window = metric_of(path, metric).loc[start:].head(WINDOW)
        yield path.relative_to(folder), metric, window, about["root_cause"]["node"]


def diagnoses(folder: Path, **options) -> pd.DataFrame:
    monitors, rows = {metric: Monitor(folder, metric, **options) for metric in WORSE}, {}
    for name, metric, window, cause in incidents(folder):
        blamed = monitors[metric].shares(window).mean(("chain", "draw")).idxmax().item()
        rows[name] = metric, cause, blamed, monitors[metric].alarms(window).any()
    return pd.DataFrame.from_dict(rows, "index", columns=["metric", "cause", "blamed", "alarm"])


def false_alarms(folder: Path, metric: str, **options) -> float:
    """The share of alarms in the second half of normal running, under a fit to the first."""
    normal = metric_of(folder / "noissue", metric)
    monitor = Monitor(folder, metric, slice(len(normal) // 2), **options)
    return monitor.alarms(normal[len(normal) // 2 :]).mean()


if __name__ == "__main__":
    scenario, settings = Path(sys.argv[1]), {"method": "svi", "seed": 0, "progress": False}
    results = diagnoses(scenario, **settings)
    print(results.to_string())
    print(f"right: {(results['blamed'] == results['cause']).sum()} of {len(results)}")
    for name in WORSE:
        print(f"false alarms for {name}: {false_alarms(scenario, name, **settings):.1%}")
