"""Refusing interventions under which a factual value would still reach a mechanism."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from cfpp.errors import QueryError
from cfpp.program.dependence import NOTHING, Source
from cfpp.program.evidence import Evidence
from cfpp.program.facts import Facts
from cfpp.program.settings import Factual, Setting
from cfpp.program.variables import Program, Target, Variable


def _sources(target: Target) -> set[Source]:
    v = target.variable
    columns = range(v.shape[0]) if len(v.shape) == 1 else [None]
    chosen = columns if target.column is None else [target.column]
    return {Source("argument", v.argument or "", column) for column in chosen}


def copies(program: Program, site: Variable) -> set[Source]:
    """The arguments that hold a site's factual value, or its raw form, and do not follow it."""
    found = set(site.observed_from or ())
    for column in site.columns:
        sharing = (t for t in program.targets(column) if column in t.variable.columns)
        found.update(*(_sources(t) for t in sharing if t.variable.kind == "argument"))
    if site.observed_from == NOTHING:
        return found | {Source("closure", site.name)}
    if not found:
        return found
    # What its causes read is a covariate, as `baseline` is in `obs=y - baseline`. But in a series,
    # `obs=y[:, 1:]`, what the site itself reads of `y` is its own past.
    causes = program.ancestors([site.name]) - ({site.name} if site.example.numel() > 1 else set())
    upstream = {s for k in causes for s in program.variables[k].reads}
    outcomes = {s.name for s in found - site.reads} or {s.name for s in found}
    kept = {s for s in found - upstream if s.name in outcomes} or found
    return {s for s in kept if not program.carried[s.name].is_site}


def stale(
    program: Program, reached: Collection[str], settings: Sequence[Setting] = ()
) -> dict[Source, str]:
    """Each argument that is out of date once these sites have changed, with its site."""
    set_too = {
        s for one in settings if not one.target.variable.is_site for s in _sources(one.target)
    }
    sites = (program.variables[name] for name in reached if program.variables[name].is_site)
    return {s: site.name for site in sites for s in copies(program, site) - set_too}


def check_reached(
    program: Program, reached: Collection[str], settings: Sequence[Setting] = ()
) -> None:
    outdated = stale(program, reached, settings)
    for v in program.variables.values():
        if v.kind == "factor" and v.name in reached:
            raise QueryError(
                f"The factor {v.name!r} would change, but a factor is not a mechanism, so there is "
                "nothing to replay. Write what it scores as a `pyro.sample` site."
            )
        for source in v.reads & outdated.keys():
            route = (
                f"the argument {source.name!r}"
                if source.origin == "argument"
                else "an array outside the model"
            )
            series = ", and give each step of a series its own site" * (v.name == outdated[source])
            raise QueryError(
                f"Site {outdated[source]!r} would change, but {v.name!r} reads its factual value "
                f"through {route}. In the model, use the value that "
                f"`pyro.sample({outdated[source]!r}, ...)` returns instead{series}."
            )


def check_sound(program: Program, settings: Sequence[Setting]) -> None:
    names = {s.target.variable.name for s in settings}
    check_reached(program, program.descendants(names), settings)
    for site in (v for v in program.variables.values() if v.is_site and v.name not in names):
        own = copies(program, site) if site.observed_from else set()
        for setting in (s for s in settings if own & _sources(s.target)):
            raise QueryError(
                f"The argument {setting.name!r} only supplies the observations of site "
                f"{site.name!r}. Intervene on that site, on its own scale."
            )


def check_readable(
    program: Program, target: Target, reached: Collection[str], settings: Sequence[Setting]
) -> None:
    outdated = stale(program, reached, settings) if target.variable.kind == "argument" else {}
    for source in outdated.keys() & _sources(target):
        raise QueryError(
            f"The argument {source.name!r} holds the factual data of site {outdated[source]!r}, "
            f"which differs in this world. Read {outdated[source]!r} instead."
        )


def _columns(program: Program, evidence: Evidence) -> Iterator[tuple[Target, str, np.ndarray]]:
    rows = np.unique(np.linspace(0, len(evidence.units) - 1, 2000).astype(int))
    for name, values in evidence.values.items():
        v = program.variables[name]
        if v.per_unit and len(v.shape) < 2 and v.example.numel() <= 200:
            for i in range(v.shape[0]) if v.shape else [None]:
                named = len(v.columns) == v.example.numel()
                label = v.columns[i or 0] if named else name if i is None else f"{name}[:, {i}]"
                yield Target(v, i), label, Target(v, i).select(values).cpu().numpy()[rows]


def _suspects(made: np.ndarray, a: np.ndarray, others: np.ndarray) -> np.ndarray:
    """A quick look at a few rows, for the `others` whose product with `a` may be in `made`."""
    some = np.linspace(0, len(a) - 1, min(len(a), 24)).astype(int)
    a, others = a[some], others[:, some]
    terms = np.stack(np.broadcast_arrays(1.0, a, others, a * others), 2)
    basis = np.linalg.qr(np.nan_to_num(terms))[0]
    misses = np.abs(made[some] - basis @ (basis.swapaxes(1, 2) @ made[some])).max(1)
    return np.flatnonzero((misses <= 1e-3 * made.std(0)).any(1) | np.isnan(terms).any((1, 2)))


def _is_product(made: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Which columns of `made` are a * b, also after centring or scaling any of the three."""
    rows = ~np.isnan(a + b)
    if not rows.all():
        made, a, b = made[rows], a[rows], b[rows]
    nothing = np.zeros(made.shape[1], dtype=bool)
    if len(a) < 3 or a.min() == a.max() or b.min() == b.max():
        return nothing
    spread = made.std(0)
    product = np.abs(made - (a * b)[:, None]).max(0) <= 1e-4 * spread
    a, b = (a - a.mean()) / a.std(), (b - b.mean()) / b.std()
    terms = np.stack([np.ones_like(a), a, b, a * b], 1)

    def fits(design: np.ndarray) -> np.ndarray:
        return np.abs(made - design @ np.linalg.lstsq(design, made)[0]).max(0) <= 1e-4 * spread

    levels = np.array([len(np.unique(column)) for column in made.T])
    # With few rows or few levels, a column can fit by chance.
    evident = (fits(terms) & ((levels > 5) | (len(a) >= 30))) | (
        product & ((levels > 2) | (len(a) >= 12))
    )
    return evident & (spread > 0) & ~fits(terms[:, :3])


def check_products(facts: Facts, settings: Sequence[Setting]) -> None:
    """Arguments do not respond to one another, so a square or an interaction would go stale."""
    program = facts.program

    def among(target: Target, chosen: Sequence[Setting]) -> bool:
        same = (s.target for s in chosen if s.target.variable is target.variable)
        return any(t.column in (None, target.column) for t in same)

    moved = [s for s in settings if not isinstance(s.value, Factual)]
    reached = program.descendants(s.target.variable.name for s in moved)
    for evidence in filter(None, (facts.fitted, facts.evidence)):
        columns = list(_columns(program, evidence))
        left = [
            c for c in columns if c[0].variable.kind == "argument" and not among(c[0], settings)
        ]
        left = [c for c in left if program.children[c[0].variable.name]]
        changed = [
            c
            for c in columns
            if among(c[0], moved)
            or (
                c[0].variable.is_site
                and c[0].variable.name in reached
                and not among(c[0], settings)
            )
        ]
        if not (left and changed):
            continue
        made = np.stack([values for _, _, values in left], 1)
        # In a long series, looking at every pair of steps would cost more than the answer.
        thirds = [c for c in columns if len(columns) <= 60 or c[0].variable.kind == "argument"]
        table = np.stack([values for _, _, values in thirds])
        pairs = (
            (one, (one, *thirds)[i])
            for one in changed
            for i in _suspects(made, one[2], np.vstack([one[2], table]))
        )
        for (_, name, a), (_, other, b) in pairs:
            for i in np.flatnonzero(_is_product(made, a, b)):
                form = "the square of" if other == name else f"{other!r} times"
                raise QueryError(
                    f"The column {left[i][1]!r} is {form} {name!r}, and would keep its factual "
                    f"value while {name!r} changes. Compute it inside the model, or set it in "
                    "the same `do`."
                )
