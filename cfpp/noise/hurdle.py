"""The hurdle distribution, which Pyro lacks."""

from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import logsigmoid

from cfpp.noise.families import Distribution


class Hurdle(TorchDistribution):
    """Zero with log odds `gate_logits`, and otherwise `base_dist` given that it is above zero."""

    arg_constraints: ClassVar[dict[str, Any]] = {"gate_logits": constraints.real}

    def __init__(self, base_dist: Distribution, gate_logits: Tensor) -> None:
        shape = torch.broadcast_shapes(base_dist.batch_shape, gate_logits.shape)
        self.base_dist, self.gate_logits = base_dist.expand(shape), gate_logits.expand(shape)
        super().__init__(shape)

    @property
    def support(self) -> Any:
        is_count = self.base_dist.support.is_discrete
        return constraints.nonnegative_integer if is_count else constraints.nonnegative

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Hurdle":
        return Hurdle(self.base_dist, self.gate_logits.expand(batch_shape))

    @property
    def log_above_zero(self) -> Tensor:
        """The log of the mass that the base has above zero."""
        zero = torch.zeros((), dtype=self.gate_logits.dtype)
        if not self.base_dist.support.is_discrete:
            return zero
        return (-self.base_dist.log_prob(zero).expm1()).log()

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean * (logsigmoid(-self.gate_logits) - self.log_above_zero).exp()

    def log_prob(self, value: Tensor) -> Tensor:
        is_zero = value == 0
        above = self.base_dist.log_prob(torch.where(is_zero, 1.0, value)) - self.log_above_zero
        gate = self.gate_logits
        return torch.where(is_zero, logsigmoid(gate), logsigmoid(-gate) + above)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        from cfpp.noise.scalar import law  # which has this class among its families

        with torch.no_grad():
            noise = torch.randn(self.shape(torch.Size(sample_shape)), dtype=torch.float64)
            return law(self).quantile(noise)
