"""Draws of each unit's free cells within each draw of what is shared, with their quality."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm import tqdm

from cfpp.errors import DataError, FitError, FitWarning, listing
from cfpp.inference.density.free_cells import CellDraws
from cfpp.inference.density.roles import in_rows
from cfpp.inference.density.unknowns import Unknowns
from cfpp.inference.units import approximate, laplace, tempering, tiled_cells
from cfpp.inference.units.unit_posterior import SharedDraws, UnitPosterior, posteriors_of_rows
from cfpp.runtime.isolation import isolated
from cfpp.runtime.tiles import allocate, fits_in_memory

COLUMNS = ["route", "error", "memory", "r_hat", "ess_share"]
_MAX_LOG_LIKELIHOOD_ERROR = 0.15  # a row's standard error, above which `loo` is warned of
_LEAST_ESS_SHARE, _MAX_R_HAT = 0.3, 1.05  # beyond which a method that was asked for is warned of


def log_marginals(
    given: SharedDraws, unknowns: Unknowns, free: Mapping[str, CellDraws]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches of the rows that have free cells, with their log likelihoods in every draw."""
    rough = torch.zeros(unknowns.roles.n, dtype=torch.bool)
    for target in posteriors_of_rows(given, unknowns, torch.arange(len(rough)), given.draws):
        rows = target.likelihood.rows
        values, error = laplace.log_marginal(
            target, target.pack({k: a[:, rows] for k, a in free.items()})
        )
        rough[rows] = ~(error.mean(0) < _MAX_LOG_LIKELIHOOD_ERROR)
        yield rows, values
    if rough.any():
        warnings.warn(
            f"The log likelihood is imprecise {unknowns.evidence.units.where(rough)}, where the "
            "posterior of the unobserved variables is far from Gaussian. Do not rely on it for "
            "`loo`.",
            FitWarning,
            stacklevel=6,
        )


class _Run:
    """Takes rows through ever more general routes, until each has passed the check of one."""

    def __init__(
        self, given: SharedDraws, unknowns: Unknowns, tick: Callable[[int], object]
    ) -> None:
        self.given = given
        self.unknowns = unknowns
        self.tick = tick
        self.draws = given.draws
        self.free = {
            k: allocate((self.draws, *mask.shape), f"The draws of {k!r}").zero_()
            for k, mask in unknowns.free.items()
        }
        self.left = unknowns.free_counts > 0
        self.records: list[pd.DataFrame] = []

    def _batches(self, rows: Tensor, particles: int) -> Iterator[UnitPosterior]:
        return posteriors_of_rows(self.given, self.unknowns, rows.nonzero()[:, 0], particles)

    def _keep(
        self, target: UnitPosterior, x: Tensor, passed: Tensor, route: str, **figures: Tensor
    ) -> None:
        rows = target.likelihood.rows[passed]
        for name, values in target.unpack(x).items():
            self.free[name][:, rows] = values[:, passed]
        shown = {name: values[passed].cpu().numpy() for name, values in figures.items()}
        self.records.append(pd.DataFrame({"route": route, **shown}, index=rows.cpu().numpy()))
        self.left[rows] = False
        self.tick(len(rows))

    def _where(self, target: UnitPosterior, rows: Tensor) -> str:
        return self.unknowns.evidence.units.at(target.likelihood.rows[rows])

    def _smooth(self) -> Tensor:
        rough = [in_rows(self.unknowns.tested[name]) for name in self.unknowns.rough]
        return self.left & ~torch.stack([torch.zeros_like(self.left), *rough]).any(0)

    def _single_modes(self) -> tuple[Tensor, Tensor]:
        starts = torch.zeros(len(self.left), int(self.unknowns.free_counts.max()))
        single = torch.zeros_like(self.left)
        for target in self._batches(self._smooth(), laplace.ANCHORS * laplace.STARTS):
            start, single[target.likelihood.rows] = laplace.single_mode(target, self.draws)
            starts[target.likelihood.rows, : start.shape[2]] = start[0]
        return starts, single

    def auto(self) -> None:
        quadratic = torch.zeros_like(self.left)
        probes = torch.linspace(0, self.draws - 1, 16).long()
        for target in self._batches(self._smooth(), len(probes)):
            quadratic[target.likelihood.rows] = laplace.gaussian(
                target.at(probes), len(probes), thorough=True
            )[1]
        for target in self._batches(quadratic, self.draws):
            self._keep(target, *laplace.gaussian(target, self.draws, thorough=False), "closed form")
        starts, single = self._single_modes()
        for target in self._batches(single, self.draws):
            x, error = laplace.corrected(
                target, starts[None, target.likelihood.rows, : target.used.shape[1]], self.draws
            )
            self._keep(target, x, error.isfinite(), "metropolis", error=error)
        for target in self._batches(self.left, max(self.draws, 1024)):
            tempered = tempering.sample(target, self.draws)
            if not tempered.possible.all():
                raise DataError(
                    f"The evidence is impossible {self._where(target, ~tempered.possible)}, or too "
                    f"rare to find: no values of {listing(self.unknowns.free)} were found that "
                    f"agree with {listing(self.unknowns.tested) or 'the observed sites'}. Check "
                    "the data."
                )
            if not tempered.passed.all():
                raise FitError(
                    f"The sampler for {listing(self.unknowns.free)} did not settle "
                    f"{self._where(target, ~tempered.passed)}: the evidence confines the posterior "
                    "to narrow or separate regions. Give the observed sites more noise, write a "
                    "sharp observation as a deterministic site so that it is solved exactly, or "
                    "leave these units out."
                )
            self._keep(
                target,
                tempered.x,
                tempered.passed,
                "smc",
                memory=tempered.memory,
                r_hat=tempered.r_hat,
            )

    def forced(self, method: str) -> None:
        starts, single = self._single_modes()
        if (self.left & ~single).any():
            raise FitError(
                f"The posterior of {listing(self.unknowns.free)} has several modes or a hard "
                f"boundary {self.unknowns.evidence.units.where(self.left & ~single)}, which "
                f"`method={method!r}` would miss. Use `method='auto'`."
            )
        for target in self._batches(single, self.draws):
            start = starts[None, target.likelihood.rows, : target.used.shape[1]]
            mode = laplace.find_mode(
                target, start.expand(self.draws if target.varies else 1, -1, -1), 25
            )
            if method == "svi":
                x, share = approximate.svi(target, mode, self.draws)
                self._keep(
                    target, x, torch.ones_like(share, dtype=torch.bool), "svi", ess_share=share
                )
            else:
                x, r_hat = approximate.nuts(target, mode, self.draws)
                self._keep(target, x, torch.ones_like(r_hat, dtype=torch.bool), "nuts", r_hat=r_hat)

    def encoded(self, encoder: Any) -> None:
        for target in self._batches(self.left, self.draws):
            x, share = approximate.encoded(target, encoder, self.draws)
            self._keep(
                target, x, torch.ones_like(share, dtype=torch.bool), "amortised", ess_share=share
            )


def sample(
    given: SharedDraws,
    unknowns: Unknowns,
    method: str,
    progress: bool,
    seed: int,
    encoder: Any = None,
) -> tuple[Mapping[str, CellDraws], pd.DataFrame]:
    """The free cells over (draws, rows, ...), and a record for each row that has any."""
    if not unknowns.free:
        return {}, pd.DataFrame()
    if method == "svi" and not fits_in_memory(unknowns.free_size * given.draws):
        rows = unknowns.free_counts.nonzero()[:, 0].cpu().numpy()
        cells = tiled_cells.of_other_units(given, unknowns, seed)
        return cells, pd.DataFrame({"route": "tiled"}, rows)
    with (
        isolated(seed),
        torch.no_grad(),
        tqdm(desc="Abducting", unit=" units", disable=not progress) as bar,
    ):
        run = _Run(given, unknowns, bar.update)
        bar.total = int(run.left.sum())
        if method == "auto":
            run.auto()
        elif method == "svi" and encoder is not None:
            run.encoded(encoder)
        else:
            run.forced(method)
    record = pd.concat([part for part in run.records if len(part)]).sort_index()
    record = record[[column for column in COLUMNS if column in record]]
    poor = record.get("ess_share", np.inf) < _LEAST_ESS_SHARE
    poor = poor | ((record["route"] == "nuts") & (record.get("r_hat", 1.0) > _MAX_R_HAT))
    if poor.any():
        where = unknowns.evidence.units.at(record.index[poor])
        warnings.warn(
            f"`method={method!r}` matches the posterior poorly {where} (see `world.routes`). Use "
            "`method='auto'`.",
            FitWarning,
            stacklevel=5,
        )
    return run.free, record
