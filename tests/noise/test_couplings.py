"""Edge parameters, impossible values, wrappers, and which coupling a distribution gets."""

import math

import pyro.distributions as pd
import pyro.distributions.transforms as tr
import pytest
import torch
import torch.distributions as td
from scipy import stats

from cfpp.errors import NoiseError
from cfpp.noise import Default, GumbelMax, Noise, Quantile
from cfpp.noise.couplings import describe
from cfpp.noise.scalar import law

from .helpers import abduct, assert_close, assert_law, assert_masses, assert_standard_normal, t

INF, NAN = math.inf, math.nan


def through(base, *transforms):
    return pd.TransformedDistribution(base, list(transforms))


def mix(weights, parts):
    return pd.MixtureSameFamily(pd.Categorical(t(weights)), parts)


def after_log_prob(dist):
    dist.log_prob(dist.sample())  # caches both `probs` and `logits`
    return dist


CERTAIN = [
    (lambda: pd.Bernoulli(t(0)), 0, 1),
    (lambda: pd.Bernoulli(t(1)), 1, 0),
    (lambda: after_log_prob(pd.Bernoulli(t(0))), 0, 1),
    (lambda: after_log_prob(pd.Bernoulli(t(1))), 1, 0),
    (lambda: pd.Bernoulli(torch.tensor(1.0, dtype=torch.float32)), 1, 0),
    (lambda: pd.Bernoulli(logits=t(-INF)), 0, 1),
    (lambda: pd.Binomial(5, t(0)), 0, 1),
    (lambda: pd.Binomial(5, t(1)), 5, 4),
    (lambda: pd.Binomial(0, t(0.3)), 0, 1),
    (lambda: pd.Binomial(0, t(1)), 0, 1),
    (lambda: pd.BetaBinomial(2.0, 3.0, 0), 0, 1),
    (lambda: pd.Poisson(0.0), 0, 1),
    (lambda: pd.NegativeBinomial(0, t(0.5)), 0, 1),
    (lambda: pd.NegativeBinomial(3, t(0)), 0, 1),
    (lambda: pd.Geometric(t(1)), 0, 1),
    (lambda: pd.ZeroInflatedPoisson(t(3), gate=t(1)), 0, 1),
    (lambda: pd.ZeroInflatedPoisson(t(0), gate=t(0.5)), 0, 1),
    (lambda: mix([0, 1], pd.Poisson(t([5, 0]))), 0, 1),
    (lambda: pd.Delta(t(2)), 2, 2.001),
]


@pytest.mark.parametrize(("make", "only", "other"), CERTAIN)
def test_a_certain_value_says_nothing_about_the_noise(make, only, other):
    z = t([-60, -30, -8, -1, 0, 2, 8, 30, 60])
    dist = make().expand(z.shape)
    assert (Default().to_value(dist, z) == only).all()
    assert_close(Default().to_noise(dist, t(only).expand(z.shape), z), z, atol=1e-12)
    assert abduct(dist, t(other).expand(z.shape)).isnan().all()


@pytest.mark.parametrize("rule", [Default(), Quantile()])
def test_a_class_of_probability_zero_never_comes_up(rule):
    dist = after_log_prob(pd.Categorical(t([0, 0.5, 0, 0.5, 0]))).expand((500,))
    assert set(rule.to_value(dist, 30 * torch.randn(rule.shape(dist))).tolist()) == {1, 3}
    for k in (0, 2, 4):
        assert abduct(dist, t(k).expand(500), rule).isnan().all()


def test_multinomial_with_empty_classes():
    dist = pd.Multinomial(4, t([0, 0.25, 0.75, 0, 0]))
    many = dist.expand((4000,))
    value = Default().to_value(many, torch.randn(4000, 4))
    assert_masses(value, dist)
    assert_standard_normal(abduct(many, value))


@pytest.mark.parametrize(
    ("make", "only"),
    [
        (lambda: pd.Multinomial(3, t([1])), [3]),
        (lambda: pd.Multinomial(0, t([1, 1])), [0, 0]),
        (lambda: pd.Dirichlet(t([2])), [1]),
        (lambda: pd.Categorical(t([1])), 0),
    ],
)
def test_vectors_with_one_outcome(make, only):
    assert Default().to_value(make(), abduct(make(), t(only))).tolist() == only


def test_dirichlet_with_tiny_concentrations():
    dist = pd.Dirichlet(t([1e-3, 2e-3, 1e-3]))
    value = Default().to_value(dist.expand((3000,)), torch.randn(3000, 2))
    assert_close(value.sum(-1), 1.0)
    assert_masses(value.argmax(-1), pd.Categorical(t([1, 2, 1])))


def test_logits_stay_exact_once_probs_have_been_read():
    dist = after_log_prob(pd.Bernoulli(logits=t(50))).expand((1,))
    z = Default().to_noise(dist, t([0]), t([0]))
    assert_close(z, stats.norm.ppf(math.exp(-50) / 2))


IMPOSSIBLE = [
    (lambda: pd.Normal(0.0, 1.0), [INF]),
    (lambda: pd.LogNormal(0.0, 1.0), [-1]),
    (lambda: pd.HalfNormal(1.0), [-1e-9]),
    (lambda: pd.HalfCauchy(1.0), [-1]),
    (lambda: pd.Exponential(1.0), [-1, INF]),
    (lambda: pd.Gamma(2.0, 1.0), [-1]),
    (lambda: pd.InverseGamma(2.0, 1.0), [-1]),
    (lambda: pd.Weibull(1.0, 2.0), [-1]),
    (lambda: pd.Pareto(2.0, 1.0), [1.9, -3]),
    (lambda: pd.Beta(2.0, 2.0), [-0.1, 1.1]),
    (lambda: pd.Kumaraswamy(2.0, 2.0), [-0.1, 1.1]),
    (lambda: pd.Uniform(1.0, 2.0), [0.9, 2.1]),
    (lambda: pd.FoldedDistribution(pd.Uniform(-3.0, -1.0)), [-2, 0.5, 4]),
    (lambda: td.GeneralizedPareto(0.0, 1.0, -0.5), [-1, 3]),
    (lambda: through(pd.Normal(0.0, 1.0), tr.SigmoidTransform()), [-0.1, 1.1]),
    (lambda: through(pd.Normal(t([0]), 1.0), tr.Spline(1), tr.ExpTransform()), [[-1]]),
    (lambda: through(pd.Exponential(1.0), tr.AffineTransform(1.0, -1.0)), [1.5]),
    (lambda: through(pd.Poisson(1.0), tr.AffineTransform(0.0, 2.0)), [1, -2]),
    (lambda: mix([1, 1, 0], pd.Uniform(t([0, 2, 4]), t([1, 3, 5]))), [-1, 1.5, 4.5]),
    (lambda: mix([1, 1], pd.Weibull(t([1, 2]), 2.0)), [-1]),
    (lambda: mix([1, 1], pd.Poisson(t([1, 2]))), [-1, 0.5]),
    (lambda: pd.ZeroInflatedDistribution(pd.Uniform(1.0, 2.0), gate=t(0.5)), [-1, 0.5, 3]),
    (lambda: pd.ZeroInflatedPoisson(t(1), gate=t(0.5)), [-1, 0.4, -0.4]),
    (lambda: pd.Bernoulli(0.5), [-1, 0.4, 0.5, 2]),
    (lambda: pd.Binomial(3, 0.5), [-1, 1.4, 4]),
    (lambda: pd.BetaBinomial(1.0, 1.0, 3), [-1, 1.4, 4]),
    (lambda: pd.Poisson(1.0), [-1, 2.5, INF]),
    (lambda: pd.NegativeBinomial(2, 0.5), [-1, 2.5]),
    (lambda: pd.Categorical(t([1, 1])), [-1, 0.5, 2]),
    (lambda: pd.OrderedLogistic(t(0), t([0, 1])), [-1, 0.5, 3]),
    (lambda: pd.OneHotCategorical(t([1, 1])), [[0, 0], [1, 1], [0.6, 0.4]]),
    (lambda: pd.Multinomial(2, t([1, 1, 0])), [[1, 0, 0], [3, -1, 0], [1, 0, 1], [0.5, 1.5, 0]]),
    (lambda: pd.Dirichlet(t([1, 1, 1])), [[0.2, 0.2, 0.2], [0.6, 0.6, -0.2]]),
]


@pytest.mark.parametrize(("make", "values"), IMPOSSIBLE)
def test_impossible_values_give_nan(make, values):
    for value in (*map(t, values), t(values[0]) * NAN):
        assert abduct(make(), value).isnan().any(), value
        short = Default().shortcut(make(), value, make())
        assert short is None or short.isnan()


@pytest.mark.parametrize(
    ("make", "end", "noise"),
    [
        (lambda: pd.Exponential(2.0), 0, -INF),
        (lambda: pd.HalfNormal(2.0), 0, -INF),
        (lambda: pd.Gamma(0.5, 1.0), 0, -INF),
        (lambda: pd.Pareto(2.0, 1.0), 2, -INF),
        (lambda: pd.Uniform(0.1, 0.3), 0.3, INF),
        (lambda: pd.Beta(1.0, 0.5), 1, INF),
    ],
)
def test_the_end_of_a_support_stays_the_end(make, end, noise):
    assert abduct(make(), t(end)) == noise
    assert Default().to_value(make(), t(noise)) == end


@pytest.mark.parametrize(
    "make",
    [
        pd.Poisson,
        pd.Exponential,
        pd.HalfNormal,
        lambda n: pd.Normal(n, n),
        lambda n: pd.Gamma(n, n),
        lambda n: pd.Uniform(n, 5 * n),
        lambda n: pd.Binomial(n, t(0.3)),
        lambda n: pd.NegativeBinomial(n, t(0.3)),
        lambda n: pd.GammaPoisson(n, n),
        lambda n: pd.BetaBinomial(t(1), t(2), n),
        lambda n: pd.Bernoulli(logits=n),
        lambda n: pd.Dirichlet(n),
        lambda n: pd.Delta(n),
    ],
)
def test_integer_parameters(make):
    whole, real = make(torch.tensor([3, 7])), make(t([3, 7]))
    noise, fresh = torch.randn(2, *Default().shape(real))
    value = Default().to_value(real, noise)
    assert_close(Default().to_value(whole, noise), value)
    assert_close(*(Default().to_noise(d, value, fresh) for d in (whole, real)))


def test_bernoulli_has_no_defiers():
    before, after = (pd.Bernoulli(p).expand((10_000,)) for p in (0.3, 0.5))
    value = before.sample()
    moved = Default().to_value(after, abduct(before, value))
    assert (moved >= value).all()
    assert_masses(moved[value == 0], pd.Bernoulli(2 / 7))


@pytest.mark.parametrize("make", [lambda x: pd.Bernoulli(logits=x), lambda x: pd.Poisson(x.exp())])
def test_noise_on_the_edge_of_an_atom_still_returns_its_value(make):
    dist = make(torch.randn(2000))
    value = dist.sample()
    for fresh in (-9.0, 9.0):
        noise = Default().to_noise(dist, value, torch.full((2000,), fresh))
        assert torch.equal(Default().to_value(dist, noise), value)


def test_gumbel_max_agrees_with_rejection_sampling():
    p, q, n = t([0.5, 0.2, 0.3]), t([0.1, 0.5, 0.4]), 10_000
    gumbels = td.Gumbel(0.0, 1.0).sample((600_000, 3))
    kept = gumbels[(p.log() + gumbels).argmax(-1) == 0]
    exact = pd.Categorical((q.log() + kept).argmax(-1).bincount().double())
    noise = abduct(pd.Categorical(p).expand((n,)), torch.zeros(n))
    assert_masses(Default().to_value(pd.Categorical(q).expand((n,)), noise), exact)


def test_a_decreasing_transform_keeps_the_base_by_default_and_the_quantile_on_request():
    before, after = (through(pd.Normal(0.0, 1.0), tr.AffineTransform(0.0, s)) for s in (1.0, -2.0))
    assert Default().to_value(after, abduct(before, t(1))) == -2
    assert Quantile().to_value(after, abduct(before, t(1), Quantile())) == 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: tr.Spline(2),
        lambda: tr.Spline(2, order="quadratic"),
        lambda: tr.spline_coupling(2),
        lambda: tr.affine_autoregressive(2),
        lambda: tr.ComposeTransform([tr.ExpTransform(), tr.PowerTransform(t(-2))]),
        tr.StickBreakingTransform,
        tr.OrderedTransform,
    ],
)
def test_flows_have_the_noise_of_their_base(make):
    flow, noise = make(), torch.randn(200, 2)
    dist = through(pd.Normal(t([0, 1]), 2.0).expand((200, 2)), flow)
    with torch.no_grad():
        value = flow(t([0, 1]) + 2 * noise).clone()
        assert Default().shape(dist) == (200, 2)
        assert_close(Default().to_value(dist, noise), value)
        assert_close(abduct(dist, value), noise, atol=1e-6)


def test_a_spline_has_a_cdf():
    dist = through(
        pd.Normal(0.0, 1.0).expand((3000, 1)), tr.Spline(1), tr.AffineTransform(0.0, -1.0)
    )
    with torch.no_grad():
        value = dist.sample()
        scores = law(dist).score(value.clone())
    assert_law(scores, stats.norm.cdf)
    assert torch.equal(scores.argsort(0), value.argsort(0))


def test_empirical_with_repeated_values():
    dist = pd.Empirical(t([0.5, -2, 0.5, 3]), t([1, 2, 3, 4]).log()).expand((5000,))
    value = Default().to_value(dist, torch.randn(5000))
    assert_masses(torch.bucketize(value, t([-2, 0.5, 3])), pd.Categorical(t([2, 4, 4])))
    assert_standard_normal(abduct(dist, value))


def changed(parent):
    class Changed(parent):
        def log_prob(self, value):
            return 2 * super().log_prob(value)

    return Changed


@pytest.mark.parametrize("rule", [Default(), Quantile(), GumbelMax()])
@pytest.mark.parametrize(
    "make",
    [
        lambda: changed(pd.Normal)(0.0, 1.0),
        lambda: changed(pd.LogNormal)(0.0, 1.0),
        lambda: changed(pd.Poisson)(1.0),
        lambda: changed(pd.Dirichlet)(t([1, 2])),
        lambda: changed(pd.OneHotCategorical)(t([1, 2])),
        lambda: changed(pd.Independent)(pd.Normal(t([0, 0]), 1.0), 1),
        lambda: through(changed(pd.Normal)(0.0, 1.0), tr.ExpTransform()),
        lambda: mix([1, 1], changed(pd.Normal)(t([0, 1]), 1.0)),
        lambda: pd.VonMises(0.0, 1.0),
        lambda: through(pd.Normal(0.0, 1.0), tr.AbsTransform()),
        lambda: through(pd.Normal(t([0, 0]), 1.0), tr.Planar(2)),
        lambda: pd.FoldedDistribution(pd.Poisson(1.0)),
    ],
)
def test_unknown_noise_is_an_error(make, rule):
    with pytest.raises(NoiseError):
        abduct(make(), make().sample(), rule)


@pytest.mark.parametrize(("parent", "probs"), [(pd.Bernoulli, 2 / 3), (pd.Categorical, [1, 2])])
def test_a_changed_finite_family_follows_its_own_log_prob(parent, probs):
    value = Default().to_value(
        changed(parent)(t(probs).expand(5000, *t(probs).shape)), torch.randn(5000)
    )
    assert_masses(value, pd.Bernoulli(0.8))


def test_a_subclass_that_only_reparametrises_keeps_its_family():
    class ByPrecision(pd.Normal):
        def __init__(self, precision):
            super().__init__(0.0, precision**-0.5)

    assert abduct(ByPrecision(4.0), t(20)) == 40


def test_a_family_with_nothing_but_a_cdf():
    class Bare(td.Distribution):
        def cdf(self, value):
            return value.sigmoid()

    dist, z = Bare(torch.Size([3])), t([-2, 0, 1])
    assert_close(Default().to_value(dist, z), stats.logistic.ppf(stats.norm.cdf(z)), atol=1e-12)
    assert Default().shortcut(dist, z, dist) is None


@pytest.mark.parametrize(
    "make",
    [
        lambda a: mix([1, 2], pd.Normal(torch.stack([a, -a]), 1.0)),
        lambda a: mix([1, 2], pd.LogNormal(torch.stack([a, -a]), 1.0)),
        lambda a: pd.FoldedDistribution(pd.Normal(a, 1.0)),
        lambda a: pd.SoftLaplace(0.0, a),
        lambda a: pd.Gamma(a, a),
        lambda a: pd.Beta(a, 2.0),
        lambda a: pd.Uniform(-a, a),
        lambda a: pd.Weibull(a, a),
        lambda a: pd.ZeroInflatedDistribution(pd.Gamma(a, 1.0), gate_logits=-2 * a),
    ],
)
def test_gradients_of_quantiles_and_scores(make):
    def both(a, z, x):
        return law(make(a)).quantile(z), law(make(a)).score(x)

    inputs = [t(v).requires_grad_() for v in (1.5, 0.4, 0.7)]
    assert torch.autograd.gradcheck(both, inputs, eps=1e-5, atol=1e-6, rtol=1e-5)


def test_a_users_own_coupling():
    class Mirrored(Noise):
        def to_value(self, dist, noise):
            return dist.loc - dist.scale * noise

        def to_noise(self, dist, value, fresh):
            return (dist.loc - value) / dist.scale

    class Half(Noise):
        def to_value(self, dist, noise):
            return noise

    rule, dist = Mirrored(), pd.Normal(torch.zeros(4, 3), 1.0).to_event(1)
    assert rule.shape(dist) == (4, 3)
    assert rule.shortcut(dist, dist.sample(), dist) is None
    assert (repr(rule), describe(rule, dist)) == ("Mirrored()", "Mirrored")
    with pytest.raises(TypeError, match="to_noise"):
        Half()


def test_the_default_couplings():
    for dist, words in [
        (pd.LogNormal(0.0, 1.0), "same quantile"),
        (pd.OrderedLogistic(t(0), t([0, 1])), "same quantile"),
        (pd.Categorical(t([[1, 2]])).to_event(1).mask(True), "Gumbel-max"),
        (pd.Dirichlet(t([1, 2])), "component by component"),
    ]:
        assert describe(Default(), dist) == words
