"""A first run of an unknown model, on made-up values, to see its sites and what they read."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from pyro.distributions import Delta, MaskedMixture
from torch import Tensor
from torch.distributions import constraints, transform_to

from cfpp.errors import ModelError, NoiseError
from cfpp.handlers import sites
from cfpp.handlers.base import joint_shape, template
from cfpp.handlers.sites import Model, Site
from cfpp.noise import Default, Noise
from cfpp.noise.couplings import describe
from cfpp.noise.families import Distribution, limits, unwrap
from cfpp.program import validity
from cfpp.program.dependence import NOTHING, Sources, Tracer
from cfpp.program.execution import Execution
from cfpp.program.variables import Point


@dataclass
class Sighting:
    """One site, as one run found it."""

    name: str
    kind: str
    fn: Distribution
    plates: tuple[Any, ...]
    value: Tensor
    reads: Sources
    after_branch: bool
    obs: Tensor | None = None
    obs_reads: Sources = NOTHING
    support: Any = constraints.real
    moving_support: bool = False
    scaled: bool = False
    masked: bool = False
    spread: bool = False  # it has a column, but nothing in the model gives it a row axis
    finite: bool = True
    noise_shape: tuple[int, ...] = ()
    coupling: str = ""
    noise_problem: str = ""


class Points(dict[str, Point]):
    """The learned parameters met so far. `stored` is what the user's param store holds."""

    def __init__(self, stored: Mapping[str, Point], prefer_stored: bool) -> None:
        super().__init__()
        self.stored, self.prefer_stored = stored, prefer_stored

    def meet(self, site: Site) -> Point:
        name = site["name"]
        if name not in self:
            given = site["args"][1] if len(site["args"]) > 1 else None
            given = given() if callable(given) else given
            module = isinstance(given, torch.nn.Parameter)
            # A PyroModule has just put its parameter in the (scoped) store.
            found = stored_points().get(name) or self.stored.get(name)
            if given is not None and not (
                found and self.prefer_stored and not module and found.initial.shape == given.shape
            ):
                found = Point(given, site["kwargs"]["constraint"], given if module else None)
            if found is None:
                raise ModelError(f"`pyro.param({name!r})` needs an initial value.")
            with torch._C.DisableTorchFunction():
                self[name] = found._replace(initial=found.initial.detach().double().clone())
        return self[name]


def stored_points() -> dict[str, Point]:
    store = pyro.get_param_store()
    rules = store._constraints
    return {name: Point(value.detach(), rules[name], None) for name, value in store.items()}


def _plausible(fn: Distribution, shape: torch.Size, scale: float) -> Tensor:
    """A value in the support, of modest size whatever the prior."""
    support = validity.support(fn)
    if support is constraints.one_hot:
        return torch.eye(shape[-1])[torch.randint(shape[-1], shape[:-1])]
    if support.is_discrete and not support.event_dim:
        low, high = limits(support)
        steps = (torch.rand(shape) * (high - low + 1).clamp(max=4)).floor()
        return steps + torch.where(low.isfinite(), low, 0.0)
    try:
        transform = transform_to(support)
    except NotImplementedError:
        return fn.sample().expand(shape)
    free = transform.inverse_shape(shape) if support.event_dim else shape  # it may import SymPy
    return transform((torch.rand(free) - 0.5) * scale)


def _parameters(thing: Any) -> list[Tensor]:
    if isinstance(thing, torch.distributions.Distribution):
        return _parameters(list(vars(thing).values()))
    if isinstance(thing, list | tuple):
        return [t for part in thing for t in _parameters(part)]
    return [thing] if isinstance(thing, Tensor) else []


def mixed_kinds(name: str) -> ModelError:
    return ModelError(
        f"Site {name!r} is sometimes a point mass and sometimes a density, and the two cannot be "
        "weighed against each other. Use `dist.ZeroInflatedDistribution`, or a Bernoulli site "
        "and a continuous one."
    )


class Survey(Execution):
    def __init__(
        self,
        rows: int | None,
        points: Points,
        noise: Mapping[str, Noise],
        with_column: Collection[str],
        scale: float,
        closed: dict[str, Tensor],
    ) -> None:
        self.tracer = Tracer(rows, closed)
        super().__init__(self.tracer, rows, {})
        self.found, self.noise, self.with_column, self.scale = points, noise, with_column, scale
        self.sites: dict[str, Sighting] = {}
        self.arguments: dict[str, Tensor] = {}
        self.read_by_python = NOTHING  # inside a distribution's own `log_prob`

    def go(self, model: Model, arguments: Mapping[str, Tensor], constants: Any) -> "Survey":
        self.arguments = dict(arguments)
        marked = {name: self.tracer.mark(v, "argument", name) for name, v in arguments.items()}
        self.run(model, {**constants, **marked})
        return self

    def point(self, site: Site) -> Tensor:
        with self.tracer.aside():
            return self.tracer.mark(self.found.meet(site).initial, "param", site["name"])

    def visit(self, site: Site, kind: str) -> None:
        name, tracer = site["name"], self.tracer
        if name in self.sites:
            raise ModelError(
                f"The model has two sites named {name!r}. In a loop, put the step in the name, "
                f'as in f"{name}_{{k}}".'
            )
        escaped, branched = tracer.escaped, bool(tracer.branched)
        plates = tuple(f for f in site["cond_indep_stack"] if f.vectorized)
        with tracer.aside():
            fn = site["fn"]
            if kind == "sample":
                seen = self._sample(site, plates)
            else:
                value = sites.computed(site) if kind == "deterministic" else unwrap(fn).log_factor
                seen = Sighting(name, kind, fn, plates, value, tracer.sources(value), False)
            seen.reads |= escaped | tracer.sources(site["mask"], site["scale"])
            seen.after_branch = branched
            seen.value = seen.value.detach().clone()
            self.sites[name] = seen
            if kind != "factor":
                site["value"] = tracer.mark(seen.value, "site", name)

    def _sample(self, site: Site, plates: tuple[Any, ...]) -> Sighting:
        name, fn, tracer = site["name"], site["fn"], self.tracer
        obs = None if site["value"] is None else torch.as_tensor(site["value"])
        try:
            shape = joint_shape(fn.shape(), () if obs is None else obs.shape)
        except ValueError:
            raise ModelError(
                f"Site {name!r} has shape {tuple(fn.shape())}, but its `obs=` has shape "
                f"{tuple(site['value'].shape)}. Make them agree."
            ) from None
        if isinstance(parts := unwrap(fn), MaskedMixture):
            kinds = {
                isinstance(c, Delta) or c.support.is_discrete
                for c in (parts.component0, parts.component1)
            }
            if len(kinds) > 1:
                raise mixed_kinds(name)
        obs_reads = frozenset(s for s in tracer.sources(obs) if s.origin != "closure")
        if obs is not None and not obs_reads:
            tracer.closed[name] = obs
        rows = self.rows
        spread = bool(rows and name in self.with_column and rows not in shape and not plates)
        shape = torch.Size((rows, *shape)) if spread and rows else shape
        fn = fn.expand(shape[: len(shape) - fn.event_dim])
        # A site hands back its `obs=`, so the model is written for that dtype.
        dtype = template({**site, "value": obs}).dtype
        value = _plausible(fn, shape, self.scale).detach().to(dtype)
        with torch._C.DisableTorchFunction():
            value = value.clone()  # free of the marks that a dependent support leaves
        support = self._fixed_support(fn)
        tracer.escaped = tracer.branched = NOTHING
        density = validity.log_density(fn, value.double())
        self.read_by_python |= tracer.branched
        reads = tracer.sources(density, _parameters(fn)) | tracer.escaped
        seen = Sighting(name, "sample", fn, plates, value, reads, False, obs, obs_reads)
        seen.support, seen.spread = support, spread
        ends = limits(validity.support(fn))
        seen.moving_support = bool(tracer.sources(ends)) or any(e.min() < e.max() for e in ends)
        seen.scaled = isinstance(site["scale"], Tensor) or site["scale"] != 1
        seen.masked = isinstance(sites.mask(site), Tensor)
        seen.finite = bool(density.isfinite().all())
        noise = self.noise.get(name, Default())
        try:
            seen.noise_shape = tuple(noise.shape(fn))
            noise.to_noise(fn, value.double(), torch.zeros(seen.noise_shape))
            seen.coupling = describe(noise, fn)
        except NoiseError as error:
            seen.noise_problem = str(error)
        return seen

    def _fixed_support(self, fn: Distribution) -> Any:
        """The support, less any bound that depends on other variables."""
        support = validity.support(fn)
        if support.event_dim or support is constraints.boolean:
            return support
        low, high = (
            sign * torch.inf if self.tracer.sources(end) else sign * (sign * end).max().item()
            for sign, end in zip((-1, 1), limits(support), strict=True)
        )
        if support.is_discrete:
            return constraints.integer_interval(low, high)
        if isinstance(support, constraints.greater_than):
            return constraints.greater_than(low)
        if high == torch.inf:
            return constraints.real if low == -torch.inf else constraints.greater_than_eq(low)
        return constraints.less_than(high) if low == -torch.inf else constraints.interval(low, high)
