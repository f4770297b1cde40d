"""A model from formulas as plain data. Only these classes are rebuilt, and none of them runs text.

Their names and their fields are part of the file format.
"""

from dataclasses import fields, is_dataclass
from typing import Any

from cfpp.data.labels import Labels
from cfpp.errors import StorageError
from cfpp.formulas import predictors, products
from cfpp.formulas.alone import Completion
from cfpp.formulas.columns import Column
from cfpp.formulas.expressions import Expression
from cfpp.formulas.model import FormulaModel, Mechanism
from cfpp.formulas.past import PastTerm
from cfpp.formulas.variational import Approximation
from cfpp.terms.basis import Basis
from cfpp.terms.families import Family
from cfpp.terms.gaussian_process import GaussianProcess
from cfpp.terms.group_effects import GroupEffects
from cfpp.terms.kernel import Kernel
from cfpp.terms.linear import Linear
from cfpp.terms.priors import Prior
from cfpp.terms.smooth import Smooth

_CLASSES = {
    cls.__name__: cls
    for cls in (
        *(FormulaModel, Mechanism, Family, Column, Labels, Expression),
        *(Completion, Approximation, PastTerm),
        *(products.Product, products.Amounts, products.Indicators),
        *(predictors.Predictor, predictors.Constant),
        *(predictors.SmoothTerm, predictors.GroupTerm, predictors.ProcessTerm),
        *(Linear, Smooth, GroupEffects, GaussianProcess, Basis, Kernel, Prior),
    )
}


def as_data(value: Any) -> Any:
    if is_dataclass(value):
        parts = {f.name: as_data(getattr(value, f.name)) for f in fields(value) if f.init}
        return {"class": type(value).__name__, "fields": parts}
    return tuple(map(as_data, value)) if isinstance(value, tuple) else value


def _rebuilt(data: Any) -> Any:
    if isinstance(data, dict):
        return _CLASSES[data["class"]](**{k: _rebuilt(part) for k, part in data["fields"].items()})
    return tuple(map(_rebuilt, data)) if isinstance(data, tuple) else data


def from_data(data: Any) -> Any:
    """The inverse of `as_data`."""
    try:
        return _rebuilt(data)
    except (KeyError, TypeError) as error:
        raise StorageError(
            "The formulas in the file are damaged. Copy it again, or refit."
        ) from error
