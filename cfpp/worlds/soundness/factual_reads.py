"""Refusing interventions under which a factual value would still reach a mechanism."""

from collections.abc import Collection, Sequence

from cfpp.errors import QueryError, listing
from cfpp.structure.operators import NOTHING, Source
from cfpp.structure.variables import Program, Target, Variable
from cfpp.worlds.intervention import Factual, Intervention


def _sources(target: Target) -> set[Source]:
    v = target.variable
    columns = range(v.shape[0]) if len(v.shape) == 1 else [None]
    chosen = columns if target.column is None else [target.column]
    return {Source("argument", v.argument or "", column) for column in chosen}


def copies(program: Program, site: Variable) -> set[Source]:
    """The arguments that hold a site's factual value, or its raw form, and do not follow it."""
    holders = set(site.observed_from or ())
    for column in site.columns:
        sharing = (t for t in program.targets(column) if column in t.variable.columns)
        holders.update(*(_sources(t) for t in sharing if t.variable.kind == "argument"))
    if site.observed_from == NOTHING:
        return holders | {Source("closure", site.name)}
    if not holders:
        return holders
    # What its causes read is a covariate, as `baseline` is in `obs=y - baseline`. But in a series,
    # `obs=y[:, 1:]`, what the site itself reads of `y` is its own past.
    causes = program.ancestors([site.name]) - ({site.name} if site.example.numel() > 1 else set())
    upstream = {s for k in causes for s in program.variables[k].reads}
    outcomes = {s.name for s in holders - site.reads} or {s.name for s in holders}
    kept = {s for s in holders - upstream if s.name in outcomes} or holders
    return {s for s in kept if not program.carried[s.name].is_site}


def stale(
    program: Program, reached: Collection[str], interventions: Sequence[Intervention] = ()
) -> dict[Source, str]:
    """Each argument that is out of date once these sites have changed, with its site."""
    set_too = {
        s for one in interventions if not one.target.variable.is_site for s in _sources(one.target)
    }
    sites = (program.variables[name] for name in reached if program.variables[name].is_site)
    return {s: site.name for site in sites for s in copies(program, site) - set_too}


def check_reached(
    program: Program, reached: Collection[str], interventions: Sequence[Intervention] = ()
) -> None:
    outdated = stale(program, reached, interventions)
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
            series = (
                ", and for its own past use `cfpp.lag`, with `SCM(model, unit=..., time=...)`"
                if v.name == outdated[source]
                else ""
            )
            raise QueryError(
                f"Site {outdated[source]!r} would change, but {v.name!r} reads its factual value "
                f"through {route}. In the model, use the value that "
                f"`pyro.sample({outdated[source]!r}, ...)` returns instead{series}."
            )


def _check_covariance(program: Program, interventions: Sequence[Intervention]) -> None:
    """A Gaussian process over the rows has noise for each row, and none for the function.

    With that noise held, a change of its inputs does not move along one fixed function.
    """
    if not (program.rows.interfere and program.covariance_of_rows):
        return
    moved = [s for s in interventions if not isinstance(s.value, Factual)]
    reached = program.descendants(s.target.variable.name for s in moved)
    changed = {source for s in moved for source in _sources(s.target)}
    for v in (program.variables[name] for name in reached if program.variables[name].is_site):
        changed |= {Source("site", v.name), *_sources(Target(v))}
    if inputs := changed & program.covariance_of_rows:
        raise QueryError(
            f"This intervention changes {listing(sorted({s.name for s in inputs}))}, and so the "
            "covariance of one distribution over all the rows, as in a Gaussian process. That form "
            "does not say what the function is at other inputs. Write the function out, as basis "
            "functions with shared weights (`basis(x) @ weights`), and give each row its own noise."
        )


def _behind_factual_reads(program: Program) -> set[str]:
    """The variables that reach a factor, or a site whose factual value a mechanism reads."""
    if "behind factual reads" not in program.findings:
        sites = [v for v in program.variables.values() if v.is_site]
        read = {source for v in program.variables.values() for source in v.reads}
        unsound = (v.name for v in sites if v.kind == "factor" or copies(program, v) & read)
        program.findings["behind factual reads"] = program.ancestors(unsound)
    return program.findings["behind factual reads"]


def check_sound(program: Program, interventions: Sequence[Intervention]) -> None:
    _check_covariance(program, interventions)
    names = {s.target.variable.name for s in interventions}
    if not names.isdisjoint(_behind_factual_reads(program)):
        check_reached(program, program.descendants(names), interventions)
    of_arguments = [s for s in interventions if s.target.variable.argument]
    if not of_arguments:
        return
    for site in program.variables.values():
        if not (site.is_site and site.observed_from) or site.name in names:
            continue
        holders = copies(program, site)
        for intervention in of_arguments:
            if holders & _sources(intervention.target):
                raise QueryError(
                    f"The argument {intervention.name!r} only supplies the observations of site "
                    f"{site.name!r}. Intervene on that site, on its own scale."
                )


def check_readable(
    program: Program,
    target: Target,
    reached: Collection[str],
    interventions: Sequence[Intervention],
) -> None:
    if target.variable.kind != "argument":
        return
    outdated = stale(program, reached, interventions)
    source = next((source for source in _sources(target) if source in outdated), None)
    if source is not None:
        raise QueryError(
            f"The argument {source.name!r} holds the factual data of site {outdated[source]!r}, "
            f"which differs in this world. Read {outdated[source]!r} instead."
        )
