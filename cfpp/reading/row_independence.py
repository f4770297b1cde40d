"""Deciding how a model treats its rows, and refusing one whose rows read each other unannounced."""

from collections.abc import Sequence
from dataclasses import replace

from cfpp.errors import ModelError
from cfpp.reading.analysis import Analysis
from cfpp.reading.capture import Capture
from cfpp.reading.probe import RowProbe, RowsInteract, values_in
from cfpp.structure import rules
from cfpp.structure.operators import Node, Source
from cfpp.structure.rows import RowAnalysis, RowKind, analyse_rows
from cfpp.structure.variables import Program

_INDEXING = {"write", "window", "select", "slice", "index", "index_put", "unbind"}


class JointOverRows(RowsInteract):
    """The rows interact because one site is a joint distribution over all of them."""

    def __init__(self, name: str) -> None:
        ModelError.__init__(
            self,
            f"Site {name!r} is one distribution over all the rows, so one row's values reach other "
            "rows. If its elements are independent, put it inside `with cfpp.units():`. If it is a "
            "Gaussian process in a variable that you will set, write the function out, as basis "
            "functions with shared weights (`basis(x) @ weights`). If only the rows' noise is "
            "correlated, or units affect each other, pass `SCM(model, interference=True)`.",
        )


def _in_words(culprit: Node | None) -> str:
    if culprit is None:
        return ""
    operation = f"`{culprit.operator.strip('_')}`"
    if culprit.operator in _INDEXING:
        operation = "indexing"
    elif culprit.operator in rules.PRODUCTS:
        operation = "a matrix product"
    return f"{operation} over rows, {culprit.place}"


def by_rules(program: Program, analysis: Analysis) -> RowAnalysis:
    """What the rules say of a capture's rows. Refuses a model in which they mix."""
    capture, axes = analysis.capture, dict[Source, int]()
    for v in program.variables.values():
        if v.is_site and v.axis is not None:
            axes[Source("site", v.name)] = v.axis
            if len(capture.sites[v.name].nodes.mechanism.shape) <= v.axis:
                raise JointOverRows(v.name)
    axes |= {Source("argument", name): 0 for name in capture.arguments}
    # A zero that comes from a numeric argument is a zero only until that argument is set.
    settable = any(v.kind == "constant" for v in program.variables.values())
    sites = {name: record.nodes for name, record in capture.sites.items()}
    findings = analyse_rows(analysis.graph, sites, axes, capture.rows or 1, through_zeros=settable)
    if findings.mixing:
        name, culprit = next(iter(findings.mixing.items()))
        raise RowsInteract(name, _in_words(culprit))
    findings.unproven |= capture.is_read_by_python
    return findings


def _kind(findings: Sequence[RowAnalysis], splits_rows: bool, same_on_parts: bool) -> RowKind:
    if splits_rows and same_on_parts:
        return RowKind.BRANCHING
    if any(analysis.unproven for analysis in findings):
        return RowKind.UNPROVEN
    if any(analysis.positional for analysis in findings) or not same_on_parts:
        return RowKind.POSITIONAL
    return RowKind.INDEPENDENT


def with_rows_read(
    program: Program, analyses: Sequence[Analysis], captures: Sequence[Capture]
) -> Program:
    """The program with its `rows` settled, and its shared sites' parents to match."""
    probe = RowProbe(program, values_in(program, captures[0]), captures[0].rows or 1)
    variables = dict(program.variables)
    shared = [v for v in variables.values() if v.is_site and not v.per_unit]
    if program.rows.one_unit or program.rows.interfere:
        probe.refuse_hidden_randomness()
        from_rows = program.descendants(k for k, v in variables.items() if v.per_unit)
        pooled = frozenset(v.name for v in shared if v.name in from_rows)
        return replace(program, rows=replace(program.rows, pooled=pooled))

    findings = [by_rules(program, analysis) for analysis in analyses]
    probe.refuse_hidden_randomness()
    sized = None if program.rows.size else probe.differences_on_parts()
    splits_rows = any(capture.tracer.splits_rows for capture in captures)
    kind = _kind(findings, splits_rows, same_on_parts=sized is not None)
    culprits = {name: node for analysis in findings for name, node in analysis.pooled.items()}
    # A prior past an unknown operator may take only its shape from the rows, so a probe decides.
    maybe = (name for analysis in findings for name in analysis.maybe_pooled)
    pooled = frozenset(culprits) | {name for name in maybe if variables[name].kind != "sample"}
    if kind in (RowKind.UNPROVEN, RowKind.BRANCHING):
        pooled |= probe.pooled_sites(values_in(program, captures[1]), thorough=sized is None)

    for v in (v for v in shared if v.name not in pooled):
        parents = frozenset(name for name in v.parents if not variables[name].per_unit)
        variables[v.name] = replace(v, parents=parents)
    rows = replace(program.rows, kind=kind, pooled=pooled, sized=sized or frozenset())
    program = replace(program, variables=variables, rows=rows)
    for name in sorted(pooled):
        reaches_units = any(variables[k].per_unit for k in program.descendants([name]))
        if variables[name].kind == "sample" and reaches_units:
            raise RowsInteract(name, _in_words(culprits.get(name)), through_prior=True)
    return program
