"""Actual causes by Halpern's (2015) modified definition, and their degree of responsibility."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from cfpp.errors import QueryError, listing
from cfpp.estimands.outcomes import same_units
from cfpp.estimands.summary import Summary, notes_of
from cfpp.estimands.treatments import names_in
from cfpp.estimands.why.contexts import MAX_SETTINGS, Context, Node, TabulatedUnit, too_large
from cfpp.worlds.results import finish
from cfpp.worlds.scoring import is_among, selection_of
from cfpp.worlds.simulator import checked_causes
from cfpp.worlds.world import World

Names = tuple[str, ...]
_MAX_WORK = 2**25  # settings times contexts


class _Search:
    """Every setting of the variables: each follows its mechanism, is held, or is changed.

    A variable's choice is 0 to follow, then 1 and up for each level counted on from its actual
    one. The last is thus the actual level, which holds it.
    """

    def __init__(self, nodes: Sequence[Node], candidates: Collection[str]) -> None:
        """The last of the `nodes` is the outcome."""
        self.nodes, self.names = nodes, [node.variable.name for node in nodes[:-1]]
        self._choices = []
        for node in nodes[:-1]:
            changes = range(1, len(node.levels)) if node.variable.name in candidates else ()
            holds = [len(node.levels)] if node.parents else []  # one with no parents stays anyway
            self._choices.append([0, *changes, *holds])
        self.size = math.prod(map(len, self._choices))
        if self.size > MAX_SETTINGS:
            raise too_large(f"{len(self.names)} variables have over {MAX_SETTINGS:,} settings")
        grid = np.indices([len(choices) for choices in self._choices], np.int8)
        self._settings = [np.int16(c)[g.ravel()] for c, g in zip(self._choices, grid, strict=True)]  # type: ignore[index,arg-type]
        # Each setting's sets of changed and of held variables, with a bit for each variable.
        self._changed, self._held = np.zeros((2, self.size), np.int64)
        movable = [i for i, choices in enumerate(self._choices) if len(choices) > 1]
        self._movable = [self.names[i] for i in movable]
        for bit, i in enumerate(movable):
            is_held = self._settings[i] == len(nodes[i].levels)
            self._changed += ((self._settings[i] > 0) & ~is_held).astype(np.int64) << bit
            self._held += is_held.astype(np.int64) << bit

    def _outcomes(self, context: Context) -> np.ndarray:
        values: dict[str, np.ndarray] = {}
        for i, node in enumerate(self.nodes):
            value = np.array(context.responses[i])[node.setting(values)]
            if i < len(self._settings):
                chosen = (context.values[i] + self._settings[i]) % len(node.levels)
                value = np.where(self._settings[i] > 0, chosen, value)
            values[node.variable.name] = value
        return np.broadcast_to(value, self.size)

    def _named(self, bits: int) -> Names:
        return tuple(sorted(name for i, name in enumerate(self._movable) if bits >> i & 1))

    def causes(self, context: Context, is_event: np.ndarray) -> Iterator[tuple[Names, Names]]:
        """Each minimal set whose change undoes the event, with the least that must be held."""
        works = ~is_event[self._outcomes(context)]
        changed, held = self._changed[works], self._held[works]
        order = np.lexsort((held, np.bitwise_count(held), np.bitwise_count(changed)))
        changed, held = changed[order], held[order]
        while len(changed):  # the first is a smallest, so it is minimal
            yield self._named(changed[0]), self._named(held[0])
            is_left = changed & changed[0] != changed[0]
            changed, held = changed[is_left], held[is_left]


def _event(world: World, node: Node, event: Any, actual: Collection[int]) -> np.ndarray:
    """Which of the outcome's levels are the event that is to be explained."""
    if event is not None:
        wanted = selection_of(world.state.target(node.variable.name), event, "`event`")
        return is_among(node.levels, wanted).cpu().numpy()
    if len(actual) > 1:
        raise QueryError(
            f"The evidence leaves open what {node.variable.name!r} was. Observe it, or say which "
            "value is to be explained, as in `event=1`."
        )
    return np.isin(np.arange(len(node.levels)), list(actual))


def actual_causes(
    world: World,
    outcome: str,
    unit: Any = None,
    *,
    candidates: str | Sequence[str] | None = None,
    event: Any = None,
) -> pd.DataFrame:
    """What caused one unit's outcome, by an exact search of a small discrete model.

    A cause is a minimal set of variables whose change would have changed the outcome, while some
    others, its witness, are held at their actual values (Halpern's modified definition).

    Parameters
    ----------
    world
        A factual world that has the unit.
    outcome
        A discrete variable.
    unit
        The unit's label, unless the world has only one.
    candidates
        The variables that may be part of a cause. By default they are all the discrete ones that
        reach the outcome. Any of those may be part of a witness.
    event
        The outcome's value or values that are to be explained. By default it is the actual one.

    Returns
    -------
    pandas.DataFrame
        A row for each `cause`, which is a sorted tuple of names, with its smallest `witness`. Where
        the evidence leaves the noise open, `probability` is the chance that the event happened
        with this as a cause, and the `witness` is the likeliest. `responsibility` is 1 over the
        number of variables in the cause and its witness, averaged over those cases.

    Raises
    ------
    cfpp.errors.QueryError
        If a variable on the way is not discrete, or the search would be too large.

    Notes
    -----
    It rests on the coupling: a unit is taken to keep its noise in every world, which no data can
    test.

    Examples
    --------
    >>> def fire(match, lightning):
    ...     with cfpp.units():
    ...         pyro.deterministic("burns", match * lightning)
    >>> forest = cfpp.SCM(fire).abduct({"match": [1, 0], "lightning": [1, 0]}, draws=1)
    >>> sorted(cfpp.estimands.actual_causes(forest, "burns", unit=0)["cause"])
    [('lightning',), ('match',)]
    """
    same_units(world)
    state = world.state
    if state.program.is_long or state.interventions:
        raise QueryError(
            "Actual causes are of what happened, in a table with one row for each unit. Ask in a "
            "world from `abduct`, with no `do`."
        )
    y, row = state.target(outcome).variable, state.units.position(unit)
    if y.shape or not y.per_unit:
        raise QueryError(f"{outcome!r} does not have one value for each unit.")
    causes = checked_causes(state, outcome, "actual_causes")
    tables = TabulatedUnit(state, row, y)
    if not tables.nodes or tables.nodes[-1].variable is not y or y.is_given:
        raise QueryError(
            f"{outcome!r} must be a discrete site. Add one for the event, with "
            "`pyro.deterministic`."
        )
    discrete = {node.variable.name: node for node in tables.nodes[:-1]}
    named = discrete if candidates is None else names_in(candidates)
    chosen = [state.target(name).variable.name for name in named]
    for name in chosen:
        if name not in discrete:
            raise QueryError(
                f"The candidate {name!r} is not a discrete cause of {outcome!r}. An argument "
                "counts only if the table shows several levels of it, or a `pd.Categorical` lists "
                "them."
            )
        labels = state.target(name).labels
        level = labels.levels[0] if labels else discrete[name].levels[0].item()
        world.do({name: level})  # which refuses to leave a derived column as it was
    search, contexts = _Search(tables.nodes, chosen), tables.contexts()
    if search.size * len(contexts) > _MAX_WORK:
        raise too_large(
            f"{search.size:,} settings would be tried with each of {len(contexts):,} values of the "
            "noise"
        )
    is_event = _event(world, tables.nodes[-1], event, {context.values[-1] for context in contexts})
    chances: dict[Names, dict[Names, float]] = defaultdict(lambda: defaultdict(float))
    for context, chance in contexts.items():
        if is_event[context.values[-1]]:
            for cause, witness in search.causes(context, is_event):
                chances[cause][witness] += chance
    table = _table(chances)
    notes = [] if len(table) else ["Nothing among the candidates is a cause of that outcome."]
    others = [k for k, v in state.program.variables.items() if k in causes and v.per_unit]
    if candidates is None and (left_out := [k for k in others if k not in (*discrete, y.name)]):
        notes.append(f"Not searched: {listing(left_out)}. A cause must have a few known levels.")
    if sampled := [node.variable.name for node in tables.nodes if not node.is_exact]:
        notes.append(
            f"The noise of {', '.join(sampled)} is sampled, so the last digits may be off."
        )
    coupled = [node.variable.name for node in tables.nodes if node.parents]
    finish(table, [world], outcome, also_coupled=coupled, notes=notes, event=event, outcome=outcome)
    table.notes = notes_of([table])
    return table


def _table(chances: dict[Names, dict[Names, float]]) -> Summary:
    """From the probability of each cause with each witness."""
    rows = []
    for cause, by_witness in chances.items():
        probability = sum(by_witness.values())
        blame = sum(chance / (len(cause) + len(held)) for held, chance in by_witness.items())
        likeliest = max(by_witness, key=by_witness.__getitem__)
        rows.append((cause, likeliest, round(probability, 12), round(blame / probability, 12)))
    rows.sort(key=lambda row: (-row[2], -row[3], row[0]))
    table = Summary(rows, columns=["cause", "witness", "probability", "responsibility"])
    return table.astype({"probability": float, "responsibility": float})
