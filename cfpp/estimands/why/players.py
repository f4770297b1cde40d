"""The players among which an outcome is shared out: sites, and the columns of arguments."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cfpp.errors import QueryError
from cfpp.estimands.treatments import names_in
from cfpp.structure.variables import Program, Target, Variable
from cfpp.worlds.intervention import Intervention, set_outright
from cfpp.worlds.soundness.derived_columns import StaleColumnError, is_read, refuse_stale_columns
from cfpp.worlds.soundness.factual_reads import check_sound
from cfpp.worlds.state import WorldState

Groups = Mapping[str, str | Sequence[str]]


@dataclass(frozen=True)
class Players:
    """Each player's name, with the variables or columns that move together as that player."""

    members: Mapping[str, Sequence[Target]]

    @property
    def variables(self) -> list[Variable]:
        return list(dict.fromkeys(t.variable for of_one in self.members.values() for t in of_one))

    def takes_part(self, v: Variable, coalitions: Tensor) -> Tensor:
        """Whether a variable is in each coalition, or for an argument, whether each column is."""
        shape = v.shape if v.is_given else ()
        is_in = coalitions.new_zeros(*coalitions.shape[:-1], math.prod(shape))
        for place, targets in enumerate(self.members.values()):
            for column in (t.column for t in targets if t.variable is v):
                columns = slice(None) if column is None else slice(column, column + 1)
                is_in[..., columns] = coalitions[..., place, None]
        return is_in.reshape(*coalitions.shape[:-1], *shape)


def _parts(program: Program, v: Variable, causes: Collection[str]) -> dict[str, Target]:
    """An argument that is made of named columns has a part for each one that is read."""
    if v.is_site or v.shape != (len(v.columns),):
        return {v.name: Target(v)}
    columns = {name: Target(v, i) for i, name in enumerate(v.columns)}
    return {name: target for name, target in columns.items() if is_read(program, target, causes)}


def _grouped(
    program: Program, parts: Mapping[str, Target], groups: Groups
) -> dict[str, list[Target]]:
    group_of: dict[str, str] = {}
    for group, names in groups.items():
        for asked in (target for name in names_in(names) for target in program.targets(name)):
            for name, part in parts.items():
                is_meant = part.variable is asked.variable and asked.column in (None, part.column)
                if is_meant and group_of.setdefault(name, group) != group:
                    raise QueryError(f"{name!r} is in two of the `groups`. Keep it in one.")
    if taken := [group for group in groups if group in parts and group not in group_of]:
        raise QueryError(
            f"The group {taken[0]!r} has the name of a variable outside it. Rename it."
        )
    members: dict[str, list[Target]] = {}
    for name, part in parts.items():
        members.setdefault(group_of.get(name, name), []).append(part)
    return members


def _refuse_tied_columns(state: WorldState, players: Players, question: str) -> None:
    """A player must be able to move while the others stay, as under `do`."""
    for name, targets in players.members.items():
        moves = [Intervention(name, t, torch.zeros(1, 1), of_unknown_origin=True) for t in targets]
        check_sound(state.program, moves)
        try:
            refuse_stale_columns(state.abduction, moves)
        except StaleColumnError as error:
            raise QueryError(
                f"{error.finding}, so `{question}` cannot move it alone. Compute it inside "
                "the model, or if both are arguments, put them in one of the `groups`."
            ) from None


def players_of(
    state: WorldState,
    causes: Collection[str],
    groups: Groups | None,
    question: str,
    *,
    with_equations: bool = False,
) -> Players:
    """The units' arguments and sample sites among some `causes`, but for those that are set.

    `with_equations` adds the deterministic sites.
    """
    program, fixed, parts = state.program, set_outright(state.interventions), dict[str, Target]()
    for name, v in program.variables.items():
        plays = v.kind != "deterministic" or with_equations
        if name in causes and name not in fixed and v.per_unit and plays:
            parts |= _parts(program, v, causes)
    if not parts:
        raise QueryError("Nothing that differs between units reaches this outcome in this world.")
    players = Players(_grouped(program, parts, groups or {}))
    _refuse_tied_columns(state, players, question)
    return players
