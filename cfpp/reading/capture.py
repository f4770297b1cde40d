"""A first run of an unknown model, on made-up values, to see its sites and what they read."""

import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from pyro.distributions import Delta, MaskedMixture
from pyro.nn import PyroModule
from torch import Tensor
from torch.distributions import constraints, transform_to

from cfpp.errors import ModelError, NoiseError, listing
from cfpp.handlers import sites
from cfpp.handlers.base import joint_shape, template
from cfpp.handlers.hints import NO_HINTS, ROUGH_INTEGRAL, Hints, hints_of
from cfpp.handlers.sites import Site
from cfpp.noise import Default, Noise
from cfpp.noise.couplings import describe
from cfpp.noise.families import Distribution, is_self_contained, limits, unwrap, with_own_tensors
from cfpp.noise.means import mean_of
from cfpp.reading.tracer import Escape, Tracer
from cfpp.runtime.arithmetic import tensors_in
from cfpp.runtime.execution import Execution
from cfpp.runtime.text_comparisons import comparing_text
from cfpp.structure import validity
from cfpp.structure.operators import NOTHING, Node, Source, Sources, current_place
from cfpp.structure.rows import SiteNodes
from cfpp.structure.spec import Spec
from cfpp.structure.variables import Param

_COVARIANCES = {"_unbroadcasted_scale_tril", "scale_tril", "cov_factor", "cov_diag"}


@dataclass
class SiteRecord:
    """One site, as one capture found it."""

    name: str
    kind: str
    fn: Distribution
    plates: tuple[Any, ...]
    value: Tensor
    nodes: SiteNodes
    inputs: list[Node]  # everything that its mechanism is made from
    escapes_before: int = 0  # how many values had left torch when the model reached it
    escapes_inside: Sequence[Escape] = ()  # those that its distribution's own code read
    obs: Tensor | None = None
    obs_node: Node | None = None
    argument: str | None = None  # the one that is its `obs=`
    attribute: str = ""  # if it is a `PyroSample`, whether of a "distribution" or of a "method"
    support: Any = constraints.real
    moving_support: bool = False
    support_from: Sources = NOTHING
    scaled: bool = False
    scale: Node | None = None  # from `poutine.scale`, if that is given a tensor
    masked: bool = False
    has_mean: bool = False
    spread: bool = False  # it has a column, but nothing in the model gives it a row axis
    finite: bool = True
    noise_shape: tuple[int, ...] = ()
    coupling: str = ""
    noise_problem: str = ""
    hints: Hints = NO_HINTS


class Params(dict[str, Param]):
    """The learned parameters met so far. `stored` is what the user's param store holds."""

    def __init__(self, stored: Mapping[str, Param], prefer_stored: bool) -> None:
        super().__init__()
        self.stored, self.prefer_stored = stored, prefer_stored

    def meet(self, site: Site) -> Param:
        name = site["name"]
        if name not in self:
            given = site["args"][1] if len(site["args"]) > 1 else None
            given = given() if callable(given) else given
            module = isinstance(given, torch.nn.Parameter)
            # A PyroModule has just put its parameter in the (scoped) store.
            param = stored_params().get(name) or self.stored.get(name)
            if given is not None and not (
                param and self.prefer_stored and not module and param.initial.shape == given.shape
            ):
                param = Param(given, site["kwargs"]["constraint"], given if module else None)
            if param is None:
                raise ModelError(f"`pyro.param({name!r})` needs an initial value.")
            with torch._C.DisableTorchFunction():
                self[name] = param._replace(initial=param.initial.detach().double().clone())
        return self[name]


def stored_params() -> dict[str, Param]:
    store = pyro.get_param_store()
    rules = store._constraints
    return {name: Param(value.detach(), rules[name], None) for name, value in store.items()}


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


def _kind_of_attribute() -> str:
    """See `SiteRecord.attribute`. Pyro's message does not say, so this looks at who sent it."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is PyroModule.__getattr__.__code__:
            module, name = frame.f_locals["self"], frame.f_locals["name"]
            return "distribution" if hasattr(module._pyro_samples[name], "sample") else "method"
        if not frame.f_globals.get("__name__", "").startswith(("cfpp.", "pyro.")):
            break
    return ""


def _parameters(thing: Any) -> list[Tensor]:
    if isinstance(thing, torch.distributions.Distribution):
        return _parameters(list(vars(thing).values()))
    if isinstance(thing, list | tuple):
        return [t for part in thing for t in _parameters(part)]
    return [thing] if isinstance(thing, Tensor) else []


def hidden_randomness(name: str, cause: str = "") -> ModelError:
    return ModelError(
        f"Site {name!r} changes from one run to the next, so the model draws random numbers that "
        f"cfpp cannot replay{f': {cause}' if cause else ''}. Draw them with `pyro.sample`, and put "
        "modules with dropout in `.eval()` mode."
    )


def mixed_kinds(name: str) -> ModelError:
    return ModelError(
        f"Site {name!r} is sometimes a point mass and sometimes a density, and the two cannot be "
        "weighed against each other. Use `dist.ZeroInflatedDistribution`, or a Bernoulli site "
        "and a continuous one."
    )


def _refuse_mixed_mixture(name: str, fn: Distribution) -> None:
    """Refuse a `MaskedMixture` of a point mass and a density."""
    if isinstance(mixture := unwrap(fn), MaskedMixture):
        components = mixture.component0, mixture.component1
        first, second = (isinstance(c, Delta) or c.support.is_discrete for c in components)
        if first != second:
            raise mixed_kinds(name)


def _shape_with_obs(site: Site, obs: Tensor | None) -> torch.Size:
    """The shape to which a site's distribution and its `obs=` broadcast."""
    shape = site["fn"].shape()
    try:
        return joint_shape(shape, () if obs is None else obs.shape)
    except ValueError:
        raise ModelError(
            f"Site {site['name']!r} has shape {tuple(shape)}, but its `obs=` has shape "
            f"{tuple(site['value'].shape)}. Make them agree. A site of a group takes its data from "
            "the column of its own name, with no `obs=`."
        ) from None


class Capture(Execution):
    """One run of the model on made-up values, which records its sites and its operators."""

    def __init__(
        self,
        rows: int | None,
        params: Params,
        noise: Mapping[str, Noise],
        with_column: Collection[str],
        scale: float,
        closed: dict[str, Tensor],
        familiar: set[object],
    ) -> None:
        """`scale` is the size of the made-up values. See `Recorder` for `closed` and `familiar`."""
        self.tracer = Tracer(rows, familiar, closed)
        super().__init__(self.tracer, rows, {})
        self.params_met = params
        self.noise = noise
        self.with_column = with_column
        self.scale = scale
        self.sites: dict[str, SiteRecord] = {}
        self.arguments: dict[str, Tensor] = {}
        self.returns_more = False  # the model returns a value that is none of its variables
        self.integrates = False  # it calls `terms.integrate`
        self.plate_sizes: set[str] = set()  # the arguments that are the size of a plate
        self.covariances: list[Node] = []  # of distributions over all the rows
        self._closed, self._passed = closed, dict[str, Tensor]()

    @property
    def is_read_by_python(self) -> bool:
        """Whether the user's code took any value out of torch."""
        inside = (escape for record in self.sites.values() for escape in record.escapes_inside)
        return bool(self.tracer.escapes) or not all(escape.in_library for escape in inside)

    def execute(self, spec: Spec, arguments: Mapping[str, Tensor], constants: Any) -> "Capture":
        self.arguments = dict(arguments)
        self._passed = {name: self._argument(name, early=True) for name in arguments}
        with comparing_text(self._refuse_text):
            returned = tensors_in(self.run(spec.call, {**constants, **self._passed}))
        nodes = map(self.tracer.node, returned)
        self.returns_more = any(node.sources and node.operator != "variable" for node in nodes)
        return self

    def _refuse_text(self, tensor: Tensor, text: str) -> None:
        if names := sorted({source.name for source in self.tracer.sources(tensor)}):
            raise ModelError(
                f"The model compares {listing(names)} with the text {text!r}, but it gets labels "
                "as their codes: 0, 1 and so on, in sorted order or in that of a "
                "`pd.Categorical`. Compare with the code, or add a 0/1 column to the table."
            )

    def sites_observing(self, argument: str) -> list[str]:
        """The sites whose `obs=` is this argument."""
        return [name for name, record in self.sites.items() if record.argument == argument]

    def argument_that_is(self, tensor: Tensor) -> str | None:
        return next((name for name, passed in self._passed.items() if passed is tensor), None)

    def _argument(self, name: str, early: bool) -> Tensor:
        value = self.arguments[name]
        has_columns = value.dim() == 1 + (self.rows is not None)
        source = Source("argument", name)
        return self.tracer.variable(value, source, early=early, has_columns=has_columns)

    def param(self, site: Site) -> Tensor:
        with self.tracer.aside():
            return self.tracer.variable(
                self.params_met.meet(site).initial, Source("param", site["name"])
            )

    def _pyro_flaws(self, msg: Site) -> None:
        self.integrates |= msg["args"][0] == ROUGH_INTEGRAL

    def _pyro_sample(self, msg: Site) -> None:
        if sites.kind(msg) == "plate" and (name := self.argument_that_is(msg["fn"].size)):
            self.plate_sizes.add(name)
        super()._pyro_sample(msg)

    def has_density(self, site: Site) -> bool:
        delta = unwrap(site["fn"])
        if not isinstance(delta, Delta) or sites.mask(site) is False:
            return False
        with self.tracer.aside():
            return bool(self.tracer.sources(delta.log_density) or delta.log_density.any())

    def visit(self, site: Site, kind: str) -> None:
        name, tracer = site["name"], self.tracer
        if name in self.sites:
            raise ModelError(
                f"The model has two sites named {name!r}. In a loop, put the step in the name, "
                f'as in f"{name}_{{k}}".'
            )
        fn, plates = site["fn"], tuple(f for f in site["cond_indep_stack"] if f.vectorized)
        tracer.sources(_parameters(fn), site["value"])  # any of unknown origin are the model's
        tracer.collect_escapes()
        escapes_before = len(tracer.escapes)
        with tracer.aside() as escapes:
            if kind == "sample":
                record = self._sample(site, plates, escapes)
            else:
                record = self._expression(site, kind, plates)
            record.escapes_before, record.attribute = escapes_before, _kind_of_attribute()
            record.hints = hints_of(site)
            if isinstance(site["scale"], Tensor):
                record.scale = tracer.node(site["scale"])
            record.scaled = kind == "sample" and (record.scale is not None or site["scale"] != 1)
            record.inputs += [tracer.node(t) for t in tensors_in((site["mask"], site["scale"]))]
            for source in (s for node in record.inputs for s in node.sources):
                if source.origin == "random":
                    raise hidden_randomness(name, source.name)
            self.sites[name] = record
            if kind != "factor":
                about = {"expression": record.nodes.mechanism} if kind == "deterministic" else {}
                site["value"] = tracer.variable(record.value, Source("site", name), **about)
            record.argument = self._carrier(record)
        if record.argument:  # from here on it follows its site, as in `ModelRun`
            passed = self._passed[record.argument]
            tracer.substitutes[id(passed)] = passed, self._argument(record.argument, early=False)

    def _carrier(self, record: SiteRecord) -> str | None:
        """The argument that is a site's `obs=`, give or take a cast or a reshape."""
        sources = record.obs_node.sources if record.obs_node else NOTHING
        sources = frozenset(source for source in sources if source.origin != "closure")
        if record.obs is None or len(sources) != 1 or min(sources).origin != "argument":
            return None
        name, obs = min(sources).name, record.obs.double()
        if self.rows in obs.shape:
            obs = obs.movedim(obs.shape.index(self.rows), 0)
        return name if torch.equal(obs.flatten(), self.arguments[name].double().flatten()) else None

    def _nodes(self, site: Site, terms: Tensor) -> SiteNodes:
        """`terms` are log densities, over the batch of the site's distribution."""
        mask, weight = sites.mask(site), sites.scale(site)
        terms = torch.where(mask, terms, 0.0) if isinstance(mask, Tensor) else terms
        weighted = self.tracer.node(terms * weight) if isinstance(weight, Tensor) else None
        return SiteNodes(self.tracer.node(terms), weighted)

    def _expression(self, site: Site, kind: str, plates: tuple[Any, ...]) -> SiteRecord:
        fn = site["fn"]
        value = sites.computed(site) if kind == "deterministic" else unwrap(fn).log_factor
        nodes = (
            self._nodes(site, value)
            if kind == "factor"
            else SiteNodes(self.tracer.node(value), None)
        )
        return SiteRecord(
            site["name"], kind, fn, plates, value.detach().clone(), nodes, [nodes.mechanism]
        )

    def _sample(self, site: Site, plates: tuple[Any, ...], escapes: list[Escape]) -> SiteRecord:
        """Give a sample site a made-up value, and record the operators of its log density."""
        name, fn, tracer = site["name"], site["fn"], self.tracer
        obs = None if site["value"] is None else torch.as_tensor(site["value"])
        shape = _shape_with_obs(site, obs)
        _refuse_mixed_mixture(name, fn)
        obs_node = None if obs is None else self._observation(site, obs)

        rows = self.rows
        spread = bool(rows and name in self.with_column and rows not in shape and not plates)
        shape = torch.Size((rows, *shape)) if spread and rows else shape
        batch = shape[: len(shape) - fn.event_dim]
        fn = fn if fn.batch_shape == batch else fn.expand(batch)  # Pyro's `LKJ` cannot expand
        # A site hands back its `obs=`, so the model is written for that dtype.
        dtype = template({**site, "value": obs}).dtype
        with self._unrecorded(fn) as apart:
            value = _plausible(apart, shape, self.scale).detach().to(dtype)
        value = tracer.variable(value, Source("site", name))

        tracer.collect_escapes()
        escapes.clear()  # those so far were cfpp's own
        tracer.recorder.site_place = current_place()
        density = validity.log_density(fn, value.double())
        tracer.collect_escapes()
        tracer.recorder.site_place = None
        nodes = self._nodes(site, density)
        inputs = [nodes.mechanism, *map(tracer.node, _parameters(fn))]
        tracer.collect_escapes()

        record = SiteRecord(
            name, "sample", fn, plates, value, nodes, inputs, obs=obs, obs_node=obs_node
        )
        record.escapes_inside, record.spread = list(escapes), spread
        self._note_support(record)
        record.masked = isinstance(sites.mask(site), Tensor)
        if self.rows in unwrap(fn).event_shape:
            covariances = [part for key, part in vars(unwrap(fn)).items() if key in _COVARIANCES]
            self.covariances += map(tracer.node, covariances)
        with self._unrecorded(fn) as apart:
            record.has_mean = mean_of(apart) is not None
            record.finite = bool(density.isfinite().all())
            self._note_coupling(record, apart)
        return record

    def _observation(self, site: Site, obs: Tensor) -> Node:
        """The node of a site's `obs=`. Data that no argument carries is noted as a closure."""
        name, tracer = site["name"], self.tracer
        node = tracer.node(obs)
        if all(source.origin == "closure" for source in tracer.sources(obs)):
            self._closed[name] = site["value"] if isinstance(site["value"], Tensor) else obs
            tracer.node(self._closed[name]).sources |= {Source("closure", name)}
        return node

    def _note_support(self, record: SiteRecord) -> None:
        record.support = self._fixed_support(record.fn)
        ends = limits(validity.support(record.fn))
        record.support_from = frozenset(s for s in self.tracer.sources(ends) if s.origin != "early")
        record.moving_support = bool(record.support_from) or any(e.min() < e.max() for e in ends)

    def _note_coupling(self, record: SiteRecord, fn: Distribution) -> None:
        """Try the site's coupling once. If it fails, only questions that need it are refused."""
        noise = self.noise.get(record.name, Default())
        try:
            record.noise_shape = tuple(noise.shape(fn))
            noise.to_noise(fn, record.value.double(), torch.zeros(record.noise_shape))
            record.coupling = describe(noise, fn)
        except NoiseError as error:
            record.noise_problem = str(error)

    @contextmanager
    def _unrecorded(self, fn: Distribution) -> Iterator[Distribution]:
        """For cfpp's own work on a distribution, which is much quicker if nothing watches it.

        It gets a copy, so that what the distribution caches meanwhile never reaches the model.
        """
        if not is_self_contained(fn):  # it may run the user's modules, which need `Arithmetic`
            yield fn
            return
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            yield with_own_tensors(fn)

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
