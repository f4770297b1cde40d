"""A fitted model."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from cfpp.data.table import Table
from cfpp.errors import CfppError, DataError, listing
from cfpp.graph.graph import Graph
from cfpp.inference.diagnostics import Diagnostics
from cfpp.inference.sampling import Posterior
from cfpp.options import choose, chunk_sizes, new_seed, units_to_simulate
from cfpp.reading.binding import bind
from cfpp.reading.rereading import refuse_unseen_path
from cfpp.runtime.isolation import autograd_enabled
from cfpp.storage import arviz_groups, saved_fit
from cfpp.storage.files import PathLike
from cfpp.structure.causal_graph import graph_of, observed_in
from cfpp.structure.evidence import Evidence
from cfpp.worlds import conditioning
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.simulation import simulated
from cfpp.worlds.world import World


class Fit:
    """The posterior of a model's shared parameters. Get one from `SCM.fit`.

    Attributes
    ----------
    scm : SCM
        The model that was fitted.
    """

    def __init__(self, scm: Any, abduction: Abduction, posterior: Posterior, table: Table) -> None:
        self.scm, self._abduction, self._posterior, self._table = scm, abduction, posterior, table

    @property
    def seed(self) -> int:
        return self._abduction.seed

    @property
    def diagnostics(self) -> Diagnostics:
        """R-hat, effective sample size and divergences, or Pareto k; and any problems, in words."""
        return self._posterior.diagnostics

    @property
    def posterior(self) -> xr.Dataset:
        """The shared sites, over `(chain, draw, ...)`."""
        return arviz_groups.posterior(self._abduction)

    @property
    def params(self) -> dict[str, np.ndarray]:
        """What SVI learned as points: `pyro.param` values and module weights."""
        return {
            name: value.detach().cpu().numpy().copy()
            for name, value in self._abduction.params.items()
        }

    def graph(self) -> Graph:
        """The causal graph over the observed variables of a unit. Unobserved ones leave bidirected
        edges."""
        program = self._abduction.program
        return graph_of(program, observed_in(program, self._abduction.evidence))

    @autograd_enabled()
    def to_arviz(self) -> Any:
        """The fit as ArviZ takes it, in a form that can also be written to netCDF and Zarr.

        Discrete sites are integers, and every dimension has a coordinate. Labels other than
        numbers and times without a zone become text, and `/` in a name becomes `|`.

        Returns
        -------
        arviz.InferenceData or xarray.DataTree
            The installed ArviZ's container, with the groups `posterior`, `sample_stats`,
            `observed_data`, `constant_data`, `posterior_predictive`, `log_likelihood` and
            `log_prior`. A group that would be empty is left out.
        """
        return arviz_groups.to_arviz(
            self._abduction, self._posterior, self.simulate(seed=self.seed)
        )

    @autograd_enabled()
    def save(self, path: PathLike) -> None:
        """Write the fit to one netCDF file, for `cfpp.load` and for ArviZ.

        The file holds the columns that the model reads, and no code. An existing file is replaced
        only once the new one is whole.

        Parameters
        ----------
        path
            The file to write, in a folder that exists.

        Raises
        ------
        OSError
            If the file cannot be written, as on a full disk. The fit can still be saved elsewhere.
        """
        saved_fit.save(path, self._abduction, self._posterior, self._table)

    @autograd_enabled()
    def abduct(
        self,
        evidence: Any = None,
        seed: int | None = None,
        *,
        method: str = "auto",
        progress: bool = False,
        chunks: Any = None,
    ) -> World:
        """The world of the fitted units, or of other units given their evidence.

        Other units are conditioned within each posterior draw, and do not update the parameters.

        Parameters
        ----------
        evidence
            As in `SCM.abduct`.
        seed
            For the fitted units it defaults to the fit's own, so that each call gives the same
            world.
        method
            How other units' continuous unknowns are drawn: `"auto"`, `"nuts"` or `"svi"`. After a
            fit with the amortised guide, `"svi"` uses its encoder.
        chunks
            As in `SCM.abduct`.
        """
        choose("method", method, ("auto", "nuts", "svi"))
        if evidence is None:
            seed = self.seed if seed is None else new_seed(seed)
            chunks = chunk_sizes(chunks)
            return World(replace(self._abduction, seed=seed, chunks=chunks, fitted_units=True))
        abduction = self._for(
            self._bind(self._abduction.program.spec.readings(evidence), sites=True), seed, chunks
        )
        return World(conditioning.abduct(abduction, method, progress, self._posterior.guide))

    @autograd_enabled()
    def simulate(self, data: Any = None, seed: int | None = None, *, chunks: Any = None) -> World:
        """The world of new units with fresh noise: the posterior predictive.

        `data` is a number of units, or a table of which only the arguments' columns are read. By
        default it is the fitted table.
        """
        abduction = self._abduction
        if data is None:
            variables = abduction.program.variables
            given = {k: a for k, a in abduction.evidence.values.items() if not variables[k].is_site}
            return simulated(self._for(Evidence(abduction.units, given), seed, chunks))
        table = units_to_simulate(data, self._abduction.program.spec.readings)
        tables = self._abduction.program.spec.readings(data) if table.entries else [table]
        return simulated(self._for(self._bind(tables, sites=False), seed, chunks))

    def _bind(self, tables: list[Table], sites: bool) -> Evidence:
        program, errors = self._abduction.program, []
        for table in tables:
            try:
                evidence = bind(program, table, sites=sites)
            except CfppError as error:
                errors.append(error)
                continue
            given = (name for name in (*evidence.values, *evidence.bounds) if name in table)
            if shared := [name for name in given if not program.variables[name].per_unit]:
                raise DataError(
                    f"{listing(shared)} is shared, and other units do not update what is shared. "
                    "Refit with this evidence, or set it with `do`."
                )
            if program.escaped and not program.branched:
                refuse_unseen_path(program, evidence.values, {}, len(evidence.units))
            return evidence
        raise errors[0]

    def _for(self, evidence: Evidence, seed: int | None, chunks: Any) -> Abduction:
        abduction = self._abduction
        seen = {
            k: a
            for k, a in abduction.evidence.values.items()
            if not abduction.program.variables[k].per_unit
        }
        kept = {k: a[None] for k, a in seen.items() if k not in abduction.program.rows.pooled}
        shared = {
            k: a for k, a in abduction.shared.items() if k not in abduction.program.rows.pooled
        }
        return replace(
            abduction,
            evidence=evidence,
            seed=new_seed(seed),
            shared=kept | shared,
            hidden=None,
            routes=None,
            fitted=abduction.evidence,
            chunks=chunk_sizes(chunks),
        )

    def __repr__(self) -> str:
        abduction = self._abduction
        lines = [
            f"Fit of {self.scm!r} to {len(abduction.units):,} units",
            f"draws: {abduction.chains} x {abduction.draws}, seed {abduction.seed}",
            f"parameters: {listing([*abduction.shared, *abduction.params], 12) or 'none'}",
            *str(self.diagnostics).splitlines(),
        ]
        return "\n  ".join(filter(None, [*lines, abduction.caveat]))
