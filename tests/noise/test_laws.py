"""Every family, in its bulk: round trips, laws and batching."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyro.distributions as pd
import pyro.distributions.transforms as tr
import pytest
import torch
import torch.distributions as td
from scipy import stats

from cfpp.noise import Default, GumbelMax, Noise, Quantile

from .helpers import abduct, assert_close, assert_law, assert_masses, assert_standard_normal, t

N = 10_000  # a CDF that is off by 0.027 anywhere is rejected


class Case(NamedTuple):
    make: Callable
    before: tuple
    after: tuple
    # Under `after`: a CDF, or a check of the sample. Without one, `log_prob` gives the masses.
    cdf: Callable | None = None
    check: Callable | None = None
    shortcut: bool = False
    noise: Noise = Default()

    def dists(self, dtype=torch.float64):
        return [self.make(*(t(p).to(dtype) for p in ps)) for ps in (self.before, self.after)]


class Spikes(pd.TorchDistribution):
    """A user's family with a finite support, which is neither whole nor listed in order."""

    support = td.constraints.real
    arg_constraints = {}  # noqa: RUF012
    has_enumerate_support = True

    def __init__(self, tilt):
        self.tilt, self.points = tilt, t([0.7, -1.3, 0.1])
        super().__init__(tilt.shape)

    def enumerate_support(self, expand=True):
        return self.points.reshape(3, *[1] * self.tilt.dim())

    def log_prob(self, value):
        return self.tilt * value - (self.tilt[..., None] * self.points).logsumexp(-1)

    def sample(self, sample_shape=()):
        return self.points[td.Categorical(logits=self.tilt * self.points).sample(sample_shape)]


class Waiting(pd.Geometric):
    """A user's count with a CDF: a geometric law with its probability halved."""

    def expand(self, batch_shape):
        return Waiting(self.probs.expand(batch_shape))

    def log_prob(self, value):
        return pd.Geometric(self.probs / 2).log_prob(value)

    def sample(self, sample_shape=()):
        return pd.Geometric(self.probs / 2).sample(sample_shape)

    def cdf(self, value):
        return 1 - (1 - self.probs.double() / 2) ** (value + 1)


def ordered(predictor, cutpoints):
    if not torch._C._functorch.is_batchedtensor(predictor):
        return pd.OrderedLogistic(predictor, cutpoints)
    dist = pd.OrderedLogistic(t(0.0), t([-1.0, 0.0, 1.0]))
    dist.predictor, dist.cutpoints = predictor, cutpoints  # its constructor cannot be batched
    return dist


def mixture(family):
    return lambda w, *ps: pd.MixtureSameFamily(pd.Categorical(w), family(*ps))


def mixed(weights, *parts):
    return lambda x: sum(w * part.cdf(x) for w, part in zip(weights, parts, strict=True))


def affine(family):
    return lambda loc, scale, *ps: pd.TransformedDistribution(
        family(*ps), [tr.AffineTransform(loc, scale)]
    )


def inflated(family):
    return lambda gate, *ps: pd.ZeroInflatedDistribution(family(*ps), gate=gate)


def zeros_and(gate, rest):
    def check(x):
        assert_masses((x == 0).double(), pd.Bernoulli(t(gate)))
        assert_law(x[x != 0], rest.cdf)

    return check


def undone(loc, scale, base):
    def check(x):
        inner = (x - loc) / scale
        assert_close(inner, inner.round(), atol=1e-9)
        assert_masses(inner.round(), base)

    return check


def projections(loc, covariance):
    def check(x):
        for a in np.array([[1.0, 0], [0, 1], [1, 1], [1, -1]]):
            assert_law(x.numpy() @ a, stats.norm(a @ loc, (a @ covariance @ a) ** 0.5).cdf)

    return check


def shares(alpha):
    def check(x):
        assert_close(x.sum(-1), 1.0)
        for i, a in enumerate(alpha):
            assert_law(x[:, i], stats.beta(a, sum(alpha) - a).cdf)

    return check


def constant(x):
    assert (x == 5).all()


P, Q = [0.5, 0.125, 0.375], [0.125, 0.625, 0.25]
COVARIANCE = [[4.0, -1.5], [-1.5, 1.0]]
PLAIN = {
    "Normal": (pd.Normal, (1, 2), (-3, 0.5), stats.norm(-3, 0.5)),
    "LogNormal": (pd.LogNormal, (1, 2), (0, 0.5), stats.lognorm(0.5)),
    "HalfNormal": (pd.HalfNormal, (3,), (0.5,), stats.halfnorm(0, 0.5)),
    "HalfCauchy": (pd.HalfCauchy, (3,), (0.5,), stats.halfcauchy(0, 0.5)),
    "StudentT": (pd.StudentT, (3, 0, 1), (3, 1, 2), stats.t(3, 1, 2)),
    "Cauchy": (pd.Cauchy, (0, 3), (1, 2), stats.cauchy(1, 2)),
    "Laplace": (pd.Laplace, (0, 3), (1, 2), stats.laplace(1, 2)),
    "Logistic": (pd.Logistic, (0, 3), (1, 2), stats.logistic(1, 2)),
    "Gumbel": (pd.Gumbel, (0, 3), (1, 2), stats.gumbel_r(1, 2)),
    "Exponential": (pd.Exponential, (3,), (0.5,), stats.expon(0, 2)),
    "Gamma": (pd.Gamma, (2, 3), (2, 0.5), stats.gamma(2, 0, 2)),
    "InverseGamma": (pd.InverseGamma, (2, 3), (2, 5), stats.invgamma(2, 0, 5)),
    "Weibull": (pd.Weibull, (1, 0.5), (3, 2), stats.weibull_min(2, 0, 3)),
    "Pareto": (pd.Pareto, (1, 3), (2, 1.5), stats.pareto(1.5, 0, 2)),
    "Uniform": (pd.Uniform, (-1, 2), (3, 8), stats.uniform(3, 5)),
    "decreasing": (affine(pd.Exponential), (0, 2, 1), (1, -3, 1), stats.weibull_max(1, 1, 3)),
}
RESHAPED = {
    "StudentT, df": (pd.StudentT, (30, 0, 1), (1.5, 1, 2), stats.t(1.5, 1, 2)),
    "Gamma, shape": (pd.Gamma, (0.25, 3), (7, 0.5), stats.gamma(7, 0, 2)),
    "InverseGamma, shape": (td.InverseGamma, (6, 3), (2, 5), stats.invgamma(2, 0, 5)),
    "Chi2": (pd.Chi2, (1,), (5,), stats.chi2(5)),
    "Beta": (pd.Beta, (0.5, 3), (4, 2), stats.beta(4, 2)),
    "Folded": (
        lambda *ps: pd.FoldedDistribution(pd.Normal(*ps)),
        (-1, 1),
        (3, 2),
        stats.foldnorm(1.5, 0, 2),
    ),
    "by CDF": (pd.SoftLaplace, (0, 3), (1, 2), stats.hypsecant(1, 2)),
    "by CDF, bounded": (
        td.GeneralizedPareto,
        (0, 1, 0.5),
        (1, 2, -0.25),
        stats.genpareto(-0.25, 1, 2),
    ),
}
CASES = {
    **{k: Case(*v[:3], v[3].cdf, shortcut=True) for k, v in PLAIN.items()},
    **{k: Case(*v[:3], v[3].cdf) for k, v in RESHAPED.items()},
    "Kumaraswamy": Case(pd.Kumaraswamy, (0.75, 3), (3, 2), lambda x: 1 - (1 - x**3) ** 2),
    "Quantile, turned": Case(
        *PLAIN["decreasing"][:3], PLAIN["decreasing"][3].cdf, noise=Quantile()
    ),
    "masked": Case(
        lambda *ps: pd.Normal(*ps).mask(False), (0, 1), (2, 3), stats.norm(2, 3).cdf, shortcut=True
    ),
    "Independent": Case(
        lambda loc: pd.Laplace(loc, 1.0).to_event(1),
        ([0, 4],),
        ([1, 1],),
        stats.laplace(1).cdf,
        shortcut=True,
    ),
    "Normal mixture": Case(
        mixture(pd.Normal),
        (P, [-9, 0, 30], [1, 0.25, 2]),
        (Q, [0, 2, 5], [1, 1, 3]),
        mixed(Q, stats.norm(0), stats.norm(2), stats.norm(5, 3)),
    ),
    "LogNormal mixture": Case(
        mixture(pd.LogNormal),
        ([0.5, 0.5], [0, 3], [1, 1]),
        ([0.25, 0.75], [0, 0], [0.25, 2]),
        mixed([0.25, 0.75], stats.lognorm(0.25), stats.lognorm(2)),
    ),
    "mixture with a gap": Case(
        mixture(pd.Uniform),
        ([0.5, 0.5], [0, 3], [1, 5]),
        ([0.25, 0.75], [-4, 0], [-2, 1]),
        mixed([0.25, 0.75], stats.uniform(-4, 2), stats.uniform()),
    ),
    "mixture by CDF": Case(
        mixture(pd.SoftLaplace),
        ([0.5, 0.5], [0, 90], [1, 1]),
        ([0.25, 0.75], [-60, 0], [1, 1]),
        mixed([0.25, 0.75], stats.hypsecant(-60), stats.hypsecant()),
    ),
    "Poisson mixture": Case(mixture(pd.Poisson), (P, [0, 3, 40]), (Q, [1, 9, 20])),
    "Bernoulli": Case(pd.Bernoulli, (0.25,), (0.625,)),
    "Bernoulli, logits": Case(lambda x: pd.Bernoulli(logits=x), (2,), (-1,)),
    "Bernoulli, Gumbel": Case(pd.Bernoulli, (0.25,), (0.625,), noise=GumbelMax()),
    "Binomial": Case(pd.Binomial, (5, 0.25), (12, 0.625)),
    "Binomial, large": Case(lambda n, x: pd.Binomial(n, logits=x), (9000, 1), (400, -0.5)),
    "BetaBinomial": Case(pd.BetaBinomial, (0.5, 2, 7), (3, 1, 12)),
    "BetaBinomial, large": Case(pd.BetaBinomial, (2, 2, 20), (30, 1, 56)),
    "Poisson": Case(pd.Poisson, (0.5,), (6,)),
    "Poisson, large": Case(pd.Poisson, (1e6,), (300,)),
    "NegativeBinomial": Case(pd.NegativeBinomial, (0.5, 0.75), (4, 0.375)),
    "NegativeBinomial, large": Case(pd.NegativeBinomial, (2, 0.984375), (90, 0.625)),
    "GammaPoisson": Case(pd.GammaPoisson, (2, 3), (3, 0.5)),
    "Geometric": Case(pd.Geometric, (0.75,), (0.25,)),
    "ZeroInflatedPoisson": Case(
        lambda r, g: pd.ZeroInflatedPoisson(r, gate=g), (1, 0.5), (4, 0.125)
    ),
    "ZeroInflatedNegativeBinomial": Case(
        lambda n, p, g: pd.ZeroInflatedNegativeBinomial(n, probs=p, gate_logits=g),
        (2, 0.5, 1),
        (5, 0.375, -1),
    ),
    "inflated Gamma": Case(
        inflated(pd.Gamma), (0.5, 2, 1), (0.25, 3, 2), check=zeros_and(0.25, stats.gamma(3, 0, 0.5))
    ),
    "inflated LogNormal": Case(
        inflated(pd.LogNormal), (0.125, 2, 1), (0.75, 0, 2), check=zeros_and(0.75, stats.lognorm(2))
    ),
    "inflated, both signs": Case(
        inflated(pd.Uniform),
        (0.5, -3, 1),
        (0.25, -1, 2),
        check=zeros_and(0.25, stats.uniform(-1, 3)),
    ),
    "OrderedLogistic": Case(ordered, (1, [-1, 0, 2]), (-0.5, [-2, 0.5, 1])),
    "OrderedLogistic, Gumbel": Case(ordered, (1, [-1, 0, 2]), (0, [-2, 0.5, 1]), noise=GumbelMax()),
    "Categorical": Case(pd.Categorical, (P,), (Q,)),
    "Categorical, Quantile": Case(pd.Categorical, (P,), (Q,), noise=Quantile()),
    "OneHot": Case(lambda x: pd.OneHotCategorical(logits=x), ([0, 1, -2],), ([2, 0, 1],)),
    "OneHot, Quantile": Case(pd.OneHotCategorical, (P,), (Q,), noise=Quantile()),
    "Multinomial": Case(lambda p: pd.Multinomial(6, p), (P,), (Q,)),
    "Dirichlet": Case(pd.Dirichlet, ([0.5, 2, 1],), ([3, 1, 5],), check=shares([3, 1, 5])),
    "MultivariateNormal": Case(
        pd.MultivariateNormal,
        ([0, 1], [[1, 0.75], [0.75, 1]]),
        ([2, -1], COVARIANCE),
        check=projections([2, -1], COVARIANCE),
    ),
    "LowRank": Case(
        pd.LowRankMultivariateNormal,
        ([0, 1], [[1], [2]], [1, 1]),
        ([2, -1], [[1.75], [-0.5]], [1, 0.25]),
        check=projections([2, -1], [[4.0625, -0.875], [-0.875, 0.5]]),
    ),
    "transformed Poisson": Case(
        affine(pd.Poisson), (0.1, 0.3, 4), (2, -0.7, 2), check=undone(2, -0.7, pd.Poisson(2.0))
    ),
    "transformed Categorical": Case(
        affine(pd.Categorical),
        (0.1, 0.3, P),
        (2, -0.7, Q),
        check=undone(2, -0.7, pd.Categorical(t(Q))),
    ),
    "Delta": Case(pd.Delta, (2,), (5,), check=constant),
    "finite support": Case(Spikes, (1,), (-0.5,)),
    "count by CDF": Case(Waiting, (0.75,), (0.25,)),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@each_case
def test_noise_is_standard_normal_and_replays_with_the_other_law(case):
    (before, after), rule = case.dists(), case.noise
    value = case.dists()[0].sample((N,)).double()  # sampling can spoil a later `expand`
    noise = abduct(before.expand((N,)), value, rule)
    assert noise.shape == rule.shape(before.expand((N,)))
    assert_standard_normal(noise)
    assert_close(rule.to_value(before.expand((500,)), noise[:500]), value[:500], 1e-8, 1e-13)

    moved = rule.to_value(after.expand((N,)), noise)
    if case.cdf:
        assert_law(moved, case.cdf)
    elif case.check:
        case.check(moved)
    else:
        assert_masses(moved, after)

    short = rule.shortcut(before.expand((N,)), value, after.expand((N,)))
    assert (short is not None) == case.shortcut
    if case.shortcut:
        assert_close(short, moved, 1e-8, 1e-12)


@each_case
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_equals_a_loop(case):
    rule, first = case.noise, case.dists()[0].expand((4,))
    sets = (case.before, case.after)
    before = [t(pair) for pair in zip(*sets, strict=True)]
    after = [t(pair) for pair in zip(case.after, case.before, strict=True)]
    value = torch.stack([case.make(*map(t, ps)).sample((4,)).double() for ps in sets])
    fresh = torch.randn(2, *rule.shape(first))

    def step(before, after, value, fresh):
        old, new = (
            pd.torch_distribution.ExpandedDistribution(case.make(*ps), (4,))
            for ps in (before, after)
        )
        noise = rule.to_noise(old, value, fresh)
        moved, short = rule.to_value(new, noise), rule.shortcut(old, value, new)
        return noise, moved, moved if short is None else short

    results = torch.func.vmap(step)(before, after, value, fresh)
    # Observed data is the same for every member, and so is not batched.
    twice = [p[:1].expand(p.shape) for p in before]
    shared = torch.func.vmap(step, (0, 0, None, 0))(twice, after, value[0], fresh)
    for a, b in zip(shared, results, strict=True):
        assert_close(a[0], b[0], atol=1e-12)
    for i in range(2):
        alone = step([p[i] for p in before], [p[i] for p in after], value[i], fresh[i])
        for batch, one in zip(results, alone, strict=True):
            assert_close(batch[i], one, atol=1e-12)


# These are built from numbers that torch itself rounds to float32, or are the user's own.
ROUNDED = (
    "MultivariateNormal",
    "LowRank",
    "finite support",
    "transformed Poisson",
    "transformed Categorical",
)


@pytest.mark.parametrize("name", [name for name in CASES if name not in ROUNDED])
def test_float32_parameters_get_float64_arithmetic(name):
    case = CASES[name]
    narrow, wide = (case.dists(dtype)[0].expand((5,)) for dtype in (torch.float32, torch.float64))
    noise, fresh = torch.randn(2, *case.noise.shape(wide))
    value = case.noise.to_value(wide, noise)
    assert_close(case.noise.to_value(narrow, noise), value, 1e-12)
    assert_close(*(case.noise.to_noise(d, value, fresh) for d in (narrow, wide)), atol=1e-12)
