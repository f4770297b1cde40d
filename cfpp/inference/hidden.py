"""The hidden cells of a world, drawn exactly when a tile is needed."""

from collections.abc import Mapping

import torch
from torch import Tensor

from cfpp.inference.joint import Joint, State
from cfpp.inference.unknowns import Unknowns
from cfpp.noise import keyed
from cfpp.program.facts import Facts
from cfpp.program.tiles import cut, spans


class HiddenCells:
    """Discrete, solved and bounded cells, given the shared draws and any sampled `free` cells."""

    def __init__(self, unknowns: Unknowns, free: Mapping[str, Tensor]) -> None:
        self.unknowns, self.free = unknowns, free
        roles = unknowns.roles
        cells = {
            v.name: roles.hidden[v.name] | roles.interval[v.name]
            for v in roles.sites
            if v.kind == "sample"
        }
        self.cells = {name: mask for name, mask in cells.items() if mask.any()}
        self._joint: tuple[slice, Joint] | None = None
        self._last: tuple[object, Mapping[str, Tensor]] = (None, {})

    def fill(self, facts: Facts, draws: slice, rows: slice) -> Mapping[str, Tensor]:
        # Worlds that are compared ask for the same tile in turn.
        if self._last[0] != (facts.identity, draws, rows):
            if self._joint is None or self._joint[0] != rows:
                self._joint = rows, Joint(self.unknowns, torch.arange(rows.start, rows.stop))
            joint = self._joint[1]
            parts = [self._draw(facts, joint, part, rows) for part in spans(draws, joint.width)]
            drawn = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
            self._last = (facts.identity, draws, rows), drawn
        return self._last[1]

    def _draw(self, facts: Facts, joint: Joint, draws: slice, rows: slice) -> dict[str, Tensor]:
        positions = torch.arange(draws.start, draws.stop)[:, None]

        def uniform(purpose: str, units: Tensor, shape: tuple[int, ...]) -> Tensor:
            return keyed.uniform(facts.key("hidden", purpose), positions, units, shape)

        shared = {name: cut(values, draws) for name, values in facts.shared.items()}
        free = {name: values[draws, rows] for name, values in self.free.items()}
        drawn = joint.draw(State(shared, facts.points, free), uniform)  # type: ignore[arg-type]
        return {name: a.expand(len(positions), *a.shape[1:]) for name, a in drawn.items()}
