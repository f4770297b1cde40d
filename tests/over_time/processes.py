"""Random processes over time, each as a Pyro model and with an exact oracle that shares no code."""

import itertools
from collections import defaultdict

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from scipy import special

import cfpp

NAMES = ("L", "A", "Y")


def with_gaps(table, rng, share=0.25):
    """With empty cells and skipped rows, in a random order. Each unit keeps its first row."""
    table = table.copy()
    names = [name for name in table if name not in ("id", "t")]
    table[names] = table[names].mask(rng.random(table[names].shape) < share)
    is_kept = (rng.random(len(table)) > share) | ~table["id"].duplicated() | (table["id"] == 0)
    return table[is_kept].sample(frac=1, random_state=rng)


class LinearProcess:
    """Three normal variables that read the ones before them, two lags, and a running total of A."""

    def __init__(self, rng, periods=5):
        self.periods, self.now = periods, np.tril(rng.normal(0, 0.6, (3, 3)), -1)
        self.lags, self.of_total = rng.normal(0, 0.3, (2, 3, 3)), rng.normal(0, 0.2, 3)
        self.initial, self.sds = rng.normal(size=3), rng.uniform(0.5, 1.5, 3)

    def model(self):
        with cfpp.units():
            earlier, values = cfpp.lag("total", initial=0), []
            for i, name in enumerate(NAMES):
                mean = self.of_total[i] * earlier + sum(
                    self.now[i, j] * x for j, x in enumerate(values)
                )
                for (k, j), slope in np.ndenumerate(self.lags[:, i]):
                    mean = mean + slope * cfpp.lag(NAMES[j], k + 1, initial=self.initial[j])
                values.append(pyro.sample(name, dist.Normal(mean, self.sds[i])))
            pyro.deterministic("total", earlier + values[1])

    def run(self, noise, start, plan=None):
        """From noise over (periods, 3) to values. `plan(t, now, before)` gives A."""
        values = np.full((self.periods, 3), np.nan)
        for t in range(start, self.periods):
            before = [values[t - k] if t - k >= start else self.initial for k in (1, 2)]
            for i in range(3):
                mean = self.now[i, :i] @ values[t, :i] + self.of_total[i] * values[start:t, 1].sum()
                mean += self.lags[0, i] @ before[0] + self.lags[1, i] @ before[1]
                values[t, i] = mean + self.sds[i] * noise[t, i]
                if plan and i == 1:
                    values[t, i] = plan(t, values[t], before[0])
        return values

    def table(self, rng, units=4):
        starts = [0, *rng.integers(0, 3, units - 1)]
        rows = [
            (unit, t, *values)
            for unit, start in enumerate(starts)
            for t, values in enumerate(self.run(rng.normal(size=(self.periods, 3)), start))
            if t >= start
        ]
        return pd.DataFrame(rows, columns=["id", "t", *NAMES])

    def oracle(self, rows, plan):
        """The mean and sd of one unit's values under a linear plan, given its rows."""
        start, size = rows["t"].min(), 3 * self.periods

        def affine(plan):
            points = np.vstack([np.zeros(size), np.eye(size)]).reshape(-1, self.periods, 3)
            values = np.array([self.run(point, start, plan).ravel() for point in points])
            return values[0], (values[1:] - values[0]).T

        seen = rows.set_index("t")[list(NAMES)].reindex(range(self.periods)).to_numpy().ravel()
        is_seen, (offset, slopes) = ~np.isnan(seen), affine(None)
        inverse = np.linalg.pinv(slopes[is_seen])
        mean, open_part = (
            inverse @ (seen - offset)[is_seen],
            np.eye(size) - inverse @ slopes[is_seen],
        )
        offset, slopes = affine(plan)
        sds = np.linalg.norm(slopes @ open_part, axis=1)
        return (offset + slopes @ mean).reshape(-1, 3), sds.reshape(-1, 3)


class BinaryProcess:
    """Three 0/1 variables that read the ones before them, a lag and A's total. Y is an end."""

    def __init__(self, rng, periods=4):
        self.periods, self.base = periods, rng.normal([0, 0, -1.5], 0.4)
        self.now = np.tril(rng.normal(0, 1, (3, 3)), -1)
        self.lags, self.of_total = rng.normal(0, 1, (3, 2)), rng.normal(0, 0.4, 3)

    def logits(self, i, now, before, total):
        terms = [self.base[i], self.of_total[i] * total]
        terms += [self.now[i, j] * x for j, x in enumerate(now)]
        return sum(terms) + self.lags[i, 0] * before[0] + self.lags[i, 1] * before[1]

    def model(self):
        with cfpp.units():
            before, now = [cfpp.lag(name, initial=0) for name in NAMES[:2]], []
            total = cfpp.lag("total", initial=0)
            for i, name in enumerate(NAMES):
                now.append(
                    pyro.sample(name, dist.Bernoulli(logits=self.logits(i, now, before, total)))
                )
            pyro.deterministic("total", total + now[1])

    def table(self, rng, units=5):
        rows = []
        for unit in range(units):
            before, total = (0, 0), 0
            for t in range(rng.integers(2) if unit else 0, self.periods):
                now = []
                for i in range(3):
                    now.append(
                        int(rng.random() < special.expit(self.logits(i, now, before, total)))
                    )
                rows.append((unit, t, *now))
                before, total = now, total + now[1]
                if now[2]:
                    break
        rows.append((units, self.periods - 1, 0, 0, 0))  # so that the table spans every period
        return pd.DataFrame(rows, columns=["id", "t", *NAMES]).astype(dict.fromkeys(NAMES, float))

    def oracle(self, rows, plan):
        """The chance that each variable is 1 under `plan(t, now, before)`, by enumerating twins."""
        seen, start = rows.set_index("t")[list(NAMES)], rows["t"].min()
        cells = [(t, i) for t in range(start, self.periods) for i in range(3)]
        known = {(t, i): x for t, row in seen.iterrows() for i, x in enumerate(row) if x == x}

        def chance(path, t, i):
            """None once the unit has ended."""
            if 1 in path[2::3] or None in path:
                return None
            earlier = path[: len(path) - i]
            before = earlier[-3:] or (0, 0)
            return special.expit(self.logits(i, path[len(earlier) :], before, sum(earlier[1::3])))

        twins = {((), ()): 1.0}
        for t, i in cells:
            later = defaultdict(float)
            for (fact, other), weight in twins.items():
                p, q = chance(fact, t, i), chance(other, t, i)
                edges = sorted({0, 1, p or 0, q or 0})
                for low, high in itertools.pairwise(edges):
                    x, y = (None if c is None else int(low < c) for c in (p, q))
                    if i == 1 and y is not None:
                        y = int(plan(t, (other[-1], y), other[:-1][-3:] or (0, 0)))
                    if known.get((t, i), x) == x:
                        later[(*fact, x), (*other, y)] += weight * (high - low)
            twins = later
        chances = np.zeros((self.periods, 3))
        for (_, other), weight in twins.items():
            chances[start:] += weight * (np.array(other).reshape(-1, 3) == 1)
        return chances / sum(twins.values())


def wide(long_model, periods, names):
    """A model of all the periods at once, from one that takes `lag` and `site` as functions."""

    def model():
        step, history = long_model(), {}
        with cfpp.units():
            for t in range(periods):

                def lag(name, initial, t=t):
                    return history.get((name, t - 1), torch.as_tensor(float(initial)))

                def site(name, law, t=t):
                    history[name, t] = pyro.sample(f"{name}_{t}", law)
                    return history[name, t]

                step(lag, site)

    def table_of(long):
        table = long.pivot(index="id", columns="t", values=list(names))
        return table.set_axis([f"{name}_{t}" for name, t in table.columns], axis=1)

    return model, table_of
