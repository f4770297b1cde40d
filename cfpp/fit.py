"""A fitted model."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from cfpp import export
from cfpp.data.table import Table
from cfpp.errors import CfppError, DataError, listing
from cfpp.graph.graph import Graph
from cfpp.inference import abduction
from cfpp.inference.fitting import Posterior
from cfpp.inference.health import Diagnostics
from cfpp.program.causal_graph import graph_of, observed_in
from cfpp.program.evidence import Evidence, bind
from cfpp.program.facts import Facts
from cfpp.requests import choose, chunk_sizes, new_seed, units_to_simulate
from cfpp.storage import fits
from cfpp.storage.files import PathLike
from cfpp.worlds.simulation import simulated
from cfpp.worlds.world import World

if TYPE_CHECKING:
    from cfpp.scm import SCM


class Fit:
    """The posterior of a model's shared parameters. Get one from `SCM.fit`."""

    def __init__(self, scm: "SCM", facts: Facts, posterior: Posterior, table: Table) -> None:
        self.scm, self._facts, self._posterior, self._table = scm, facts, posterior, table

    @property
    def seed(self) -> int:
        return self._facts.seed

    @property
    def diagnostics(self) -> Diagnostics:
        """R-hat, effective sample size and divergences, or Pareto k; and any problems, in words."""
        return self._posterior.diagnostics

    @property
    def posterior(self) -> xr.Dataset:
        """The shared sites, over `(chain, draw, ...)`."""
        return export.posterior(self._facts)

    @property
    def params(self) -> dict[str, np.ndarray]:
        """What SVI learned as points: `pyro.param` values and module weights."""
        return {
            name: value.detach().cpu().numpy().copy() for name, value in self._facts.points.items()
        }

    def graph(self) -> Graph:
        """The causal graph over the observed variables of a unit. Unobserved ones leave bidirected
        edges."""
        program = self._facts.program
        return graph_of(program, observed_in(program, self._facts.evidence))

    def to_arviz(self) -> Any:
        """ArviZ's container, with the posterior, sample statistics, log likelihood, observed data
        and posterior predictive."""
        return export.to_arviz(self._facts, self._posterior, self.simulate(seed=self.seed))

    def save(self, path: PathLike) -> None:
        """Write the fit to one netCDF file, for `cfpp.load` and for ArviZ.

        The file holds the columns that the model reads, and no code. An existing file is replaced
        only once the new one is whole.
        """
        fits.save(path, self._facts, self._posterior, self._table)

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
            return World(replace(self._facts, seed=seed, chunks=chunk_sizes(chunks)))
        facts = self._for(
            self._bind(self._facts.program.spec.readings(evidence), sites=True), seed, chunks
        )
        return World(abduction.abduct(facts, method, progress, self._posterior.guide))

    def simulate(self, data: Any = None, seed: int | None = None, *, chunks: Any = None) -> World:
        """The world of new units with fresh noise: the posterior predictive.

        `data` is a number of units, or a table of which only the arguments' columns are read. By
        default it is the fitted table.
        """
        facts = self._facts
        if data is None:
            variables = facts.program.variables
            given = {k: a for k, a in facts.evidence.values.items() if not variables[k].is_site}
            return simulated(self._for(Evidence(facts.units, given), seed, chunks))
        table = units_to_simulate(data, self._facts.program.spec.readings)
        tables = self._facts.program.spec.readings(data) if table.entries else [table]
        return simulated(self._for(self._bind(tables, sites=False), seed, chunks))

    def _bind(self, tables: list[Table], sites: bool) -> Evidence:
        program, errors = self._facts.program, []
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
            return evidence
        raise errors[0]

    def _for(self, evidence: Evidence, seed: int | None, chunks: Any) -> Facts:
        facts = self._facts
        seen = {
            k: a
            for k, a in facts.evidence.values.items()
            if not facts.program.variables[k].per_unit
        }
        kept = {k: a[None] for k, a in seen.items() if not facts.program.variables[k].pooled}
        shared = {k: a for k, a in facts.shared.items() if not facts.program.variables[k].pooled}
        return replace(
            facts,
            evidence=evidence,
            seed=new_seed(seed),
            shared=kept | shared,
            hidden=None,
            routes=None,
            fitted=facts.evidence,
            chunks=chunk_sizes(chunks),
        )

    def __repr__(self) -> str:
        facts = self._facts
        lines = [
            f"Fit of {self.scm!r} to {len(facts.units):,} units",
            f"draws: {facts.chains} x {facts.draws}, seed {facts.seed}",
            f"parameters: {listing([*facts.shared, *facts.points], 12) or 'none'}",
            *str(self.diagnostics).splitlines(),
        ]
        return "\n  ".join(filter(None, [*lines, facts.caveat]))
