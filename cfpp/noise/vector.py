"""Couplings of vectors: component by component, each given those before it."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from cfpp.compiling.unbatched import elementwise
from cfpp.noise import scalar, special
from cfpp.noise.base import Noise
from cfpp.noise.families import Distribution, log_probs


def _sums_after(parts: Tensor) -> Tensor:
    """For each component but the last, the sum of those after it."""
    return parts.flip(-1).cumsum(-1).flip(-1)[..., 1:]


class Cholesky(Noise):
    """Multivariate normals."""

    def to_value(self, dist: Distribution, noise: Tensor) -> Tensor:
        return dist.loc + (dist.scale_tril @ noise.unsqueeze(-1)).squeeze(-1)

    def to_noise(self, dist: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        residual = (value - dist.loc).unsqueeze(-1)
        return torch.linalg.solve_triangular(dist.scale_tril, residual, upper=False).squeeze(-1)


class _Shares(Noise):
    """Parts of a whole, of which the last is what the others leave."""

    def shape(self, dist: Distribution) -> tuple[int, ...]:
        return (*dist.batch_shape, dist.event_shape[0] - 1)


class StickBreaking(_Shares):
    """Dirichlet shares: each is a Beta fraction of what is left."""

    def to_value(self, dist: Distribution, noise: Tensor) -> Tensor:
        a, b = dist.concentration[..., :-1], _sums_after(dist.concentration)
        taken = elementwise(special.beta_quantile, noise, a, b)
        spared = elementwise(special.beta_quantile, -noise, b, a)  # 1 - taken, with all its digits
        return pad(taken, (0, 1), value=1.0) * pad(spared.cumprod(-1), (1, 0), value=1.0)

    def to_noise(self, dist: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        a, b = dist.concentration[..., :-1], _sums_after(dist.concentration)
        leading, rest = value[..., :-1], _sums_after(value)
        left = leading + rest
        noise = elementwise(special.beta_score, leading / left, rest / left, a, b)
        # Shares are often saved with few digits.
        possible = (value >= 0).all(-1) & ((value.sum(-1) - 1).abs() < 1e-4)
        return torch.where(possible.unsqueeze(-1), torch.where(left > 0, noise, fresh), torch.nan)


class Binomials(_Shares):
    """Multinomial counts: each is binomial among the trials that are left."""

    @staticmethod
    def _logits(dist: Distribution) -> Tensor:
        masses = log_probs(dist)
        leading, rest = masses[..., :-1], masses.flip(-1).logcumsumexp(-1).flip(-1)[..., 1:]
        return torch.where(leading == -torch.inf, leading, leading - rest)

    def to_value(self, dist: Distribution, noise: Tensor) -> Tensor:
        left = noise.new_zeros(noise.shape[:-1]) + dist.total_count
        counts = []
        for logit, z in zip(self._logits(dist).unbind(-1), noise.unbind(-1), strict=True):
            counts.append(scalar.binomial(left, logit).quantile(z))
            left = left - counts[-1]
        return torch.stack([*counts, left], -1)

    def to_noise(self, dist: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        leading = value[..., :-1]
        noise = scalar.binomial(leading + _sums_after(value), self._logits(dist)).to_noise(
            leading, fresh
        )
        return torch.where((value.sum(-1) == dist.total_count).unsqueeze(-1), noise, torch.nan)
