"""Reading a model again at other arguments, where Python may take a path that was not seen.

A numeric argument reaches a capture as a plain number, and a fact about the table, such as
`(dose > 10).any()`, is taken as fixed. Both hold only until `do` or new units change them.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from cfpp.errors import QueryError, listing
from cfpp.reading.analysis import Analysis
from cfpp.reading.capture import Capture, Params
from cfpp.reading.row_independence import by_rules
from cfpp.runtime.execution import ModelFailure, attempt
from cfpp.runtime.isolation import isolated
from cfpp.structure.rows import RowKind
from cfpp.structure.variables import Program

_ROWS = 37  # that are read again, if the model is known to run on any part of the table


def _capture(
    program: Program, values: Mapping[str, Tensor], numbers: Mapping[str, Tensor], n: int
) -> Capture:
    rows = torch.arange(_ROWS) % n if program.rows.kind is RowKind.INDEPENDENT else torch.arange(n)
    arguments = {
        name: program.feed(name, values.get(v.name, v.filler(n)).nan_to_num(1.0)[rows])
        for name, v in program.carried.items()
    }
    params, closed, familiar = Params({}, prefer_stored=False), dict[str, Tensor](), set[object]()
    params.update(program.params)
    of_units = [name for name, v in program.variables.items() if v.per_unit]
    length = None if program.rows.one_unit else len(rows)
    for _ in range(2):  # the first run makes the model's constants familiar
        capture = Capture(length, params, program.spec.noise, of_units, 1e-3, closed, familiar)
        capture.execute(program.spec, arguments, {**program.constants, **numbers})
    return capture


def refuse_unseen_path(
    program: Program, values: Mapping[str, Tensor], numbers: Mapping[str, Tensor], n: int
) -> None:
    """Refuse arguments at which the model reads more than its `program` says.

    `values` holds `n` rows of the units' variables, and `numbers` the numeric arguments set.
    """
    with isolated(), torch.no_grad():
        capture = attempt(_capture, program, values, numbers, n)
        if isinstance(capture, ModelFailure):
            if not numbers:
                return  # it fails again when it is asked for, with the rows named
            raise QueryError(
                f"The model fails with {listing(numbers)} set ({capture.error}). `do` passes a "
                "numeric argument as a float tensor, so it cannot be a size or a plain index. To "
                "use one as an index, write `torch.as_tensor(k).long()` and make it a column."
            ) from capture.error
        if capture.sites.keys() != {k for k, v in program.variables.items() if v.is_site}:
            return  # which every run of the model refuses
        analysis = Analysis(capture)
        if numbers and not (program.rows.one_unit or program.rows.interfere):
            by_rules(program, analysis)
    for name in capture.sites:
        v = program.variables[name]
        read = program.variables_of(analysis.reads(name)) - {name}
        unseen = read - v.parents - program.variables_of(v.reads)
        if unseen:
            raise QueryError(
                f"With these values Python takes another path through the model, on which {name!r} "
                f"reads {listing(sorted(unseen))}. That was not seen when the model was read. "
                "Replace the `if` by arithmetic, or by `torch.where`."
            )
