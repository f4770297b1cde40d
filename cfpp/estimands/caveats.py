"""What the data does not support in an answer, for its summary to say."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from cfpp.program.causal_graph import graph_of, observed_in
from cfpp.program.facts import Facts
from cfpp.program.settings import Setting
from cfpp.worlds.world import World

_MARGIN = 0.1  # of the data's range


def beyond_data(facts: Facts, setting: Setting, values: Tensor) -> Tensor:
    """Which values lie clearly outside the range that the model was fitted to."""
    v = setting.target.variable
    data = (facts.fitted or facts.evidence).values.get(v.name)
    if data is None or not v.per_unit or not (facts.shared or facts.points):
        return torch.zeros_like(values, dtype=torch.bool)
    data = setting.target.select(data)
    low, high = data[~data.isnan()].aminmax()
    return (values < low - _MARGIN * (high - low)) | (values > high + _MARGIN * (high - low))


def caveats(worlds: Sequence[World], outcome: str) -> Iterator[str]:
    facts, program = worlds[0]._facts, worlds[0]._facts.program
    settings = [s for world in worlds for s in world._settings]
    far = (
        s.name
        for s in settings
        if isinstance(s.value, Tensor) and beyond_data(facts, s, s.value).any()
    )
    for name in dict.fromkeys(far):
        yield (
            f"Extrapolation: {name!r} is set outside the range of the data, where only the "
            "model's form speaks."
        )
    if not (facts.shared or facts.points):  # nothing was learned, so nothing needs identifying
        return
    observed = observed_in(program, facts.fitted or facts.evidence)
    asked = {s.target.variable.name for s in settings if s.target.variable.per_unit}
    y = program.target(outcome).variable.name
    sites = {
        k
        for k in program.ancestors([y, *asked])
        if program.variables[k].kind == "sample" and program.variables[k].per_unit
    }
    if sites <= observed or not asked or y in asked:
        return
    unmeasured = {
        k
        for k in (*asked, y)
        if k not in observed and program.ancestors([k], cut=observed) & (sites - observed)
    }
    if unmeasured or not graph_of(program, observed | asked | {y}).identify(asked, y):
        yield (
            "The graph alone does not identify this effect: it rests on the model's form and "
            "priors."
        )
