"""A network from a unit's evidence, and a draw of what is shared, to a Gaussian of its unknowns."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cfpp.errors import FitError, listing
from cfpp.inference.density.unknowns import Unknowns
from cfpp.runtime.isolation import isolated

_WIDTH = 64


def log_normal(z: Tensor) -> Tensor:
    return -0.5 * (z.square() + math.log(2 * math.pi))


class Encoder(nn.Module):
    """Saved fits hold its weights, so a change to its layers needs a new file format."""

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        inputs: Sequence[str],
        bounded: Sequence[str],
        features: int,
        context: int,
    ) -> None:
        """`shapes` are of the unknowns, and the `bounded` among the `inputs` may be intervals."""
        super().__init__()
        self.shapes, self.inputs, self.bounded = shapes, inputs, bounded
        self.features, self.context = features, context
        cells = sum(map(math.prod, shapes.values()))
        size, out = 2 * features + context, 2 * cells + cells * (cells - 1) // 2
        self.direct = nn.Linear(size, out)
        self.deep = nn.Sequential(
            nn.Linear(size, _WIDTH),
            nn.SiLU(),
            nn.Linear(_WIDTH, _WIDTH),
            nn.SiLU(),
            nn.Linear(_WIDTH, out),
        )
        for weight in (*self.direct.parameters(), *self.deep[-1].parameters()):
            nn.init.zeros_(weight)
        self.scales: dict[str, Tensor] = {}  # of the inputs and the outputs
        self.whitened = torch.zeros(0)  # the shared draws that go with the fit's

    def saved(self) -> dict[str, Any]:
        layout = self.shapes, self.inputs, self.bounded, self.features, self.context
        state = {"weights": self.state_dict(), "scales": self.scales, "whitened": self.whitened}
        return {"layout": layout, **state}

    @staticmethod
    def restored(saved: Mapping[str, Any]) -> "Encoder":
        with isolated():
            encoder = Encoder(*saved["layout"])
        encoder.load_state_dict(saved["weights"])
        encoder.scales, encoder.whitened = saved["scales"], saved["whitened"]
        return encoder

    def calibrate(self, unknowns: Unknowns, rows: Tensor, means: Tensor, sds: Tensor) -> None:
        """Scale by a pilot fit of some rows, and start the direct path at its best linear map."""
        raw = evidence_of(unknowns, torch.arange(unknowns.roles.n), self.inputs, self.bounded)
        centre, loc = raw.nanmean(0).nan_to_num(), means.nanmean(0).nan_to_num()
        spread, sd = (raw - centre).square().nanmean(0).sqrt(), sds.nanmean(0).nan_to_num(1.0)
        # `reach` is a cell's standard deviation over all the units, and `sd` that within one.
        reach = ((means - loc).square().nanmean(0).nan_to_num() + sd**2).sqrt()
        spread = torch.where(spread > 1e-12, spread, 1.0)
        self.scales = {"centre": centre, "spread": spread, "loc": loc, "sd": sd, "reach": reach}
        features = self._standardised(raw[rows])
        for i, has_cell in enumerate(self.cells(unknowns, rows).T):
            design = torch.cat([features[has_cell], torch.ones(int(has_cell.sum()), 1)], 1)
            wanted = design.T @ (means[has_cell, i] - loc[i]) / reach[i]
            fitted = torch.linalg.solve(design.T @ design + torch.eye(design.shape[1]), wanted)
            self.direct.weight[i, : features.shape[1]] = fitted[:-1]
            self.direct.bias[i] = fitted[-1]

    def _standardised(self, raw: Tensor) -> Tensor:
        scaled = (raw - self.scales["centre"]) / self.scales["spread"]
        return torch.cat([scaled.nan_to_num(), raw.isnan().double()], 1)

    def cells(self, unknowns: Unknowns, rows: Tensor) -> Tensor:
        if unseen := [name for name in unknowns.free if name not in self.shapes]:
            raise FitError(
                f"The amortised guide was never trained on units with {listing(unseen)} "
                "unobserved. Abduct them with `method='auto'`."
            )
        masks = (
            unknowns.free[name][rows]
            if name in unknowns.free
            else torch.zeros(len(rows), *shape, dtype=torch.bool)
            for name, shape in self.shapes.items()
        )
        return torch.cat([mask.reshape(len(rows), -1) for mask in masks], 1)

    def encode(
        self, unknowns: Unknowns, rows: Tensor, context: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The free cells over (particles, rows, ...), and the log density of each row."""
        cells = self.cells(unknowns, rows)
        features = self._standardised(evidence_of(unknowns, rows, self.inputs, self.bounded))
        size, width = (len(context), len(rows)), cells.shape[1]
        inputs = torch.cat(
            [features.expand(*size, -1), context[:, None, : self.context].expand(*size, -1)], 2
        )
        loc, log_sd, below = (self.direct(inputs) + self.deep(inputs)).tensor_split(
            [width, 2 * width], 2
        )
        loc = self.scales["loc"] + self.scales["reach"] * loc
        sd = self.scales["sd"] * log_sd.clamp(-15, 15).exp()
        lower = torch.eye(width, dtype=torch.float64).repeat(*size, 1, 1)
        i, j = torch.tril_indices(width, width, -1)
        lower[..., i, j] = below * (cells[:, i] & cells[:, j])
        x = loc + sd * (lower @ torch.randn(*size, width, 1, dtype=torch.float64)).squeeze(3)
        # log q is taken with its parameters held fixed, for the path-derivative estimator.
        held = ((x - loc.detach()) / sd.detach()).unsqueeze(3)
        noise = torch.linalg.solve_triangular(lower.detach(), held, upper=False).squeeze(3)
        log_q = ((log_normal(noise) - sd.detach().log()) * cells).sum(2)
        parts = (x * cells).split([math.prod(shape) for shape in self.shapes.values()], 2)
        by_site = zip(self.shapes.items(), parts, strict=True)
        return {name: part.reshape(*size, *shape) for (name, shape), part in by_site}, log_q

    def propose(
        self, unknowns: Unknowns, rows: Tensor, draws: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Other units' free cells, under some of the draws of the fit."""
        return self.encode(unknowns, rows, self.whitened[draws])


def evidence_of(
    unknowns: Unknowns, rows: Tensor, inputs: Sequence[str], bounded: Sequence[str]
) -> Tensor:
    """Over (rows, features), with NaN where a value or an end of an interval is not given."""
    evidence, parts = unknowns.evidence, [torch.zeros(len(rows), 0, dtype=torch.float64)]
    for name in inputs:
        blank = torch.full(
            (len(rows), *unknowns.program.variables[name].shape), torch.nan, dtype=torch.float64
        )
        parts.append(evidence.values[name][rows] if name in evidence.values else blank)
        if name in bounded:
            ends = (
                evidence.bounds[name][rows]
                if name in evidence.bounds
                else torch.stack([blank] * 2, -1)
            )
            parts.append(ends.nan_to_num(torch.nan, torch.nan, torch.nan))
    return torch.cat([part.reshape(len(rows), part[0].numel()) for part in parts], 1)
