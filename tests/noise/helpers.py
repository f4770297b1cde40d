import numpy as np
import torch
from scipy import stats

from cfpp.noise import Default

# Several hundred tests use this level, so the whole suite has under 1 false alarm in 1,000.
ALARM = 1e-6


def t(values):
    return torch.as_tensor(values, dtype=torch.float64)


def abduct(dist, value, noise=None):
    noise = noise or Default()
    return noise.to_noise(dist, value, torch.randn(noise.shape(dist)))


def assert_close(actual, expected, rtol=1e-9, atol=0.0):
    assert actual.dtype == torch.float64
    torch.testing.assert_close(actual, t(expected).expand(actual.shape), rtol=rtol, atol=atol)


def assert_law(sample, cdf):
    assert stats.kstest(np.ravel(sample), cdf).pvalue > ALARM


def assert_standard_normal(noise):
    """Each column is standard normal, and no two are correlated."""
    columns = noise.reshape(len(noise), -1)
    for column in columns.T:
        assert_law(column, stats.norm.cdf)
    correlation = np.atleast_2d(np.corrcoef(columns.T)) - np.eye(columns.shape[1])
    assert np.abs(correlation).max() < stats.norm.isf(ALARM / 20) / len(noise) ** 0.5


def assert_masses(sample, dist):
    """A chi-squared test against `log_prob`, with rare and unseen values pooled."""
    values, counts = sample.unique(dim=0, return_counts=True)
    expected = len(sample) * dist.log_prob(values).exp()
    assert expected.min() > 1e-6, "an impossible value"
    common = expected > 20
    seen = [*counts[common].tolist(), int(counts[~common].sum())]
    due = [*expected[common].tolist(), len(sample) - float(expected[common].sum())]
    statistic = sum((s - d) ** 2 / max(d, 5) for s, d in zip(seen, due, strict=True))
    assert stats.chi2.sf(statistic, len(seen) - 1) > ALARM
