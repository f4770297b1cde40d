"""A Griffe extension that shows parameters with one description as one entry of the reference.

Griffe would repeat the description for each, with the type and the default of the first.
"""

import itertools
from typing import Any

import griffe


class SharedDescriptions(griffe.Extension):
    """Joins neighbouring parameters whose descriptions are the same."""

    def on_object(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring is None:
            return
        for section in obj.docstring.parsed:
            if section.kind is griffe.DocstringSectionKind.parameters:
                runs = itertools.groupby(section.value, lambda parameter: parameter.description)
                section.value = [_as_one(list(run)) for _, run in runs]


def _as_one(parameters: list[griffe.DocstringParameter]) -> griffe.DocstringParameter:
    first, *others = parameters
    if not others:
        return first
    names = ", ".join(parameter.name for parameter in parameters)
    return griffe.DocstringParameter(names, description=first.description)
