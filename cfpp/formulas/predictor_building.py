"""From one formula and the table, to a predictor with its terms and their priors."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cfpp.data.units import Units
from cfpp.errors import DataError, ModelError
from cfpp.formulas.columns import ColumnValues
from cfpp.formulas.expressions import (
    Expression,
    as_identifier,
    function_named,
    written,
)
from cfpp.formulas.parsing import Formula, GroupFormula, Term
from cfpp.formulas.predictors import GroupTerm, Predictor, ProcessTerm, SmoothTerm
from cfpp.formulas.products import (
    Product,
    design_matrix,
    factor_named,
    factor_of,
    key_of,
    labels_of,
    products_of,
)
from cfpp.terms.families import Parameter
from cfpp.terms.gaussian_process import FOR_UNOBSERVED_INPUTS, GaussianProcess
from cfpp.terms.group_effects import GroupEffects
from cfpp.terms.inputs import require_variation
from cfpp.terms.kernel import Kernel
from cfpp.terms.linear import INTERCEPT, Linear, centred_design
from cfpp.terms.priors import ChoosePrior
from cfpp.terms.smooth import KNOTS, Smooth

_MAX_ARMS = 10
_ROWS_PER_LEVEL = 5  # on average, of a factor in a Gaussian process
_MAX_INPUTS = 300  # of a Gaussian process, with a factor's levels counted one by one


def _options(call: ast.Call, *allowed: str) -> dict[str, ast.expr]:
    options = {keyword.arg or "": keyword.value for keyword in call.keywords}
    if not call.args or options.keys() - set(allowed):
        keywords = "".join(f", and `{name}=`" for name in allowed)
        raise ModelError(f"`{written(call)}` takes its variables{keywords}, and nothing else.")
    return options


def _by(call: ast.Call) -> list[ast.expr]:
    given = next((keyword.value for keyword in call.keywords if keyword.arg == "by"), None)
    if isinstance(given, ast.List | ast.Tuple):
        return given.elts
    return [given] if given else []


def _special_calls(formula: Formula, function: str) -> list[ast.Call]:
    calls = []
    for term in formula.terms:
        if any(function_named(factor) == function for factor in term):
            if len(term) > 1:
                advice = "" if function == "offset" else f" Write `{function}(x, by=t)`."
                raise ModelError(f"In {formula.text!r}, `{function}` is in an interaction.{advice}")
            assert isinstance(term[0], ast.Call)
            calls.append(term[0])
    return calls


def _linear_terms(formula: Formula) -> list[Term]:
    """The plain terms, with the straight part of each smooth, and each `by` as a main effect."""
    special = "s", "gp", "offset"
    terms = [term for term in formula.terms if function_named(term[0]) not in special]
    for call in _special_calls(formula, "s"):
        _options(call, "by", "k")
        terms += [(call.args[0],), *((by,) for by in _by(call))]
        terms += [(call.args[0], by) for by in _by(call)]
    terms += [(by,) for call in _special_calls(formula, "gp") for by in _by(call)]
    distinct = {key_of(term): term for term in reversed(terms)}
    return sorted((distinct[key] for key in dict.fromkeys(map(key_of, terms))), key=len)


@dataclass(frozen=True)
class PredictorBuilder:
    """What the terms of one predictor are set up from.

    Attributes
    ----------
    name
        The start of its sites' names.
    rows, units
        The rows in which the outcome is observed, with their other empty cells filled.
    curvature, location
        A row's rough Fisher information on the predictor; and if the predictor only shifts the
        outcome, the outcome on its scale, whose residuals then give a better figure.
    """

    name: str
    formula: Formula
    parameter: Parameter
    rows: ColumnValues
    units: Units
    curvature: float
    location: Tensor | None
    choose: ChoosePrior

    def _finite(self, labels: Sequence[str], matrix: Tensor) -> Tensor:
        for label, is_bad in zip(labels, ~matrix.isfinite().T, strict=True):
            if is_bad.any():
                raise DataError(
                    f"The term `{label}` of {self.formula.text!r} is not a finite number "
                    f"{self.units.where(is_bad)}. Change it so that it is, as `log(x + 1)` does "
                    "for zeros."
                )
        return matrix

    def _matrix(self, products: Sequence[Product]) -> Tensor:
        return self._finite(labels_of(products), design_matrix(products, self.rows))

    def _expression(self, call: ast.Call, *options: str) -> tuple[Expression, Tensor]:
        """The one argument of a call, and its values."""
        _options(call, *options)
        x = Expression.of(call.args[0], self.rows)
        if len(call.args) > 1 or not x.columns:
            raise ModelError(
                f"`{written(call)}` takes one variable. For a function of several, use `gp`."
            )
        return x, self._finite([x.label], x(self.rows)[:, None])[:, 0]

    def _levels(self, by: ast.expr) -> Iterator[tuple[str, Expression]]:
        """Each level of a `by`, with its share in a row. Between two amounts that is linear."""
        column = factor_named(by, self.rows)
        if column and (labels := self.rows.columns[column].labels):
            name, levels = as_identifier(column), labels.numbers or labels.levels
            shares = {
                f"{k}": f"{name} == {x!r}" for k, x in zip(labels.levels, levels, strict=True)
            }
        else:
            x, levels = ast.unparse(by), Expression.of(by, self.rows)(self.rows).unique().tolist()
            pairs = zip(levels, reversed(levels), strict=True)
            shares = {f"{a:g}": f"(({x}) - {b!r}) / ({a!r} - {b!r})" for a, b in pairs}
        if not 2 <= len(levels) <= (_MAX_ARMS if column else 2):
            raise ModelError(
                f"A smooth's `by` has two values, or is a factor with at most {_MAX_ARMS} levels, "
                f"unlike `{written(by)}`. Use `gp(x, by=...)` for an amount."
            )
        for level, share in shares.items():
            yield f"[{column or written(by)}={level}]", Expression(share)

    def _smooths(self, call: ast.Call) -> Iterator[SmoothTerm]:
        (x, values), knots = self._expression(call, "by", "k"), _options(call, "by", "k").get("k")
        count = KNOTS if knots is None else getattr(knots, "value", None)
        if not (isinstance(count, int) and 3 <= count <= 200) or len(_by(call)) > 1:
            raise ModelError(f"In `{written(call)}`, `k` is from 3 to 200, and `by` is one column.")
        for level, gate in self._levels(_by(call)[0]) if _by(call) else [("", None)]:
            within = values if gate is None else values[gate(self.rows) == 1]
            name = f"{self.name}_s({x.label}){level}"
            smooth = Smooth.of(name, within, self.parameter.scale, 1.0, count, self.choose)
            yield SmoothTerm(x, gate, smooth)

    def _group(self, group: GroupFormula, information: float) -> GroupTerm:
        slopes = products_of(group.terms, group.has_intercept, self.rows)
        labels, matrix = labels_of(slopes), self._matrix(slopes)
        name = f"{self.name}_{group.grouping}"
        require_variation(name, labels, matrix)
        codes = self.rows.cells[group.grouping]
        if self.location is not None and len(codes.unique()) == len(codes):
            raise DataError(
                f"The data cannot tell {name!r} from the noise, as each level of "
                f"{group.grouping!r} has just one row. Leave the term out."
            )
        effects = GroupEffects.of(
            name,
            group.grouping,
            codes,
            [INTERCEPT, *labels] if group.has_intercept else labels,
            matrix,
            self.parameter.scale,
            information,
            group.correlated,
            self.choose,
        )
        return GroupTerm(slopes, effects)

    def _process(self, call: ast.Call, name: str) -> ProcessTerm:
        _options(call, "by")
        nodes = list({key_of([node]): node for node in (*call.args, *_by(call))}.values())
        by, inputs, treatments = key_of(_by(call)), list[Product](), []
        for node in nodes:
            factor = factor_of(node, self.rows, has_reference=False)
            if factor_named(node, self.rows) and len(factor.labels) == 2:
                factor = factor_of(node, self.rows, has_reference=True)
            if factor_named(node, self.rows) and len(factor.labels) * _ROWS_PER_LEVEL > len(
                self.units
            ):
                raise DataError(
                    f"The data cannot determine a function of {written(node)!r}, which has "
                    f"{len(factor.labels):,} levels in {len(self.units):,} rows. If it names the "
                    "units, leave it out. If it names groups, use `(1 | g)` in a formula."
                )
            if key_of([node]) <= by:
                start = len(labels_of(inputs))
                treatments.append(range(start, start + len(factor.labels)))
            inputs.append(Product((factor,)))
        labels = labels_of(inputs)
        if len(labels) > _MAX_INPUTS or any(len(arms) > _MAX_ARMS for arms in treatments):
            raise ModelError(
                f"The Gaussian process of {self.formula.outcome!r} is too large. It takes up to "
                f"{_MAX_INPUTS} columns, with one for each level of a factor, and treatments with "
                f"up to {_MAX_ARMS} levels. For a column with many levels, use `(1 | g)`."
            )
        matrix = self._matrix(inputs)
        require_variation(name, labels, matrix)
        kernel = Kernel.initial(matrix, treatments, self.parameter.scale)
        some = matrix[torch.randperm(len(matrix))[:1000]]
        information = self.curvature * len(matrix)
        process = GaussianProcess.of(name, labels, kernel, some, information, FOR_UNOBSERVED_INPUTS)
        return ProcessTerm(tuple(inputs), process)

    def _row_information(self, matrix: Tensor, smooths: Sequence[SmoothTerm]) -> float:
        """It only guides the sampler's coordinates, and changes no prior."""
        if self.location is None:
            return self.curvature
        shapes = (part.features for term in smooths for part in term.penalised(self.rows))
        design = torch.cat([centred_design(matrix, True)[0], *shapes], 1)
        basis = torch.linalg.qr(design)[0]
        residuals = self.location - basis @ (basis.T @ self.location)
        spare = len(design) - design.shape[1]
        if spare < 10:
            return self.curvature
        return min(spare / float(residuals.square().sum() + 1e-300), 1e8 * self.curvature)

    def build(self) -> Predictor:
        formula, centre, scale = self.formula, self.parameter.centre, self.parameter.scale
        offsets = [self._expression(call) for call in _special_calls(formula, "offset")]
        centre -= sum(float(values.mean()) for _, values in offsets)
        calls = _special_calls(formula, "gp")
        names = [f"{self.name}_gp{k + 1 if len(calls) > 1 else ''}" for k in range(len(calls))]
        processes = tuple(map(self._process, calls, names))
        products = products_of(_linear_terms(formula), formula.has_intercept, self.rows)
        matrix, linear = self._matrix(products), None
        if formula.has_intercept:
            linear = Linear.of(self.name, labels_of(products), matrix, centre, scale, self.choose)
        elif products:  # the coefficients must then carry the predictor's level too
            size = (scale**2 + centre**2) ** 0.5
            linear = Linear.of(self.name, labels_of(products), matrix, None, size, self.choose)
        smooths = [term for call in _special_calls(formula, "s") for term in self._smooths(call)]
        information = self._row_information(matrix, smooths) if smooths or formula.groups else 1.0
        smooths = [
            replace(
                term, smooth=replace(term.smooth, information=term.smooth.information * information)
            )
            for term in smooths
        ]
        groups = tuple(self._group(group, information) for group in formula.groups)
        if not (linear or offsets or groups or processes):
            raise ModelError(f"The formula {formula.text!r} has no terms.")
        return Predictor(
            self.parameter.centre,
            scale,
            products,
            linear,
            tuple(x for x, _ in offsets),
            tuple(smooths),
            groups,
            processes,
        )
