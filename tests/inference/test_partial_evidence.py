"""Latents, missing cells, equations and intervals, against quadrature and closed forms."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats

import cfpp
from cfpp.errors import DataError, FitError, ModelError
from tests.helpers import QUICK, assert_always, assert_mean, assert_moments, grid_moments

FULL = QUICK | {"draws": 1000}
RNG = np.random.default_rng
GRID = np.linspace(-6, 6, 6001)


def abduct(model, evidence, **options):
    return cfpp.SCM(model).abduct(evidence, seed=0, **options)


def with_slope(unit):
    """A model with one parameter, b ~ Normal(0, 2), whose posterior quadrature can give."""

    def model(x):
        b = pyro.sample("b", dist.Normal(0, 2))
        with cfpp.units():
            unit(b, x)

    return cfpp.SCM(model)


def assert_slope(fit, log_likelihood, bias=0.0):
    exact = log_likelihood(GRID[:, None]).sum(1) + stats.norm.logpdf(GRID, 0, 2)
    assert_moments(fit.posterior["b"], *grid_moments(GRID, exact), bias)


X = RNG(0).normal(size=60)
E = RNG(1).normal(size=60)
GAPS = np.where(np.arange(60) % 3 == 0, np.nan, 1)
BOTH = pytest.mark.parametrize(("method", "bias"), [("nuts", 0), ("svi", 0.1)])


@BOTH
def test_a_missing_continuous_cell_inside_the_graph(method, bias):
    def unit(b, x):
        pyro.sample("y", dist.Normal(pyro.sample("m", dist.Normal(b * x, 1)), 0.5))

    m = X + E
    y = m + 0.5 * RNG(2).normal(size=60)
    fit = with_slope(unit).fit({"x": X, "m": m * GAPS, "y": y}, method, **FULL)
    assert_slope(
        fit,
        lambda b: np.where(
            GAPS > 0, stats.norm.logpdf(m, b * X), stats.norm.logpdf(y, b * X, 1.25**0.5)
        ),
        bias,
    )
    world, b = fit.abduct(), fit.posterior["b"]
    assert_moments(world["m"][..., 0] - (b * X[0] + 4 * y[0]) / 5, 0, 0.2**0.5, bias)
    assert_always((world.do(x=lambda v: v["x"] + 1)["y"] - world["y"]) - b, 0)


@pytest.mark.parametrize(
    ("family", "masses"),
    [
        (
            lambda eta: dist.Bernoulli(logits=eta),
            lambda k, eta: stats.bernoulli.pmf(k, special.expit(eta)),
        ),
        (
            lambda eta: dist.Poisson(20 * eta.sigmoid()),
            lambda k, eta: stats.poisson.pmf(k, 20 * special.expit(eta)),
        ),
        (
            lambda eta: dist.Categorical(logits=eta[:, None] * torch.arange(3)),
            lambda k, eta: (
                (k < 3) * np.exp(eta * np.minimum(k, 2)) / (1 + np.exp(eta) + np.exp(2 * eta))
            ),
        ),
    ],
)
def test_a_missing_discrete_cell_inside_the_graph(family, masses):
    def unit(b, x):
        pyro.sample("y", dist.Normal(pyro.sample("k", family(b * x)), 1))

    pyro.set_rng_seed(0)
    k = family(torch.tensor(X)).sample().numpy()
    y, values = k + E, np.arange(60)[:, None, None]

    def log_likelihood(b):
        joint = masses(values, b * X) * stats.norm.pdf(y, values)
        return np.log(np.where(GAPS > 0, masses(k, b * X), joint.sum(0)) + 1e-300)

    fit = with_slope(unit).fit({"x": X, "k": k * GAPS, "y": y}, **FULL)
    assert_slope(fit, log_likelihood)
    world = fit.abduct()
    weights = masses(values, fit.posterior["b"].values * X[3]) * stats.norm.pdf(y[3], values)
    assert_mean(world["k"][..., 3] - (weights * values).sum(0) / weights.sum(0), 0, within=0.15)
    assert world.routes["route"].tolist()[:2] == ["enumeration", "closed form"]


def test_a_large_unobserved_count():
    def model():
        pyro.sample("seen", dist.Binomial(pyro.sample("n", dist.Poisson(300)), 0.1))

    assert_moments(abduct(model, {"seen": 25})["n"], 295, 270**0.5)


@BOTH
def test_a_class_and_a_continuous_latent_together(method, bias):
    def unit(b, x):
        z, u = pyro.sample("z", dist.Bernoulli(0.3)), pyro.sample("u", dist.Normal(b * x, 1))
        pyro.sample("y", dist.Normal(u + 2 * z, 1))

    y = X + 2**0.5 * E + 2 * (RNG(3).random(60) < 0.3)
    fit = with_slope(unit).fit({"x": X, "y": y}, method, **FULL)

    def parts(b):
        return 0.7 * stats.norm.pdf(y, b * X, 2**0.5), 0.3 * stats.norm.pdf(y, b * X + 2, 2**0.5)

    assert_slope(fit, lambda b: np.log(sum(parts(b))), bias)
    none, one = parts(fit.posterior["b"].values[..., None])
    for world in (fit.abduct(), fit.abduct({"x": X[:3], "y": y[:3]}, seed=0)):
        assert_mean(world["z"][..., 1] - (one / (none + one))[..., 1], 0, within=0.1, bias=bias / 5)


def test_a_shared_discrete_latent():
    def model(day):
        change = pyro.sample("change", dist.Categorical(torch.ones(8)))
        with cfpp.units():
            pyro.sample("y", dist.Normal((day >= change).double(), 1))

    day, y = np.arange(8), np.array([0, 0.3, -1, 1, 0.2, 2, 1, 1])
    exact = stats.norm.logpdf(y, day >= day[:, None]).sum(1)
    fit = cfpp.SCM(model).fit({"day": day, "y": y}, **FULL)
    assert_moments(fit.posterior["change"], *grid_moments(day, exact))


def test_a_long_discrete_chain():
    def model():
        state = torch.tensor(0.0)
        for k in range(50):
            state = pyro.sample(f"s{k}", dist.Bernoulli(0.1 + 0.8 * state))
            pyro.sample(f"y{k}", dist.Normal(state, 1))

    y, move = RNG(0).normal(0.5, 1, 50), np.array([[0.9, 0.1], [0.1, 0.9]])
    seen = stats.norm.pdf(y[:, None], [0, 1])
    forward, backward = np.array([1.0, 0]), np.ones(2)
    for k in range(21):
        forward = forward @ move * seen[k]
    for k in range(49, 20, -1):
        backward = move @ (seen[k] * backward)
    world = abduct(model, {f"y{k}": y[k] for k in range(50)})
    assert_mean(world["s20"], (forward * backward)[1] / (forward @ backward), within=0.05)


@pytest.mark.parametrize(
    "flip",
    [
        lambda k: pyro.sample(f"u{k}", dist.Bernoulli(0.02)),
        lambda k: (pyro.sample(f"u{k}", dist.Uniform(0, 1)) < 0.02).double(),
    ],
)
def test_a_long_chain_of_equations(flip):
    def model():
        state = 0.0
        for k in range(50):
            state = pyro.deterministic(f"s{k}", (state + flip(k)) % 2)

    def odd(steps):
        return (1 - 0.96**steps) / 2

    world = abduct(model, {"s49": 1}, draws=500)
    assert_always(world.do(s0=world["s0"])["s49"], 1)
    assert_mean(world["s9"], odd(10) * (1 - odd(40)) / odd(50), within=0.06)


@pytest.mark.parametrize(
    ("equation", "log_likelihood", "made"),
    [
        (
            lambda b, x, u: x + b.exp() * u,
            lambda y, b: stats.norm.logpdf(y, X, np.exp(b)),
            X + 2 * E,
        ),
        (
            lambda b, x, u: (x + b.exp() * u).exp(),
            lambda y, b: stats.norm.logpdf(np.log(y), X, np.exp(b)),
            np.exp(X + 2 * E),
        ),
        (
            lambda b, x, u: (b * x + u > 0).double(),
            lambda y, b: stats.norm.logcdf((2 * y - 1) * b * X),
            X + E > 0,
        ),
        (
            lambda b, x, u: ((b * x + u).sigmoid() > 0.5).double(),
            lambda y, b: stats.norm.logcdf((2 * y - 1) * b * X),
            X + E > 0,
        ),
        (
            lambda b, x, u: ((b * x + u)[:, None] > torch.tensor([-1, 0.5])).sum(-1),
            lambda y, b: np.log(
                np.diff(
                    [stats.norm.cdf(np.array([-99, -1, 0.5, 99])[y + i] - b * X) for i in (0, 1)],
                    axis=0,
                )[0]
                + 1e-300
            ),
            np.digitize(X + E, [-1, 0.5]),
        ),
    ],
)
def test_parameters_of_a_structural_equation(equation, log_likelihood, made):
    def unit(b, x):
        pyro.deterministic("y", equation(b, x, pyro.sample("u", dist.Normal(0, 1))))

    fit = with_slope(unit).fit({"x": X, "y": made}, **FULL | {"warmup": 100})
    assert_slope(fit, lambda b: log_likelihood(made, b))
    world = fit.abduct()
    replayed = equation(
        torch.tensor(fit.posterior["b"].values[0, 0]),
        torch.tensor(X),
        torch.tensor(world["u"].values[0, 0]),
    )
    assert_always(replayed, made)


def test_a_uniform_threshold_is_a_bernoulli():
    def model():
        t = pyro.sample("t", dist.Bernoulli(0.5))
        pyro.deterministic("y", pyro.sample("u", dist.Uniform(0, 1)) < 0.3 + 0.3 * t)

    assert_mean(abduct(model, {"t": 1, "y": True}).do(t=0)["y"], 0.5, within=0.05)
    assert_mean(abduct(model, {"y": 1})["t"], 2 / 3, within=0.05)
    assert_moments(abduct(model, {"t": 0, "y": 0})["u"], 0.65, 0.7 / 12**0.5)


def test_equations_that_share_a_confounder():
    def model():
        c, u, v = (pyro.sample(name, dist.Normal(0, 1)) for name in "cuv")
        t = pyro.deterministic("t", c + 2 * u)
        pyro.deterministic("y", t * c + 3 * v)

    world = abduct(model, {"t": 1.0, "y": 4.0})
    precision = 1 + 1 / 4 + 1 / 9
    assert_moments(world.do(t=2)["y"], 4 + (1 / 4 + 4 / 9) / precision, precision**-0.5)


def test_equations_solved_one_after_another():
    def model():
        u, v = pyro.sample("u", dist.Normal(0, 1)), pyro.sample("v", dist.Exponential(1))
        pyro.deterministic("second", u * v)
        pyro.deterministic("first", u**3 + u)

    world = abduct(model, {"first": 10.0, "second": 3.0}, draws=3)
    assert_always(world["u"], 2)
    assert_always(world["v"], 1.5)
    with pytest.raises(DataError, match=r"impossible.*'second'"):
        abduct(model, {"first": 10.0, "second": -3.0})


def test_a_threshold_on_a_latent_that_has_other_effects():
    def model():
        u = pyro.sample("u", dist.Normal(0, 1))
        pyro.deterministic("hired", (u > 1).double())
        pyro.sample("score", dist.Normal(u, 1))

    exact = stats.truncnorm(1 / 0.5**0.5, np.inf, 0, 0.5**0.5)
    for method in ("auto", "nuts"):
        assert_moments(
            abduct(model, {"hired": 1, "score": 0.0}, method=method)["u"], exact.mean(), exact.std()
        )


def test_two_thresholds_on_one_noise():
    def model():
        u = pyro.sample("u", dist.Uniform(0, 1))
        pyro.deterministic("a", u < 0.6), pyro.deterministic("b", u < 0.2)

    assert_moments(abduct(model, {"a": 1, "b": 0})["u"], 0.4, 0.4 / 12**0.5)


def test_a_rounded_result_is_conditioned_by_rejection():
    def model():
        pyro.deterministic("y", (3 * pyro.sample("u", dist.Normal(0, 1))).floor())

    exact = stats.truncnorm(2, 7 / 3)
    assert_moments(abduct(model, {"y": 6})["u"], exact.mean(), exact.std())
    with pytest.raises(DataError, match="impossible"):
        abduct(model, {"y": 0.5}, draws=10)
    with pytest.raises(DataError, match=r"pandas\.Interval"):
        abduct(model, {"y": 6}, method="nuts")


@pytest.mark.parametrize(
    ("equation", "seen", "message"),
    [
        (lambda b, x, u: b + u**2, 4.0, "not monotone in 'u'"),
        (lambda b, x, u: b * u - (b * u).clamp(-1, 1), 0.0, "a whole range of 'u'"),
        (lambda b, x, u: b * x, 1.0, "no noise of its own"),
    ],
)
def test_what_cannot_be_conditioned_on_is_refused(equation, seen, message):
    def unit(b, x):
        pyro.deterministic("y", equation(b, x, pyro.sample("u", dist.Normal(0, 1))))

    with pytest.raises(DataError, match=f"site 'y'.*{message}.*pyro.sample"):
        with_slope(unit).fit({"x": [1.0, 2.0], "y": [seen, 3.0]})


def censored(values, top):
    return pd.Series([pd.Interval(top, np.inf, "left") if v >= top else v for v in values])


@pytest.mark.parametrize(
    ("family", "law", "top"),
    [
        (
            lambda eta: dist.Weibull(eta.exp(), 1.5),
            lambda eta: stats.weibull_min(1.5, scale=np.exp(eta)),
            1.0,
        ),
        (lambda eta: dist.Gamma(eta.exp(), 1), lambda eta: stats.gamma(np.exp(eta)), 1.0),
        (lambda eta: dist.Poisson(eta.exp()), lambda eta: stats.poisson(np.exp(eta)), 2),
    ],
)
def test_censoring_in_the_fit(family, law, top):
    y = law(0.5 * X).rvs(random_state=0)
    fit = with_slope(lambda b, x: pyro.sample("y", family(b * x))).fit(
        {"x": X, "y": censored(y, top)}, **FULL | {"warmup": 100}
    )

    def log_likelihood(b):
        own = law(b * X)
        exact = own.logpmf(y) if top == 2 else own.logpdf(y)
        return np.where(y >= top, own.logsf(top - (top == 2)), exact)

    assert_slope(fit, log_likelihood)
    drawn = fit.abduct()["y"].values
    assert (drawn[..., y >= top] >= top).all() and (drawn[..., y < top] == y[y < top]).all()


def test_intervals_inside_the_graph_and_on_equations():
    def model():
        u = pyro.sample("u", dist.Normal(0, 1))
        pyro.deterministic("grown", (2 * u).exp())
        pyro.sample("y", dist.Normal(u, 1))

    exact = stats.truncnorm(-1 / 0.5**0.5, -0.5 / 0.5**0.5, 1, 0.5**0.5)
    table = pd.DataFrame(
        {"u": [pd.Interval(0, 0.5), None], "grown": [None, pd.Interval(1, np.e)], "y": 2.0}
    )
    for unit in (0, 1):
        assert_moments(abduct(model, table)["u"].sel(unit=unit), exact.mean(), exact.std())
    far = abduct(model, {"u": pd.Interval(40, np.inf)})["u"]
    assert_mean(far, stats.truncnorm(40, np.inf).mean(), within=0.01)


def test_part_of_a_multivariate_normal():
    def model():
        pyro.sample(
            "v", dist.MultivariateNormal(torch.zeros(2), torch.tensor([[1, 0.8], [0.8, 1]]))
        )

    assert_moments(abduct(model, {"v": [np.nan, 2.0]})["v"][..., 0], 1.6, 0.6)


def one_latent(observation, prior=None):
    def model():
        pyro.sample("y", observation(pyro.sample("u", prior or dist.Normal(0, 1))))

    return model


@pytest.mark.parametrize(
    ("observation", "seen", "grid", "log_likelihood", "route"),
    [
        (
            lambda u: dist.Normal(u, 1e-4),
            30.0,
            30 + GRID * 2e-4,
            lambda u: stats.norm.logpdf(30, u, 1e-4),
            "closed form",
        ),
        (
            lambda u: dist.Poisson(u.exp()),
            50_000,
            10.82 + GRID / 100,
            lambda u: stats.poisson.logpmf(50_000, np.exp(u)),
            "metropolis",
        ),
        (lambda u: dist.Bernoulli(logits=8 * u), 1, GRID, lambda u: special.log_expit(8 * u), None),
        (
            lambda u: dist.Normal((u + 0.3) ** 2, 0.05),
            2.0,
            GRID,
            lambda u: stats.norm.logpdf(2, (u + 0.3) ** 2, 0.05),
            "smc",
        ),
        (
            lambda u: dist.Cauchy(u, 0.01),
            3.0,
            GRID,
            lambda u: stats.cauchy.logpdf(3, u, 0.01),
            "smc",
        ),
        (
            lambda u: dist.Normal((3 * u).sin(), 0.05),
            0.5,
            GRID,
            lambda u: stats.norm.logpdf(0.5, np.sin(3 * u), 0.05),
            "smc",
        ),
    ],
)
def test_sharp_far_and_many_peaked_evidence(observation, seen, grid, log_likelihood, route):
    world = abduct(one_latent(observation), {"y": seen})
    assert_moments(
        world["u"],
        *grid_moments(grid, stats.norm.logpdf(grid) + log_likelihood(grid)),
        bias=0.03 * (route == "smc"),
    )
    assert route in (None, *world.routes["route"])


def test_a_narrow_ridge():
    def model():
        u, v = pyro.sample("u", dist.Normal(0, 1)), pyro.sample("v", dist.Normal(0, 1))
        pyro.sample("y", dist.Normal(u + v**2, 0.02))

    exact = stats.norm.logpdf(GRID) + stats.norm.logpdf(2, GRID**2, (1 + 0.02**2) ** 0.5)
    assert_moments(abduct(model, {"y": 2.0})["v"] ** 2, *grid_moments(GRID**2, exact), bias=0.03)


@pytest.fixture(scope="module")
def squared():
    def unit(b, x):
        pyro.sample("y", dist.Normal((pyro.sample("u", dist.Normal(x, 1)) + b) ** 2, 0.05))
        pyro.sample("w", dist.Normal(b, 1))

    return with_slope(unit).fit({"x": X[:20], "w": E[:20] + 0.3}, **FULL)


def test_modes_are_weighed_within_each_draw(squared):
    b = squared.posterior["b"].values
    world = squared.abduct({"x": 0.0, "y": 4.0}, seed=0)
    upper = world["u"].values + b > 0
    assert_mean(upper - special.expit(4 * b), 0, within=0.06)
    assert_mean((upper - special.expit(4 * b)) * (b - b.mean()) / b.std(), 0, within=0.06)
    assert_moments((world["u"] + b) ** 2, 4, 0.05, bias=0.05)
    with pytest.raises(FitError, match="several modes"):
        squared.abduct({"x": 0.0, "y": 4.0}, method="svi")


@pytest.mark.parametrize("method", ["auto", "nuts", "svi"])
def test_new_units_do_not_update_the_parameters(method):
    def unit(b, x):
        pyro.sample("y", dist.Normal(pyro.sample("u", dist.Normal(b * x, 1)), 1))

    fit = with_slope(unit).fit({"x": X[:5], "u": X[:5]}, "svi", **QUICK)
    world = fit.abduct(pd.DataFrame({"x": [1.0, 2.0], "y": [9.0, np.nan]}), seed=0, method=method)
    assert world["b"].equals(fit.posterior["b"])
    assert_moments(world["u"][..., 0] - world["b"] / 2, 4.5, 0.5**0.5)
    assert_moments(world["u"][..., 1] - 2 * world["b"], 0, 1)


def test_hidden_cells_in_a_model_of_fixed_size():
    def model():
        with pyro.plate("data", 3):
            z = pyro.sample("z", dist.Bernoulli(torch.tensor([0.5, 0.2, 0.9])))
            pyro.sample("y", dist.Normal(z, 1))

    z = abduct(model, pd.DataFrame({"z": [1, None, None], "y": [0, 0.5, 0.5]}))["z"]
    for unit, share in enumerate([1, 0.2, 0.9]):
        assert_mean(z.sel(unit=unit), share, within=0.05)


def test_hidden_classes_under_interference_are_refused():
    def model():
        with cfpp.units():
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Bernoulli(0.5)).roll(1), 1))

    with pytest.raises(ModelError, match="make the cluster the unit"):
        cfpp.SCM(model, interference=True).abduct({"y": [1.0, 2.0]})


def test_a_count_is_summed_past_a_dip_in_its_posterior():
    def model():
        z = pyro.sample("z", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Binomial(pyro.sample("n", dist.Poisson(5 + 195 * z)), 0.02))

    few, many = stats.poisson.pmf(2, [0.1, 4])
    assert_mean(abduct(model, {"y": 2})["z"], many / (few + many), within=0.05)


def test_a_mode_at_evidence_that_conflicts_with_the_prior():
    world = abduct(one_latent(lambda u: dist.StudentT(3, u, 1), dist.StudentT(3, 0, 1)), {"y": 200})
    assert_mean(world["u"] > 100, 0.5, within=0.15, bias=0.03)


@pytest.mark.parametrize(
    ("equation", "seen"),
    [
        (lambda u: torch.where(u > 100, 0.9 * u, u), 95.0),
        (lambda u: u - 0.01 * (u > 60), 20.0),
        (lambda u: u + 0.1 * (15 * u).sin(), 0.2),
    ],
)
def test_a_small_dip_is_not_taken_for_monotone(equation, seen):
    with pytest.raises(DataError, match="not monotone"):
        abduct(
            lambda: pyro.deterministic("y", equation(pyro.sample("u", dist.Normal(50, 20)))),
            {"y": seen},
        )


def test_a_point_mass_is_not_weighed_against_a_density():
    def model(family):
        return lambda: pyro.sample("y", family(pyro.sample("z", dist.Bernoulli(0.5))))

    inflated = model(lambda z: dist.ZeroInflatedDistribution(dist.Normal(0, 1), gate=0.2 + 0.6 * z))
    assert_mean(abduct(inflated, {"y": 0})["z"], 0.8, within=0.05)
    for family in (
        lambda z: dist.MaskedMixture(z.bool(), dist.Normal(0, 1), dist.Delta(torch.tensor(0.0))),
        lambda z: dist.Normal(0, 1) if z else dist.Poisson(1),
    ):
        with pytest.raises(ModelError, match="point mass"):
            abduct(model(family), {"y": 0})


def test_a_latent_on_the_simplex():
    def model():
        pyro.sample("y", dist.Categorical(pyro.sample("p", dist.Dirichlet(torch.ones(3)))))

    exact = stats.beta(2, 2)
    assert_moments(abduct(model, {"y": 1})["p"][..., 1], exact.mean(), exact.std())
