"""Refusing interventions that would leave a precomputed column out of date.

Arguments do not respond to one another. If the table has `log(dose)` beside `dose`, then setting
`dose` alone gives a world that cannot exist, and an effect that is wrong.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from cfpp.data.derived import lags
from cfpp.data.derived.column import Column
from cfpp.data.derived.search import Derivation, Direction, derivations, evident_among
from cfpp.data.derived.summaries import summaries
from cfpp.errors import QueryError, listing
from cfpp.structure.evidence import Evidence
from cfpp.structure.variables import Program, Target, Variable
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.intervention import Factual, Intervention, InterventionKind, set_outright


class StaleColumnError(QueryError):
    """A column would be left out of date. `finding` is the first part of the message."""

    finding = ""


class _Entry(NamedTuple):
    """One column of the evidence: the part of a variable that it is, and the name to set it by."""

    target: Target
    name: str
    column: Column


def _entries(program: Program, evidence: Evidence) -> list[_Entry]:
    entries = []
    for name, values in evidence.values.items():
        v = program.variables[name]
        if not v.per_unit or name in program.spec.lag_arguments:
            continue
        table = values.reshape(len(values), -1).cpu().numpy().T
        for i, cells in enumerate(table):
            target = Target(v, i if v.shape else None)
            if not v.shape:
                label = v.columns[0] if v.columns and not v.is_site else name
            else:
                label = v.columns[i] if len(v.columns) == len(table) else f"{name}[:, {i}]"
            is_label = bool(target.labels) or target.column in v.lookups or (v.classes or 0) > 2
            entries.append(_Entry(target, label, Column(cells, is_label)))
    return entries


def is_read(program: Program, target: Target, by: Collection[str]) -> bool:
    """Whether the mechanism of any of these sites reads this column of an argument."""
    v = target.variable
    children = (program.variables[name] for name in program.children[v.name] if name in by)
    readers = [child for child in children if not child.is_given]
    if program.branched or len(v.shape) != 1:
        return bool(readers)
    return any(("argument", v.argument, target.column) in site.reads for site in readers)


def _arguments_read(program: Program, entries: Sequence[_Entry], by: Collection[str]) -> list[int]:
    return [
        i
        for i, entry in enumerate(entries)
        if entry.target.variable.is_given and is_read(program, entry.target, by)
    ]


def _by_unread(
    evidence: Evidence, entries: Sequence[_Entry], suspects: Sequence[int], sources: Sequence[int]
) -> list[tuple[int, int, str]]:
    """Each derived column with its source, by position, and the name of its unread input."""
    places = {entry.name: i for i, entry in enumerate(entries)}
    saved = [
        (places[column], places[source], name) for column, source, name in evidence.unread.shown
    ]
    searched = evidence.unread.derivations([entry.column for entry in entries], suspects, sources)
    return [(i, j, name) for i, j, name in (*saved, *searched) if i in suspects and j in sources]


class _StaleColumnSearch:
    """Holds one table's columns, and what an intervention does to each."""

    def __init__(
        self, program: Program, evidence: Evidence, interventions: Sequence[Intervention]
    ) -> None:
        self.program, self.evidence = program, evidence
        self.entries = _entries(program, evidence)
        by_part = {(s.target.variable.name, s.target.column): s for s in interventions}
        self.interventions = [
            by_part.get((target.variable.name, target.column))
            or by_part.get((target.variable.name, None))
            for target, _, _ in self.entries
        ]
        moved = (s.target.variable.name for s in interventions if not isinstance(s.value, Factual))
        replaced = set_outright(interventions)
        self.reached = program.descendants(moved, cut=replaced)
        read = _arguments_read(program, self.entries, program.variables.keys() - replaced)
        # Positions among the entries: those that change, and the arguments that are read.
        self.sources = tuple(i for i in range(len(self.entries)) if self._changes(i))
        self.left_as_they_were = tuple(i for i in read if not self.interventions[i])
        self.given_values = tuple(i for i in read if self.interventions[i])

    def _changes(self, i: int) -> bool:
        intervention, v = self.interventions[i], self.entries[i].target.variable
        if intervention:
            return not isinstance(intervention.value, Factual)
        return v.is_site and v.name in self.reached

    def _search(self, suspects: tuple[int, ...]) -> list[Derivation]:
        known, question = self.evidence.findings, ("read", suspects, self.sources)
        if question not in known:
            columns = [entry.column for entry in self.entries]
            known[question] = derivations(columns, suspects, self.sources, self.evidence.keys)
            if timeline := self.evidence.timeline:
                pairs = summaries(columns, suspects, self.sources, timeline.units.cpu().numpy())
                known[question] += [Derivation(i, j, "lag") for i, j in pairs]
        return known[question]

    def stale(self) -> list[Derivation]:
        """The derived columns that the model would go on reading at their factual values."""
        stale = self._search(self.left_as_they_were)
        stale = [d for d in stale if not self._model_reverses(d)]
        if not stale:
            return []
        # With t, x and tx = t * x, the search also finds that x is a function of t and tx. So a
        # column is let off if it is the partner of one that was more likely computed from it,
        # whether that one is stale too or has been given a value.
        given = self._search(self.given_values)
        computed = [d for d in stale if d.direction > Direction.UNLIKELY]
        computed += filter(self._is_recomputed, given)
        feeds = {(d.partner, d.column) for d in computed}  # (x, tx)

        def is_stale(d: Derivation) -> bool:
            if (d.column, d.partner) in feeds and (d.partner, d.column) in feeds:
                # Either may be the computed one, so at least one of them must be given a value.
                return d.partner is not None and not self.interventions[d.partner]
            return (d.column, d.source) not in feeds and (d.column, d.partner) not in feeds

        return list(filter(is_stale, stale))

    def _search_unread(self) -> list[tuple[int, int, str]]:
        suspects, sources = self.left_as_they_were, self.sources
        known, question = self.evidence.findings, ("unread", suspects, sources)
        if question not in known:
            known[question] = _by_unread(self.evidence, self.entries, suspects, sources)
        return known[question]

    def stale_by_unread(self) -> dict[Derivation, str]:
        """Those that follow from a changed column and an unread one, each with that one's name."""
        stale = {Derivation(i, j, "function"): name for i, j, name in self._search_unread()}
        return {d: name for d, name in stale.items() if not self._model_reverses(d)}

    def found_nothing(self) -> bool:
        """Whether no column seemed to be derived, not even one that was then let off."""
        return not (self._search(self.left_as_they_were) or self._search_unread())

    def _is_recomputed(self, derivation: Derivation) -> bool:
        """Whether a column that is set or held is the derived one among its source and partner."""
        intervention = self.interventions[derivation.column]
        assert intervention
        # Setting two columns to constants says nothing of which was computed from the other.
        is_constant = isinstance(intervention.value, Tensor) and not intervention.of_unknown_origin
        return derivation.direction >= (Direction.SURE if is_constant else Direction.LIKELY)

    def _model_reverses(self, derivation: Derivation) -> bool:
        """Whether the model says that the column is a cause of what it seems to follow from."""
        column = self.entries[derivation.column].target
        inputs = (i for i in (derivation.source, derivation.partner) if i is not None)
        return derivation.how != "lag" and any(self._is_caused_by(i, column) for i in inputs)

    def _is_caused_by(self, i: int, column: Target) -> bool:
        """Whether the model makes this entry from that column.

        A treatment's own mechanism does not count: it may read a whole matrix of covariates,
        with the interactions among them.
        """
        v: Variable = self.entries[i].target.variable
        if v.is_given or (self.interventions[i] and v.kind == "sample"):
            return False
        return is_read(self.program, column, self.program.ancestors([v.name]))

    def refusal(self, stale: Sequence[Derivation], unread: str | None = None) -> QueryError:
        first = stale[0]
        name, source = self.entries[first.column].name, self.entries[first.source].name
        partner_name = unread if first.partner is None else self.entries[first.partner].name
        partner = "" if partner_name is None else f" and {partner_name!r}"
        relation, remedy = {
            "function": (
                f"is a function of {source!r}{partner}",
                "Compute it inside the model",
            ),
            "lag": (
                f"takes {source!r} from another row, as a lag or a running total does",
                "Take it inside the model with `cfpp.lag` (in a formula, `lag(x)` or `cumsum(x)`), "
                "and pass `unit=` and `time=` to `SCM`",
            ),
            "exclusion": (
                f"is an indicator that excludes {source!r}, as the dummies of one factor do",
                "Give the model the factor as one column",
            ),
        }[first.how]
        entries = [self.entries[i] for i in dict.fromkeys(d.column for d in stale)]
        others = f" So would {listing(e.name for e in entries[1:])}." if entries[1:] else ""
        # A column of a plain array has no name, so it can be set only with the rest of the array.
        names = [e.name if e.name in self.program.names else None for e in entries]
        if None in names:
            meant = (
                "To set or hold it alone, name the array's columns in `SCM(model, columns=...)`."
            )
        else:
            meant = (
                f"If it is meant to stay as it was, pass `hold={names!r}` to the estimand, or "
                f"give it its own values in `do`, as in `{{{name!r}: world[{name!r}]}}`."
            )
        finding = f"The column {name!r} {relation}"
        error = StaleColumnError(
            f"{finding}, and would keep its factual value while {source!r} changes.{others} "
            f"{remedy}, or set it in the same `do`. {meant}"
        )
        error.finding = finding
        return error


class _Cleared(NamedTuple):
    """Some interventions that changed nothing that any column follows from."""

    kinds: frozenset[InterventionKind]
    sites: set[str]  # those that they reach

    def covers(self, kinds: frozenset[InterventionKind]) -> bool:
        """Setting more of the sites that they reach changes no more columns, as in a chain."""
        further = kinds - self.kinds
        return self.kinds <= kinds and all(
            kind.variable in self.sites and not kind.is_factual for kind in further
        )


def refuse_stale_columns(abduction: Abduction, interventions: Sequence[Intervention]) -> None:
    """Refuse if an argument that is left as it was evidently follows from one that changes."""
    program = abduction.program
    if not any(v.is_given and v.per_unit for v in program.variables.values()):
        return
    kinds = frozenset(intervention.kind for intervention in interventions)
    for evidence in filter(None, (abduction.fitted, abduction.source_table or abduction.evidence)):
        cleared = evidence.findings.get("cleared")
        if cleared and cleared.covers(kinds):
            continue
        search = _StaleColumnSearch(program, evidence, interventions)
        if stale := search.stale():
            raise search.refusal(stale)
        if by_unread := search.stale_by_unread():
            raise search.refusal(list(by_unread), next(iter(by_unread.values())))
        if search.found_nothing():
            sites = {name for name in search.reached if program.variables[name].is_site}
            evidence.findings["cleared"] = _Cleared(kinds, sites)


def shown_by_unread(program: Program, evidence: Evidence) -> list[tuple[str, str, str]]:
    """What the columns that the model does not read show, as `UnreadColumns.shown` keeps it."""
    entries = _entries(program, evidence)
    suspects = _arguments_read(program, entries, program.variables)
    derived = _by_unread(evidence, entries, suspects, range(len(entries)))
    return [(entries[i].name, entries[j].name, unread) for i, j, unread in derived]


def keys_of_lags(program: Program, evidence: Evidence) -> list[np.ndarray]:
    """Those of the table's keys without which some argument could not be told to be a lag."""
    entries = _entries(program, evidence)
    suspects = _arguments_read(program, entries, program.variables)
    columns, used = [entry.column for entry in entries], set[int]()
    if evidence.keys and suspects:
        everything = range(len(columns))
        for lag in lags.lags(columns, suspects, everything, evidence.keys, evident_among(1)):
            used.update(lag.keys)
    return [evidence.keys[k] for k in sorted(used)]
