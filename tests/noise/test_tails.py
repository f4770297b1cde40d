"""Far tails and extreme parameters, against arbitrary-precision arithmetic."""

import mpmath as mp
import pyro.distributions as pd
import pyro.distributions.transforms as tr
import pytest
import torch
from scipy import stats

from cfpp.noise import Default, Quantile
from cfpp.noise.scalar import law

from .helpers import abduct, assert_close, assert_law, t


@pytest.fixture(autouse=True)
def many_digits():
    with mp.workdps(50):
        yield


def exact_score(below, above):
    tail = min(below, above)
    if tail <= 0:
        return -mp.inf if below <= 0 else mp.inf
    z = mp.findroot(lambda z: mp.log(mp.ncdf(z) / tail), -mp.sqrt(-2 * mp.log(2 * tail)))
    return z if below < above else -z


def symmetric(cdf):
    return lambda x: (cdf(x), cdf(-x))


def hazard(total):
    return lambda x: (-mp.expm1(-total(x)), mp.exp(-total(x)))


def swapped(tails, change):
    return lambda x: tails(change(x))[::-1]


def gamma(a):
    return lambda x: (
        mp.gammainc(a, 0, x, regularized=True),
        mp.gammainc(a, x, mp.inf, regularized=True),
    )


def beta(a, b):
    def tails(x):
        with mp.workdps(400):
            return mp.betainc(a, b, 0, x, True), mp.betainc(b, a, 0, 1 - x, True)

    return tails


def student(df):
    def tails(x):
        tail = mp.betainc(mp.mpf(df) / 2, 0.5, 0, df / (df + x * x), True) / 2
        return (tail, 1 - tail) if x < 0 else (1 - tail, tail)

    return tails


def folded(x):
    with mp.workdps(400):
        return mp.ncdf(x - 1) - mp.ncdf(-x - 1), mp.ncdf(1 - x) + mp.ncdf(-x - 1)


def two_normals(x):
    return [(mp.ncdf(s * x) + 3 * mp.ncdf(s * (x - 5) / 2)) / 4 for s in (1, -1)]


def integrated(log_density, x, sd):
    """Both tails of a bell-shaped law, where series would need too many terms."""
    left = log_density(x - sd / 100) < log_density(x)
    points = sorted(x + (-sd if left else sd) * s for s in (0, 0.1, 1, 12))
    peak = log_density(x)
    with mp.workdps(30):
        tail = mp.exp(peak) * mp.quad(lambda y: mp.exp(log_density(y) - peak), points, maxdegree=3)
    return (tail, 1 - tail) if left else (1 - tail, tail)


def huge_gamma(a):
    def log_density(y):
        return (a - 1) * mp.log(y) - y - mp.loggamma(a)

    return lambda x: integrated(log_density, x, a**0.5)


def huge_beta(a, b):
    def log_density(y):
        return (a - 1) * mp.log(y) + (b - 1) * mp.log1p(-y) - mp.log(mp.beta(a, b))

    return lambda x: integrated(log_density, x, (a * b / (a + b) ** 3) ** 0.5)


ALL = (-60, -30, -9, -6, 6, 9, 30, 60)
# The remaining quantiles of these families are not float64 numbers.
TO_30, UPPER = ALL[1:-1], ALL[1:]
CONTINUOUS = {
    "Normal": (lambda: pd.Normal(0.0, 1.0), symmetric(mp.ncdf), ALL),
    "LogNormal": (lambda: pd.LogNormal(0.0, 1.0), lambda x: symmetric(mp.ncdf)(mp.log(x)), ALL),
    "HalfNormal": (
        lambda: pd.HalfNormal(1.0),
        lambda x: (mp.erf(x / mp.sqrt(2)), mp.erfc(x / mp.sqrt(2))),
        UPPER,
    ),
    "HalfCauchy": (
        lambda: pd.HalfCauchy(1.0),
        lambda x: (2 * mp.atan(x) / mp.pi, 2 * mp.acot(x) / mp.pi),
        TO_30,
    ),
    "StudentT": (lambda: pd.StudentT(4.0), student(4), ALL),
    "StudentT, heavy": (lambda: pd.StudentT(0.05), student(0.05), (-6, -5, 1, 5, 6)),
    "StudentT, light": (lambda: pd.StudentT(2000.0), student(2000), ALL),
    "Cauchy": (lambda: pd.Cauchy(0.0, 1.0), student(1), TO_30),
    "Laplace": (
        lambda: pd.Laplace(0.0, 1.0),
        symmetric(lambda x: mp.exp(x) / 2 if x < 0 else 1 - mp.exp(-x) / 2),
        ALL,
    ),
    "Logistic": (lambda: pd.Logistic(0.0, 1.0), symmetric(lambda x: 1 / (1 + mp.exp(-x))), ALL),
    "Gumbel": (lambda: pd.Gumbel(0.0, 1.0), swapped(hazard(mp.exp), lambda x: -x), ALL),
    "Exponential": (lambda: pd.Exponential(2.0), hazard(lambda x: 2 * x), UPPER),
    "Weibull": (lambda: pd.Weibull(1.0, 2.0), hazard(lambda x: x**2), UPPER),
    "Pareto": (lambda: pd.Pareto(1.0, 3.0), hazard(lambda x: 3 * mp.log(x)), (-5, 6, 9, 30, 60)),
    "Gamma": (lambda: pd.Gamma(5.0, 1.0), gamma(5), ALL),
    "Gamma, tiny": (lambda: pd.Gamma(1e-6, 1.0), gamma(1e-6), (3.5, 6, 9, 30, 60)),
    "Gamma, large": (lambda: pd.Gamma(2e5, 1.0), huge_gamma(200_000), ALL),
    "Gamma, huge": (lambda: pd.Gamma(1e10, 1.0), huge_gamma(10**10), ALL),
    "InverseGamma": (lambda: pd.InverseGamma(5.0, 1.0), swapped(gamma(5), lambda x: 1 / x), ALL),
    "Beta": (lambda: pd.Beta(5.0, 200.0), beta(5, 200), ALL),
    "Beta, tiny": (lambda: pd.Beta(1e-3, 50.0), beta(1e-3, 50), (0.5, 3, 6, 9, 30)),
    "Beta, huge": (lambda: pd.Beta(1e7, 3e7), huge_beta(10**7, 3 * 10**7), ALL),
    "Kumaraswamy": (
        lambda: pd.Kumaraswamy(4.0, 200.0),
        hazard(lambda x: -200 * mp.log1p(-(x**4))),
        ALL,
    ),
    "Uniform, lower": (lambda: pd.Uniform(0.0, 1.0), lambda x: (x, 1 - x), ALL[1:4]),
    "Uniform, upper": (lambda: pd.Uniform(-1.0, 0.0), lambda x: (1 + x, -x), ALL[4:-1]),
    "Folded": (lambda: pd.FoldedDistribution(pd.Normal(1.0, 1.0)), folded, UPPER),
    "mixture": (
        lambda: pd.MixtureSameFamily(pd.Categorical(t([1, 3])), pd.Normal(t([0, 5]), t([1, 2]))),
        two_normals,
        ALL,
    ),
    "inflated": (
        lambda: pd.ZeroInflatedDistribution(pd.Exponential(1.0), gate=t(0.25)),
        hazard(lambda x: x - mp.log(0.75)),
        ALL[4:],
    ),
    "inflated, no zeros": (
        lambda: pd.ZeroInflatedDistribution(pd.Gamma(5.0, 1.0), gate=t(0.0)),
        gamma(5),
        ALL,
    ),
    "decreasing": (
        lambda: pd.TransformedDistribution(pd.Gamma(5.0, 1.0), [tr.AffineTransform(0.0, -1.0)]),
        swapped(gamma(5), lambda x: -x),
        ALL,
    ),
}


@pytest.mark.parametrize(("make", "tails", "scores"), CONTINUOUS.values(), ids=CONTINUOUS)
def test_continuous_tails(make, tails, scores):
    dist, z = make().expand((len(scores),)), t(scores)
    x = Quantile().to_value(dist, z)
    assert x.isfinite().all() and (x.diff() > 0).all()
    exact = t([float(exact_score(*tails(mp.mpf(v)))) for v in x.tolist()])
    assert_close(z, exact, 1e-8)
    assert_close(abduct(dist, x, Quantile()), exact, 1e-8)
    assert_close(law(dist).score(x), exact, 1e-8)


@pytest.mark.parametrize(
    ("make", "tails", "x"),
    [
        (lambda: pd.Gamma(2.0, 1.0), gamma(2), 2000.0),
        (lambda: pd.Gamma(2.0, 1.0), gamma(2), 1e12),
        (lambda: pd.Gamma(2.0, 1.0), gamma(2), 1e-250),
        (lambda: pd.StudentT(3.0), student(3), -1e200),
        (lambda: pd.Beta(2.0, 1e12), beta(2, 10**12), 5e-11),
    ],
)
def test_outliers(make, tails, x):
    z = abduct(make(), t(x))
    assert_close(z, float(exact_score(*tails(mp.mpf(x)))))
    assert_close(Default().to_value(make(), z), x, 1e-8)


def summed(mass, top):
    def tails(k):
        return mp.fsum(map(mass, range(k + 1))), mp.fsum(map(mass, range(k + 1, top + 1)))

    return tails


def poisson(rate):
    return lambda k: gamma(k + 1)(mp.mpf(rate))[::-1]


def failures(r, p):
    return lambda k: beta(r, k + 1)(1 - mp.mpf(p))


def beta_binomial(a, b, n):
    return summed(lambda k: mp.binomial(n, k) * mp.beta(k + a, n - k + b) / mp.beta(a, b), n)


def with_zeros(gate, tails):
    return lambda k: (gate + (1 - gate) * tails(k)[0], (1 - gate) * tails(k)[1])


def cuts(*points):
    return lambda k: symmetric(lambda x: 1 / (1 + mp.exp(-x)))((*points, mp.inf)[k])


DISCRETE = {
    "Poisson": (lambda: pd.Poisson(2.0), poisson(2), (0, 15, 25, 160, 500, 100_000)),
    "Poisson, large": (lambda: pd.Poisson(2000.0), poisson(2000), (0, 800, 1600, 1740, 2280, 3500)),
    "Poisson, tiny": (lambda: pd.Poisson(1e-30), poisson(1e-30), (0, 1, 20)),
    "Poisson, huge": (
        lambda: pd.Poisson(1e9),
        lambda k: huge_gamma(k + 1)(mp.mpf(10**9))[::-1],
        [10**9 + 31_623 * z for z in (-30, -6, 6, 30)],
    ),
    "Binomial": (
        lambda: pd.Binomial(2000, t(0.25)),
        lambda k: beta(2000 - k, k + 1)(mp.mpf(0.75)) if k < 2000 else (1, 0),
        (0, 40, 330, 385, 620, 1150, 2000),
    ),
    "Binomial, near 1": (
        lambda: pd.Binomial(9, logits=t(50.0)),
        summed(lambda k: mp.binomial(9, k) * mp.exp(50 * k) / (1 + mp.exp(50)) ** 9, 9),
        (0, 4, 8, 9),
    ),
    "Binomial, huge": (
        lambda: pd.Binomial(t(1e9), t(0.25)),
        lambda k: huge_beta(10**9 - k, k + 1)(mp.mpf(0.75)),
        [250_000_000 + 13_693 * z for z in (-30, -6, 6, 30)],
    ),
    "BetaBinomial": (
        lambda: pd.BetaBinomial(300.0, 900.0, 200),
        beta_binomial(300, 900, 200),
        (0, 14, 95, 200),
    ),
    "BetaBinomial, tiny": (
        lambda: pd.BetaBinomial(1e-12, 1e-9, 6),
        beta_binomial(mp.mpf(1e-12), mp.mpf(1e-9), 6),
        (0, 3, 6),
    ),
    "BetaBinomial, huge": (
        lambda: pd.BetaBinomial(1e14, 3e14, 20),
        beta_binomial(10**14, 3 * 10**14, 20),
        (0, 5, 20),
    ),
    "NegativeBinomial": (
        lambda: pd.NegativeBinomial(800.0, t(0.5)),
        failures(800, 0.5),
        (0, 30, 560, 1060, 4000),
    ),
    "NegativeBinomial, tiny": (
        lambda: pd.NegativeBinomial(1e-9, t(0.5)),
        failures(1e-9, 0.5),
        (0, 1, 2000),
    ),
    "GammaPoisson": (lambda: pd.GammaPoisson(2.0, 3.0), failures(2, 0.25), (0, 17, 35, 330, 3000)),
    "Geometric": (
        lambda: pd.Geometric(t(1e-10)),
        hazard(lambda k: -(k + 1) * mp.log1p(-1e-10)),
        (0, 10, 10**10, 10**12),
    ),
    "ZeroInflatedPoisson": (
        lambda: pd.ZeroInflatedPoisson(t(2.0), gate=t(0.25)),
        with_zeros(0.25, poisson(2)),
        (0, 1, 25, 500),
    ),
    "ZeroInflatedPoisson, no zeros": (
        lambda: pd.ZeroInflatedPoisson(t(2000.0), gate=t(0.0)),
        poisson(2000),
        (0, 1, 800, 3500),
    ),
    "ZeroInflatedNegativeBinomial": (
        lambda: pd.ZeroInflatedNegativeBinomial(2.0, probs=t(0.25), gate_logits=t(50.0)),
        lambda k: (1, failures(2, 0.25)(k)[1] / (1 + mp.exp(50))),
        (0, 1, 3000),
    ),
    "Poisson mixture": (
        lambda: pd.MixtureSameFamily(pd.Categorical(t([1, 1])), pd.Poisson(t([900, 1000]))),
        lambda k: [(a + b) / 2 for a, b in zip(poisson(900)(k), poisson(1000)(k), strict=True)],
        (0, 700, 1300, 5000),
    ),
    **{
        f"OrderedLogistic({x})": (
            lambda x=x: pd.OrderedLogistic(t(x), t([-1, 2])),
            cuts(-1 - x, 2 - x),
            (0, 1, 2),
        )
        for x in (-900, -45, 45, 900)
    },
    **{
        f"Bernoulli({x})": (lambda x=x: pd.Bernoulli(logits=t(x)), cuts(-x), (0, 1))
        for x in (-2000, -450, -21, -0.5, 0, 3, 44, 700, 2000)
    },
}


@pytest.mark.parametrize(("make", "tails", "counts"), DISCRETE.values(), ids=DISCRETE)
def test_discrete_tails(make, tails, counts):
    """`fresh` is the normal score of the noise's position within the mass of the count."""
    fresh = (-6, 0.3, 6)
    exact = []
    for k in counts:
        ends = list(zip(tails(k - 1) if k else (0, 1), tails(k), strict=True))
        exact.append(
            [
                float(exact_score(*(mp.ncdf(-f) * a + mp.ncdf(f) * b for a, b in ends)))
                for f in fresh
            ]
        )
    value = t(counts)[:, None].expand(-1, 3)
    dist = make().expand(value.shape)
    noise = Default().to_noise(dist, value, t(fresh).expand(value.shape))
    assert noise.isfinite().all() and (noise.flatten().diff() >= 0).all()
    assert_close(noise, exact, 1e-8, 1e-12)
    assert torch.equal(Default().to_value(dist, noise), value)


@pytest.mark.parametrize("make", [pd.Categorical, pd.OneHotCategorical])
def test_very_rare_class(make):
    dist = make(logits=t([0, -2000, 1])).expand((200,))
    value = t(1 if make is pd.Categorical else [0, 1, 0]).expand(dist.shape())
    noise = abduct(dist, value)
    # The winner's exponential clock, over its probability, is Exponential(1).
    clock = torch.special.log_ndtr(-noise[:, 1]) - dist.logits[:, 1]
    assert_law(clock.exp(), stats.expon.cdf)
    assert torch.equal(Default().to_value(dist, noise), value)


def test_shares_and_counts_far_from_their_mean():
    dist, value = pd.Dirichlet(t([4, 2, 3])), t([1, 1e-100, 1e-150])
    exact = [-exact_score(*beta(5, 4)(mp.mpf(1e-100))), -exact_score(*beta(3, 2)(mp.mpf(1e-50)))]
    noise = abduct(dist, value)
    assert_close(noise, list(map(float, exact)))
    assert_close(Default().to_value(dist, noise), value, 1e-8)

    dist, value = pd.Multinomial(3000, t([0.1, 0.8, 0.1])), t([2000, 0, 1000])
    noise = abduct(dist, value)
    assert noise[0] > 60 and noise[1] < -60
    assert torch.equal(Default().to_value(dist, noise), value)


def test_a_quantile_that_overflows_is_infinite():
    assert Default().to_value(pd.StudentT(0.05).expand((2,)), t([-30, 30])).tolist() == [
        -mp.inf,
        mp.inf,
    ]


def test_a_component_that_overflows_does_not_spoil_a_mixture():
    dist = pd.MixtureSameFamily(pd.Categorical(t([1, 1e-30])), pd.StudentT(t([4, 0.01])))
    x = Default().to_value(dist, t(5.0))
    assert_close(t(5.0), float(exact_score(*student(4)(mp.mpf(float(x))))))


def test_a_bare_cdf_refuses_tails_that_it_cannot_resolve():
    dist = pd.SoftLaplace(0.0, 1.0).expand((2,))
    exact = exact_score(*symmetric(lambda x: 2 * mp.atan(mp.exp(x)) / mp.pi)(mp.mpf(20)))
    noise = abduct(dist, t([20, 33]))
    assert_close(noise[0], float(exact), 1e-7)
    assert noise[1].isnan() and Default().to_value(dist, t([9, -9])).isnan().all()
