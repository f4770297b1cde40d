"""The factual model as stock Pyro inference sees it: a site for each latent, and one factor."""

import math
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.runtime import get_plates
from torch import Tensor
from torch.distributions import biject_to, constraints, transform_to

from cfpp.compiling.unbatched import LIBRARY
from cfpp.handlers.base import joint_shape
from cfpp.handlers.units import PLATE
from cfpp.inference.density.log_density import Density, LogDensity, at_each
from cfpp.inference.density.terms import NEVER
from cfpp.inference.density.unknowns import Unknowns
from cfpp.runtime.isolation import isolated
from cfpp.structure.variables import Variable

BATCH = "cfpp_batch"
_CALLS_BEFORE_TRACING = 100


def outer_shape() -> torch.Size:
    """The batch shape of the plates around this call, as for vectorised particles."""
    frames = [f for f in get_plates() if f.vectorized]
    shape = [1] * max((-f.dim for f in frames), default=0)
    for frame in frames:
        shape[frame.dim] = frame.size
    return torch.Size(shape)


@dataclass(frozen=True)
class Latent:
    """A site for part of the log density's vector.

    A variable that is wholly unknown keeps its own name, support and plates. Otherwise its free
    cells, unconstrained, make a vector named `<variable>_free`.
    """

    variable: Variable
    part: slice
    rows: int
    whole: bool

    @property
    def name(self) -> str:
        return self.variable.name if self.whole else f"{self.variable.name}_free"

    @property
    def _copies(self) -> bool:
        return self.variable.per_unit and self.variable.axis is None and self.rows > 1

    @property
    def shape(self) -> tuple[int, ...]:
        if not self.whole:
            return (self.part.stop - self.part.start,)
        return ((self.rows,) if self._copies else ()) + self.variable.model_shape(self.rows)

    @property
    def event_dim(self) -> int:
        if not self.whole:
            return 1
        return len(self.variable.shape) if self._copies else self.variable.event_dim

    @property
    def support(self) -> Any:
        of_element = self.variable.support if self.whole else constraints.real
        return constraints.independent(of_element, self.event_dim - of_element.event_dim)

    @contextmanager
    def plates(self, made: dict[str, Any]) -> Iterator[None]:
        """Enter its plates. Those in `made` exist already, and a trace allows each only once."""
        frames = ((PLATE, -1),) if self._copies else self.variable.plates
        frames = frames if self.whole else ()
        with ExitStack() as stack:
            for name, dim in frames:
                if name not in made:
                    with poutine.block():
                        made[name] = pyro.plate(name, self.shape[dim - self.event_dim], dim=dim)
                stack.enter_context(made[name])
            yield

    def value(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """From vectors over (particles, dim): the site's values, and their log Jacobian."""
        free, v = x[:, self.part], self.variable
        if not self.whole:
            return free, x.new_zeros(len(x))
        transform = biject_to(v.support)
        free = free.reshape(
            len(x), *([self.rows] if v.per_unit else []), *transform.inverse_shape(v.shape)
        )
        value = transform(free)
        jacobian = transform.log_abs_det_jacobian(free, value).reshape(len(x), -1).sum(1)
        value = value if v.axis is None else value.movedim(1, 1 + v.axis)
        return value.reshape(len(x), *self.shape), jacobian

    def free(self, value: Tensor, outer: torch.Size) -> Tensor:
        """The inverse of `value`, for what a site returned under plates of shape `outer`."""
        batch = joint_shape(outer, self.shape[: len(self.shape) - self.event_dim])
        event = self.shape[len(self.shape) - self.event_dim :]
        lead = max(value.dim() - len(batch) - len(event), 0)
        value = value.double().reshape(value.shape[lead:]).expand(batch + event)
        value = value.reshape(math.prod(outer), *self.shape)
        if self.whole:
            axis = self.variable.axis
            value = biject_to(self.variable.support).inv(
                value if axis is None else value.movedim(1 + axis, 1)
            )
        return value.flatten(1) if value.dim() > 1 else value[:, None]


def latents(log_density: LogDensity) -> list[Latent]:
    unknowns, rows, start, sites = log_density.unknowns, len(log_density.likelihood.rows), 0, []
    sizes = {name: math.prod(shape) for name, shape in log_density.shared.items()}
    sizes |= {name: int(mask.sum()) for name, mask in log_density.free.items()}
    for name, size in sizes.items():
        v = log_density.program.variables[name]
        partial = v.per_unit and (name in unknowns.confined or not unknowns.free[name].all())
        if size:
            sites.append(
                Latent(v, slice(start, start + size), rows, not (partial or v.moving_support))
            )
        start += size
    return sites


def laid_out(value: Tensor, outer: torch.Size, event_dim: int) -> Tensor:
    """Values over (particles, ...) with the particles on the dims of the plates around."""
    site_shape = value.shape[1:]
    kept = max(len(outer) - (len(site_shape) - event_dim), 0)
    return value.reshape((*outer[:kept], *site_shape)) if outer else value[0]


class _Start(dist.TorchDistribution):
    """Has no density, which the factor supplies; its draws are places for inference to start."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, latent: Latent, log_density: LogDensity) -> None:
        self.latent, self.log_density = latent, log_density
        split = len(latent.shape) - latent.event_dim
        super().__init__(torch.Size(latent.shape[:split]), torch.Size(latent.shape[split:]), False)

    @property
    def support(self) -> Any:
        return self.latent.support

    def sample(self, sample_shape: Any = ()) -> Tensor:
        centre = torch.tensor(self.log_density.centre)
        spread = torch.tensor(self.log_density.scale).clamp(max=1)
        x = centre + spread * torch.randn(math.prod(sample_shape), len(centre), dtype=torch.float64)
        return self.latent.value(x)[0].reshape((*sample_shape, *self.latent.shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return value.new_zeros(value.shape[: value.dim() - len(self.event_shape)])


def _densities(key: int, vectors: Tensor) -> tuple[Tensor, Tensor]:
    values, slopes = at_each(_COLLAPSED[key].density, vectors.detach().cpu().numpy())
    return torch.from_numpy(values), torch.from_numpy(slopes)


# The compiled density is reached through a torch operator, so that a guide's trace has the call.
LIBRARY.define("densities(int key, Tensor vectors) -> (Tensor, Tensor)")
LIBRARY.impl("densities", _densities, "CompositeExplicitAutograd")
_COLLAPSED: "weakref.WeakValueDictionary[int, Collapsed]" = weakref.WeakValueDictionary()


class _ThroughDensity(torch.autograd.Function):
    """Lets torch differentiate through a compiled density, which gives its own gradient."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, model: "Collapsed") -> Tensor:
        _COLLAPSED[id(model)] = model
        values, ctx.slopes = torch.ops.cfpp.densities(id(model), vectors.detach())
        return values

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad[:, None] * ctx.slopes, None


class Collapsed:
    """Discrete, solved and bounded cells are already summed out of its factor."""

    def __init__(self, unknowns: Unknowns, batch_size: int | None = None) -> None:
        self.unknowns, self.program = unknowns, unknowns.program
        self.n = unknowns.roles.n
        self.batch_size = batch_size if batch_size and batch_size < self.n else None
        self._calls = 0
        self._batch: LogDensity | None = None

    def log_density(self, rows: Tensor | None = None) -> LogDensity:
        """The log density of some rows, weighted to stand for all."""
        if rows is None:
            return self.whole
        if self._batch is None or not torch.equal(self._batch.likelihood.rows, rows):
            self._batch = LogDensity(
                self.unknowns, self.program.initial_params(), True, rows, self.n / len(rows)
            )
        return self._batch

    @cached_property
    def whole(self) -> LogDensity:
        return LogDensity(self.unknowns, self.program.initial_params(), True)

    @cached_property
    def density(self) -> Density:
        return self.whole.density()

    def rows(self) -> Tensor | None:
        """A minibatch, which Pyro shares between guide and model."""
        return pyro.plate(BATCH, self.n, self.batch_size).indices if self.batch_size else None

    def params(self) -> Tensor:
        """The learned params from the param store, unconstrained and flat."""
        parts = [torch.zeros(0, dtype=torch.float64)]
        for name, param in self.program.params.items():
            first = param.initial.clone() if param.weight is None else param.weight
            value = pyro.param(name, first, constraint=param.constraint)
            parts.append(transform_to(param.constraint).inv(value.double()).flatten())
        return torch.cat(parts)

    def vectors(
        self, log_density: LogDensity, values: Mapping[str, Tensor], params: Tensor
    ) -> Tensor:
        """The log density's vectors, over (particles, dim), from the values of the latent sites."""
        outer = outer_shape()
        parts = [site.free(values[site.name], outer) for site in latents(log_density)]
        return torch.cat([*parts, params.expand(math.prod(outer), -1)], 1)

    def __call__(self, *_args: Any, **_kwargs: Any) -> tuple[LogDensity, Tensor]:
        log_density, made, values = self.log_density(self.rows()), dict[str, Any](), {}
        for site in latents(log_density):
            with site.plates(made):
                values[site.name] = pyro.sample(site.name, _Start(site, log_density))
        x = self.vectors(log_density, values, self.params())
        if poutine.get_mask() is not False:
            total = self._log_densities(log_density, x)
            for site in latents(log_density):
                weight = self.n / len(log_density.likelihood.rows) if site.variable.per_unit else 1
                total = total - weight * site.value(x)[1]
            pyro.factor("cfpp_evidence", total.reshape(outer_shape()))
        return log_density, x

    def compile_now(self) -> None:
        """For a caller that will make many calls. Otherwise the first few are not compiled."""
        self._calls = _CALLS_BEFORE_TRACING
        self.density  # noqa: B018  (it is compiled here, outside any trace of the caller's)

    def _log_densities(self, log_density: LogDensity, vectors: Tensor) -> Tensor:
        self._calls += len(vectors)
        if log_density is self.whole and log_density.dim and self._calls > _CALLS_BEFORE_TRACING:
            return _ThroughDensity.apply(vectors, self)
        with isolated():
            by_choice = torch.stack([log_density.evaluate(x)[0] for x in vectors])
        totals = by_choice.nan_to_num(NEVER, NEVER, NEVER).logsumexp(1)
        return torch.where(totals > NEVER / 2, totals, -torch.inf)
