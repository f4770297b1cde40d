"""Random structural models, with mechanisms of many families."""

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import cfpp

CONTINUOUS = [
    lambda eta: dist.Normal(eta, 1 + eta.sigmoid()),
    lambda eta: dist.StudentT(3 + eta.sigmoid(), eta, 1),
    lambda eta: dist.LogNormal(eta, 0.5),
    lambda eta: dist.Gamma(1 + eta.exp(), 2),
    lambda eta: dist.Beta(1 + eta.exp(), 2),
]
DISCRETE = [
    lambda eta: dist.Bernoulli(logits=eta),
    lambda eta: dist.Poisson(eta.exp()),
    lambda eta: dist.NegativeBinomial(3, logits=eta),
    lambda eta: dist.Categorical(logits=torch.stack([eta, -eta, eta * 0], -1)),
    lambda eta: dist.OrderedLogistic(eta, torch.tensor([-1.0, 1.0])),
]
FAMILIES = [*CONTINUOUS, *DISCRETE, None]  # None is a deterministic site


class RandomModel:
    def __init__(self, seed, size=5):
        rng = np.random.default_rng(seed)
        self.names = [f"v{i}" for i in range(size)]
        self.weights = np.tril(rng.normal(size=(size, size)) * (rng.random((size, size)) < 0.6), -1)
        self.families = [FAMILIES[i] for i in rng.integers(len(FAMILIES), size=size)]
        self.families[0] = self.families[0] or FAMILIES[0]
        self.plated = rng.random() < 0.7

    def __call__(self):
        with cfpp.units() if self.plated else torch.no_grad():
            values = []
            for name, weights, family in zip(self.names, self.weights, self.families, strict=True):
                terms = (w * v.double().tanh() for w, v in zip(weights, values, strict=False) if w)
                eta = sum(terms, torch.tensor(0.1))
                if family:
                    values.append(pyro.sample(name, family(eta)))
                else:
                    values.append(pyro.deterministic(name, eta + values[0] * 0.5))

    def make_reversible(self, rng):
        """Choose a sample site, give it a child, and make all its descendants continuous."""
        cause = rng.choice([i for i, family in enumerate(self.families[:-2]) if family])
        self.weights[cause + 1, cause] = 1 + rng.random()
        for name in sorted(self.descendants(self.names[cause]) - {self.names[cause]}):
            if self.families[self.names.index(name)] in DISCRETE:
                self.families[self.names.index(name)] = rng.choice(CONTINUOUS)
        return self.names[cause], self.names[cause + 1]

    def descendants(self, name):
        found = {self.names.index(name)}
        for i, weights in enumerate(self.weights):
            parents = {*np.flatnonzero(weights), *([0] * (self.families[i] is None))}
            found |= {i} if parents & found else set()
        return {self.names[i] for i in found}
