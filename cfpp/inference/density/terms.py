"""One pass of a model over rows with their unknowns filled in, giving each site's log density."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributions import biject_to, constraints

from cfpp.compiling.unbatched import elementwise
from cfpp.errors import NoiseError
from cfpp.handlers import sites
from cfpp.handlers.sites import Site
from cfpp.noise import special
from cfpp.noise.families import Distribution, limits, unwrap
from cfpp.noise.scalar import law
from cfpp.runtime.batcher import Draw, DrawBatcher
from cfpp.runtime.model_run import ModelRun, expression
from cfpp.runtime.tiles import Arrays, Results, Tile
from cfpp.structure import validity
from cfpp.structure.variables import Program, Variable, padded

# Stands in for log(0) where terms are summed over configurations: -inf would give NaN gradients.
# Other terms are added to it, so a total counts as possible only if it is above `NEVER / 2`.
NEVER = -1e30
_FAR = 5.5  # a normal score, with 2e-8 beyond it


# What goes into a pass. Each is a mask over a variable's cells, unless it says otherwise.
Input = Literal[
    "counted",  # their density counts
    "used",  # their mechanism matters
    "free",  # not a mask: unconstrained coordinates
    "is_free",  # they take their value from those coordinates
    "given",  # of a deterministic site: they take the value that is passed in
    "tested",  # they must equal that value, or lie within their bounds
    "bounds",  # not a mask: each cell's lower and upper bound, on a last axis
    "cut",  # they are under the `i`th restriction
    "edges",  # not a mask: the ends of that restriction's segments, on a last axis
    "inside",  # which of those segments are allowed
    "group_weights",  # not a mask: of a site that rows look up, the weight of each part's term
]
# What comes out of a pass, beside "free" coordinates that were drawn forward.
Result = Literal[
    "term",  # a site's log density in each row
    "group_terms",  # with "group_weights", each part's weighted share of that
    "computed",  # what a deterministic site's expression came to
    "comparison",  # `a - b` for the `i`th `a < b` of the run; or if its name is KINK, for a bend
    "far_quantile",  # a value that a count all but never passes
]


KINK = "kink"


class Key(NamedTuple):
    """The key of an array that goes into a pass or comes out. A bare name is a variable's value."""

    what: Input | Result
    name: str
    i: int = 0


def finite_or_impossible(log_density: Tensor) -> Tensor:
    """With minus infinity wherever a log density is near `NEVER`, infinite or NaN."""
    is_possible = (log_density > NEVER / 2) & (log_density < torch.inf)
    return torch.where(is_possible, log_density, -torch.inf)


def bijection(dist: Distribution) -> torch.distributions.Transform:
    """From unconstrained coordinates to the support."""
    support = validity.support(dist)
    return biject_to(constraints.real if support is constraints.real_vector else support)


def free_shape(v: Variable) -> tuple[int, ...]:
    return tuple(biject_to(v.support).inverse_shape(v.shape)) if v.support.event_dim else v.shape


def matches(value: Tensor, wanted: Tensor, bounds: Tensor | None) -> Tensor:
    """Whether a value is the one wanted, up to rounding in a saved table, or is within bounds."""
    close = (value - wanted).abs() <= (1e-6 * (1 + wanted.abs())).clamp(max=0.25)
    if bounds is None:
        return close
    within = (value >= bounds[..., 0]) & (value <= bounds[..., 1])
    return torch.where(bounds[..., 0].isnan(), close, within)


@dataclass(frozen=True)
class Request:
    """What one run of the model should compute: which sites it scores, and what it returns."""

    params: Mapping[str, Tensor]
    active: Collection[str]
    scored: bool = True
    values: Collection[str] = ()  # the variables whose values are wanted
    computed: Collection[str] = ()  # the deterministic sites whose own results are wanted
    comparisons: bool = False  # whether both sides of each `<` are wanted
    kinks: bool = False  # and the like for each bend, as of `relu` or `clamp`
    far_quantiles: Collection[str] = ()  # the counts of which a far upper quantile is wanted
    forward: Collection[str] = ()  # the variables to draw from their mechanisms
    scores: bool = False  # free cells are made from normal scores, and so have no density


def _leading(mask: Tensor, like: Tensor) -> Tensor:
    """A mask over cells, cut or padded to the rank of an array with the same leading axes."""
    while mask.dim() > like.dim():
        mask = mask[..., 0]
    return padded(mask, like.dim())


def _steadied(
    masses: Tensor, dist: Distribution, edges: Tensor, is_inner: Tensor, stand_in: Tensor
) -> Tensor:
    """The log probabilities of segments, as density times width where a small one agrees with it.

    Across a very narrow segment, a difference of CDFs has too few digits left for a gradient.
    """
    is_finite = is_inner[:-1] & is_inner[1:] & (edges[:-1] < edges[1:])
    middles = torch.where(is_finite, (edges[:-1] + edges[1:]) / 2, stand_in)
    widths = torch.where(is_finite, edges[1:] - edges[:-1], 1.0)
    by_density = validity.log_density(dist, middles) + widths.log()
    slack = 1e-5 + 1e-14 * middles.abs() / widths  # the second is what rounding takes from `masses`
    is_narrow = is_finite & (masses < -7) & ((by_density - masses).abs() < slack)
    return torch.where(is_narrow, by_density, masses)


class _Pass:
    """One run of the model for one draw, which collects the results of a `Request`."""

    def __init__(self, request: Request, draw: Draw) -> None:
        self.request, self.draw, self.arrays = request, draw, draw.arrays
        self.results = Results({}, {})

    def run(self) -> Results:
        request, program = self.request, self.draw.program
        values = {k: value for k, value in self.arrays.items() if isinstance(k, str)}
        made = [
            k
            for k in request.active
            if Key("free", k) in self.arrays or Key("cut", k) in self.arrays
        ]
        # An `obs=` argument that is read before its site makes its value is right only next time.
        late = [k for k in made if any(program.reads_early(c, k) for c in program.children[k])]
        for _ in range(1 + len(late)):
            run = ModelRun(self.draw, request.params, values, request.active, self._choose)
            comparisons = run.arithmetic.comparisons = [] if request.comparisons else None
            kinks = run.arithmetic.kinks = [] if request.comparisons and request.kinks else None
            run.execute()
        for name, differences in ("", comparisons), (KINK, kinks):
            for i, difference in enumerate(differences or ()):
                self._comparison(Key("comparison", name, i), difference)
        for name in request.values:
            self.results.put(name, values[name], program.variables[name].per_unit)
        return self.results

    def _comparison(self, key: Key, difference: Tensor) -> None:
        if self.draw.program.rows.one_unit:
            self.results.unit[key] = difference[None]
        elif self.draw.n in difference.shape:
            axis = difference.shape.index(self.draw.n)
            self.results.unit[key] = difference.movedim(axis, 0)

    def _get(self, what: Input, v: Variable, i: int = 0) -> Tensor | None:
        array = self.arrays.get(Key(what, v.name, i))
        return None if array is None else v.to_model(array)

    def _score(self, v: Variable, terms: list[Tensor]) -> None:
        weights = self.arrays.get(Key("group_weights", v.name))
        if self.request.scored and terms and weights is not None:
            count = len(weights)
            parts = [
                t.reshape(count, -1).sum(1) if t.shape[:1] == (count,) else t.sum() / count
                for t in terms
            ]
            weighted = weights * sum(parts[1:], parts[0])
            self.results.shared[Key("group_terms", v.name)] = weighted
            self.results.shared[Key("term", v.name)] = weighted.sum()
        elif self.request.scored and terms:
            rows = [v.by_row(t, self.draw.n) for t in terms]
            sums = [t[:, 0] if t.shape[1] == 1 else t.sum(1) for t in rows]
            total = sum(sums[1:], sums[0])
            joint = v.axis is not None and terms[0].dim() <= v.axis  # one density for all rows
            total = total / self.draw.n if joint else total
            self.results.put(Key("term", v.name), total if v.per_unit else total[0], v.per_unit)

    def _choose(self, v: Variable, site: Site) -> Tensor:
        if v.kind == "sample":
            return self._sample(v, site)
        value = expression(v, site, self.draw.n)
        if v.kind == "factor":
            term, mask = v.to_model(value), sites.mask(site)
            term = term if mask is None else torch.where(torch.as_tensor(mask), term, 0.0)
            self._score(v, [term * site["scale"]])
            return value
        if v.name in self.request.computed:
            self.results.unit[Key("computed", v.name)] = value
        self._score(v, self._tests(v, v.to_model(value)))
        given = self.arrays.get(Key("given", v.name))
        return value if given is None else torch.where(given, self.arrays[v.name], value)

    def _tests(self, v: Variable, value: Tensor) -> list[Tensor]:
        tested = self._get("tested", v)
        if tested is None:
            return []
        fits = matches(value, v.to_model(self.arrays[v.name]), self._get("bounds", v))
        return [torch.where(tested & ~fits, NEVER, 0.0)]

    def _sample(self, v: Variable, site: Site) -> Tensor:
        dist, mask = site["fn"], sites.mask(site)
        value = v.to_model(self.arrays[v.name]) if v.name in self.arrays else None
        free, is_free = self._get("free", v), self._get("is_free", v)
        terms = []
        if self.request.scores and free is not None and is_free is not None and value is not None:
            value = torch.where(is_free, v.noise.to_value(dist, free), value)
        elif free is not None and (is_free is not None or value is None):
            transform = bijection(dist)
            if v.name in self.request.forward:  # here `free` is noise
                drawn = (
                    v.noise.to_value(dist, free) if v.elementwise and not v.noise_problem else None
                )
                free = free if drawn is None else transform.inv(drawn)
                self.results.put(Key("free", v.name), v.rows_first(free), v.per_unit)
            made = transform(free)
            jacobian = transform.log_abs_det_jacobian(free, made)
            if value is not None and is_free is not None:
                is_free = is_free if is_free.shape == made.shape else _leading(is_free, jacobian)
                made = torch.where(_leading(is_free, made), made, value)
                jacobian = torch.where(_leading(is_free, jacobian), jacobian, 0.0)
            value = made
            if validity.support(dist) is not constraints.real:
                terms.append(jacobian)
        assert value is not None
        if v.name in self.request.far_quantiles:
            far = law(unwrap(dist)).quantile(torch.full(value.shape, _FAR)).nan_to_num(0.0)
            self.results.unit[Key("far_quantile", v.name)] = v.rows_first(far)
        i = 0
        while (cells := self._get("cut", v, i)) is not None:
            value, mass = self._restrict(v, dist, value, cells, free, i)
            if mask is not None:
                mass = torch.where(torch.as_tensor(mask), mass, 0.0)
            terms.append(mass * sites.scale(site) if v.scaled else mass)
            i += 1
        if self.request.scored:
            # A site masked as a whole has a value, and so a Jacobian, but no density.
            density = [] if mask is False else self._density(v, site, value, mask)
            self._score(v, density + terms + self._tests(v, value))
        return v.rows_first(value)

    def _density(
        self, v: Variable, site: Site, value: Tensor, mask: Tensor | bool | None
    ) -> list[Tensor]:
        dist = site["fn"]
        counted, used = self._get("counted", v), self._get("used", v)
        if isinstance(mask, Tensor):
            cells = padded(mask, mask.dim() + len(unwrap(dist).event_shape)).expand(value.shape)
            counted = cells if counted is None else counted & cells
            value = torch.where(cells, value, v.to_model(v.filler(self.draw.n)))
        density = validity.log_density(dist, value)
        density = density.expand(value.shape[: value.dim() - len(unwrap(dist).event_shape)])
        density = density * sites.scale(site) if v.scaled else density
        terms = [
            density if counted is None else torch.where(_leading(counted, density), density, 0.0)
        ]
        for ok in validity.parameter_checks(dist):
            if used is not None and ok.shape[: value.dim()] == value.shape[: ok.dim()]:
                ok = ok | ~_leading(used, ok)
            if isinstance(mask, Tensor) and ok.shape == density.shape:
                ok = ok | ~mask
            terms.append(torch.where(ok, 0.0, -torch.inf))
        return terms

    def _restrict(
        self,
        v: Variable,
        dist: Distribution,
        value: Tensor,
        cells: Tensor,
        free: Tensor | None,
        i: int,
    ) -> tuple[Tensor, Tensor]:
        """The probability of the allowed segments, and the value at quantile `free` within them."""
        edges = v.to_model(self.arrays[Key("edges", v.name, i)]).movedim(-1, 0)
        inside = v.to_model(self.arrays[Key("inside", v.name, i)]).movedim(-1, 0)
        try:
            marginal = law(unwrap(dist))
        except NoiseError as error:
            raise NoiseError(f"{v.name!r} cannot be restricted to an interval: {error}.") from None
        low, high = limits(validity.support(dist))
        if v.discrete:
            edges = torch.stack([edges[0].ceil() - 1, edges[1].floor()])
        # An open end is the next float up, which without an atom is the end itself.
        under = edges < low if v.discrete else edges <= low + (0.0 if marginal.below else 1e-300)
        over = edges >= high
        is_inner = cells & ~under & ~over
        edges = torch.where(is_inner, edges, value.detach())
        quick = marginal.score_within
        scores = quick(edges, is_inner) if quick else marginal.score(edges)
        scores = torch.where(under, -torch.inf, torch.where(over, torch.inf, scores))
        masses = elementwise(special.log_between, scores[:-1], scores[1:])
        if marginal.below is None:
            masses = _steadied(masses, dist, edges, is_inner, value.detach())
        masses = torch.where(inside & cells & (masses > NEVER), masses, NEVER)
        total = masses.logsumexp(0)
        if free is not None:
            z, ends = free, scores
            if len(masses) > 1:
                shares, p = (masses - total).exp(), torch.special.ndtr(free).clamp(1e-15, 1 - 1e-15)
                after = shares.cumsum(0)
                chosen = (after - shares < p) & (p <= after)
                within = torch.where(chosen, (p - after + shares) / shares.clamp(min=1e-300), 0.0)
                z = torch.special.ndtri(within.sum(0).clamp(1e-16, 1 - 1e-16))
                ends = torch.stack(
                    [torch.where(chosen, s, 0.0).sum(0) for s in (scores[:-1], scores[1:])]
                )
            usable = cells & (ends[0] < ends[1])
            z = elementwise(
                special.truncated_normal,
                *(torch.where(usable, e, s) for e, s in zip(ends, (-1.0, 1.0), strict=True)),
                z,
            )
            value = torch.where(usable, marginal.quantile(z), value)
        return value, torch.where(cells, total, 0.0)


class Passes:
    """Runs passes over a list of rows, in which a row may come several times or not at all."""

    def __init__(self, program: Program, source: Tensor, n: int) -> None:
        self.program, self.source = program, source
        self._request = Request({}, ())
        self._map = DrawBatcher(program, lambda draw: _Pass(self._request, draw).run())
        self._slots = None
        if not program.rows.can_split() and not torch.equal(source, torch.arange(n)):
            # The model must see the whole table, so repeats go to further copies of it.
            order = source.argsort(stable=True)
            counts = source.bincount(minlength=n)
            # `copy` says which of them each entry of `source` is in, and `slots`, over (copies,
            # rows), which entry fills each row.
            copy = torch.empty_like(source)
            copy[order] = torch.arange(len(source)) - (counts.cumsum(0) - counts)[source[order]]
            slots = torch.zeros(n, dtype=torch.long).index_put((source,), torch.arange(len(source)))
            slots = slots.repeat(int(counts.max()), 1)
            slots[copy, source] = torch.arange(len(source))
            self._slots = slots, copy

    def __call__(
        self, request: Request, unit: Mapping[Hashable, Tensor], shared: Mapping[Hashable, Tensor]
    ) -> Arrays:
        """Results over (draws, rows, ...), or (draws, ...) for shared sites."""
        self._request = request
        d = max((len(a) for a in (*unit.values(), *shared.values())), default=1)
        if self._slots is None:
            rows = torch.arange(len(self.source))[None]
            by_unit, by_draw = self._map(Tile(torch.arange(d), rows, unit, shared))
            return by_unit | by_draw
        slots, copy = self._slots
        copies, n = slots.shape
        unit = {k: a.expand(d, *a.shape[1:])[:, slots].flatten(0, 1) for k, a in unit.items()}
        shared = {
            k: a if len(a) == 1 else a.repeat_interleave(copies, 0) for k, a in shared.items()
        }
        by_unit, by_draw = self._map(
            Tile(torch.arange(d * copies), torch.arange(n)[None], unit, shared)
        )
        by_unit = {k: a.unflatten(0, (d, copies))[:, copy, self.source] for k, a in by_unit.items()}
        return by_unit | {k: a[::copies] for k, a in by_draw.items()}
