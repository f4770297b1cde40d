"""The `breadth` models in NumPyro. Sums, censoring and roots are written by hand, for speed."""

from protocol import serve
from with_numpyro import normal, sample  # first, as it sets JAX up

# isort: split
import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import gammaincc, logsumexp

ordered = dist.transforms.OrderedTransform()


def positive(name, *shape):
    return numpyro.sample(name, dist.LogNormal(0.0, 1.0).expand(shape).to_event())


def dirichlet_index(X, t, y):
    b, sigma = normal("b", 2.0, 3), positive("sigma")
    w = numpyro.sample("w", dist.Dirichlet(jnp.ones(8)))
    numpyro.sample("y", dist.Normal(b[0] + b[1] * t + b[2] * (X @ w), sigma), obs=y)


def correlated_outcomes(x, t, y):
    b, sigma = normal("b", 2.0, 3, 3), positive("sigma", 3)
    root = sigma[:, None] * numpyro.sample("L", dist.LKJCholesky(3, 2.0))
    mean = b[0] + b[1] * t[:, None] + b[2] * x[:, None]
    numpyro.sample("y", dist.MultivariateNormal(mean, scale_tril=root), obs=y)


def censored_gamma(x, t, y, is_censored):
    b, shape = normal("b", 2.0, 3), positive("shape")
    rate = shape / jnp.exp(b[0] + b[1] * t + b[2] * x)
    numpyro.sample("y", dist.Gamma(shape, rate[~is_censored]), obs=y[~is_censored])
    numpyro.factor("later", jnp.log(gammaincc(shape, (rate * y)[is_censored])))


def random_slopes(group, t, y):
    b, z = normal("b", 2.0, 2), normal("z", 1.0, 30, 2)
    sigma, tau = positive("sigma"), positive("tau", 2)
    own = z @ (tau[:, None] * numpyro.sample("L", dist.LKJCholesky(2, 2.0))).T
    mean = b[0] + own[group, 0] + (b[1] + own[group, 1]) * t
    numpyro.sample("y", dist.Normal(mean, sigma), obs=y)


def mixture(t, y):
    b, sigma, steps = normal("b", 2.0), positive("sigma"), normal("steps", 0.2, 3)
    w = numpyro.sample("w", dist.Dirichlet(jnp.full(3, 5.0)))
    parts = dist.Normal(ordered(steps + jnp.array([-4.0, 1.5, 1.5])) + b * t[:, None], sigma)
    numpyro.sample("y", dist.MixtureSameFamily(dist.Categorical(w), parts), obs=y)


def zero_inflated(x, t, y):
    a, b, size = normal("a", 2.0, 2), normal("b", 2.0, 3), positive("size")
    mean, gate = jnp.exp(b[0] + b[1] * t + b[2] * x), a[0] + a[1] * x
    numpyro.sample("y", dist.ZeroInflatedNegativeBinomial2(mean, size, gate_logits=gate), obs=y)


def item_response(y):
    slope, difficulty = jnp.exp(normal("log_slope", 0.3, 15)), normal("difficulty", 2.0, 15)
    ability = normal("ability", 1.0, len(y))
    numpyro.sample("y", dist.Bernoulli(logits=slope * ability[:, None] - difficulty), obs=y)


def hidden_markov(y):
    a, low, sigma = normal("a", 2.0, 2), normal("low", 1.0), positive("sigma")
    gap, states = numpyro.sample("gap", dist.LogNormal(1.0, 0.3)), jnp.arange(2.0)
    moves = dist.Bernoulli(logits=a[0] + a[1] * states[:, None]).log_prob(states)
    seen = dist.Normal(low + gap * states, sigma).log_prob(y.T[..., None])

    def forward(so_far, now):
        return logsumexp(so_far[..., None] + moves, 1) + now, None

    numpyro.factor("y", logsumexp(jax.lax.scan(forward, moves[0] + seen[0], seen[1:])[0], 1))


def ordinal(x, t, y):
    b, cuts = normal("b", 2.0, 2), ordered(normal("steps", 1.0, 4))
    numpyro.sample("y", dist.OrderedLogistic(b[0] * t + b[1] * x, cuts), obs=y)


def random_walk(period, t, y):
    b, level = normal("b", 2.0, 2), 0.1 * positive("tau") * normal("z", 1.0, 100).cumsum()
    numpyro.sample("y", dist.Poisson(jnp.exp(b[0] + b[1] * t + level[period])), obs=y)


def curved_equation(x, t, y):
    b, sigma = normal("b", 2.0, 3), positive("sigma")
    rest, u = y - b[0] - b[1] * t - b[2] * x, jnp.zeros(len(y))
    for _ in range(
        6
    ):  # Newton's method, which is enough here. Only the last step needs a gradient.
        u = jax.lax.stop_gradient(u)
        u -= (sigma * u + jnp.tanh(u) - rest) / (sigma + 1 - jnp.tanh(u) ** 2)
    numpyro.factor("y", -(u**2) / 2 - jnp.log(sigma + 1 - jnp.tanh(u) ** 2))


def gaussian_process(place, t, y):
    b, z, tau, length = normal("b", 2.0), normal("z", 1.0, 20), positive("tau"), positive("length")
    grid = jnp.arange(20.0) / 5
    field = tau * jnp.linalg.cholesky(jnp.exp(-jnp.abs(grid[:, None] - grid) / length)) @ z
    numpyro.sample("y", dist.Bernoulli(logits=b * t + field[place]), obs=y)


def nuts(data, problem, settings, seed):
    return sample(lambda: globals()[problem](**data), {}, seed)


if __name__ == "__main__":
    serve(globals())
