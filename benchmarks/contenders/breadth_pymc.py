"""The `breadth` models in PyMC. Sums, censoring and roots are written by hand, for speed."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from protocol import serve
from with_pymc import normal, sample


def positive(name, *shape):
    return pm.LogNormal(name, 0.0, 1.0, shape=shape)


def ordered(steps):
    return pt.cumsum(pt.concatenate([steps[:1], pt.exp(steps[1:])]))


def covariance_root(scales_name, size):
    scales = pm.LogNormal.dist(0.0, 1.0, shape=size)
    root, _, sds = pm.LKJCholeskyCov("root", 2.0, size, scales, store_in_trace=False)
    pm.Deterministic("L", root / pm.Deterministic(scales_name, sds)[:, None])
    return root


def dirichlet_index(X, t, y):
    b, sigma, w = normal("b", 2.0, 3), positive("sigma"), pm.Dirichlet("w", np.ones(8))
    pm.Normal("y", b[0] + b[1] * t + b[2] * pt.dot(X, w), sigma, observed=y)


def correlated_outcomes(x, t, y):
    b = normal("b", 2.0, 3, 3)
    mean = b[0] + b[1] * t[:, None] + b[2] * x[:, None]
    pm.MvNormal("y", mean, chol=covariance_root("sigma", 3), observed=y)


def censored_gamma(x, t, y, is_censored):
    b, shape = normal("b", 2.0, 3), positive("shape")
    rate = shape / pt.exp(b[0] + b[1] * t + b[2] * x)
    exact, later = np.flatnonzero(~is_censored), np.flatnonzero(is_censored)
    pm.Gamma("y", shape, rate[exact], observed=y[exact])
    pm.Potential("later", pt.log(pt.gammaincc(shape, (rate * y)[later])).sum())


def random_slopes(group, t, y):
    b, z, sigma = normal("b", 2.0, 2), normal("z", 1.0, 30, 2), positive("sigma")
    own = z @ covariance_root("tau", 2).T
    pm.Normal("y", b[0] + own[:, 0][group] + (b[1] + own[:, 1][group]) * t, sigma, observed=y)


def mixture(t, y):
    b, sigma, steps = normal("b", 2.0), positive("sigma"), normal("steps", 0.2, 3)
    w, means = pm.Dirichlet("w", np.full(3, 5.0)), ordered(steps + np.array([-4.0, 1.5, 1.5]))
    pm.NormalMixture("y", w, means + b * t[:, None], sigma, observed=y)


def zero_inflated(x, t, y):
    a, b, size = normal("a", 2.0, 2), normal("b", 2.0, 3), positive("size")
    mean, counted = pt.exp(b[0] + b[1] * t + b[2] * x), pt.sigmoid(-a[0] - a[1] * x)
    pm.ZeroInflatedNegativeBinomial("y", psi=counted, mu=mean, alpha=size, observed=y)


def item_response(y):
    slope, difficulty = pt.exp(normal("log_slope", 0.3, 15)), normal("difficulty", 2.0, 15)
    ability = normal("ability", 1.0, len(y))
    pm.Bernoulli("y", logit_p=slope * ability[:, None] - difficulty, observed=y)


def hidden_markov(y):
    a, low, sigma = normal("a", 2.0, 2), normal("low", 1.0), positive("sigma")
    gap, states = pm.LogNormal("gap", 1.0, 0.3), np.arange(2.0)
    moves = -pt.softplus((a[0] + a[1] * states[:, None]) * (1 - 2 * states))
    seen = pm.logp(pm.Normal.dist(low + gap * states, sigma), y.T[..., None])

    def forward(now, so_far, moves):
        return pt.logsumexp(so_far[..., None] + moves, 1) + now

    paths, _ = pytensor.scan(forward, seen[1:], moves[0] + seen[0], moves)
    pm.Potential("y", pt.logsumexp(paths[-1], 1).sum())


def ordinal(x, t, y):
    b, cuts = normal("b", 2.0, 2), ordered(normal("steps", 1.0, 4))
    pm.OrderedLogistic("y", b[0] * t + b[1] * x, cuts, compute_p=False, observed=y)


def random_walk(period, t, y):
    b, level = normal("b", 2.0, 2), 0.1 * positive("tau") * normal("z", 1.0, 100).cumsum()
    pm.Poisson("y", pt.exp(b[0] + b[1] * t + level[period]), observed=y)


def curved_equation(x, t, y):
    b, sigma = normal("b", 2.0, 3), positive("sigma")
    rest, u = y - b[0] - b[1] * t - b[2] * x, pt.zeros(len(y))
    for _ in range(
        6
    ):  # Newton's method, which is enough here. Only the last step needs a gradient.
        u = pytensor.gradient.disconnected_grad(u)
        u -= (sigma * u + pt.tanh(u) - rest) / (sigma + 1 - pt.tanh(u) ** 2)
    pm.Potential("y", (-(u**2) / 2 - pt.log(sigma + 1 - pt.tanh(u) ** 2)).sum())


def gaussian_process(place, t, y):
    b, z, tau, length = normal("b", 2.0), normal("z", 1.0, 20), positive("tau"), positive("length")
    grid = np.arange(20.0) / 5
    root = pt.linalg.cholesky(pt.exp(-np.abs(grid[:, None] - grid) / length), on_error="nan")
    pm.Bernoulli("y", logit_p=b * t + (tau * root @ z)[place], observed=y)


def nuts(data, problem, settings, seed):
    return sample(globals()[problem], data, settings, seed)


if __name__ == "__main__":
    serve(globals())
