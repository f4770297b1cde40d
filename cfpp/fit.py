"""A fitted model."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import xarray as xr

from cfpp.data.design import Design
from cfpp.data.table import Table
from cfpp.errors import CfppError, DataError, listing
from cfpp.graph.graph import Graph
from cfpp.inference.diagnostics import Diagnostics
from cfpp.inference.sampling import Posterior
from cfpp.options import choose, chunk_sizes, new_seed, units_to_simulate
from cfpp.reading.binding import bind
from cfpp.reading.groups import with_new_groups
from cfpp.reading.rereading import refuse_unseen_path
from cfpp.reading.tidying import tidied
from cfpp.runtime.isolation import autograd_enabled
from cfpp.storage import arviz_groups, saved_fit
from cfpp.storage.files import PathLike
from cfpp.structure.causal_graph import graph_of, observed_in
from cfpp.structure.evidence import Evidence
from cfpp.structure.variables import Program
from cfpp.worlds import conditioning
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.selection import replicates_of_selected
from cfpp.worlds.simulation import for_other_units, simulated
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
        """The seed of the fit, which is a random one if none was given."""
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
        """The causal graph over the observed variables of a unit.

        Returns
        -------
        Graph
            A variable that has no column leaves bidirected edges between its effects.

        Examples
        --------
        >>> fit.graph().identify("t", "y").identified
        True
        """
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

        Raises
        ------
        cfpp.errors.QueryError
            If the log likelihood would take over 4 GiB.

        Examples
        --------
        >>> sorted(fit.to_arviz()["log_likelihood"].data_vars)
        ['cured', 'm', 't', 'y']
        """
        return arviz_groups.to_arviz(self._abduction, self._posterior, self._replicates())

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

        Examples
        --------
        >>> fit.save("fit.nc")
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
        counts: str | None = None,
        weights: str | None = None,
        cluster: str | None = None,
        selected: str | None = None,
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
            fit with the amortised guide, `"svi"` uses its encoder. Where the draws would pass 4
            GiB, `"svi"` makes them a tile at a time, when a question needs them.
        progress, chunks
            As in `SCM.abduct`.
        counts, weights, cluster, selected
            How this table was sampled, as in `SCM.fit`. Other units inherit none from the fit.

        Returns
        -------
        World
            The factual world. The sites of a group that the fit did not see are drawn from their
            prior, given the evidence on its rows.

        Raises
        ------
        cfpp.errors.DataError
            If the evidence is impossible under the model, or is about a shared site.
        cfpp.errors.FitError
            If a unit's unknowns cannot be sampled reliably.

        Examples
        --------
        >>> patient = fit.abduct({"age": 0.5, "t": 0, "y": 1.0}, seed=0)
        >>> round(float(patient.do(t=1)["y"].mean()))
        3
        """
        choose("method", method, ("auto", "nuts", "svi"))
        design = Design(counts, weights, cluster, selected)
        if evidence is None:
            _refuse_without_table(design)
            seed = self.seed if seed is None else new_seed(seed)
            chunks = chunk_sizes(chunks)
            return World(replace(self._abduction, seed=seed, chunks=chunks, fitted_units=True))
        tables = self._abduction.program.spec.readings(evidence)
        abduction = self._for_other_units(*self._bind(tables, design, sites=True), seed, chunks)
        abduction = replace(abduction, undeclared=self._undeclared(tables[0], design))
        return World(conditioning.abduct(abduction, method, progress, self._posterior.guide))

    @autograd_enabled()
    def simulate(
        self,
        data: Any = None,
        seed: int | None = None,
        *,
        chunks: Any = None,
        counts: str | None = None,
        weights: str | None = None,
        cluster: str | None = None,
        selected: str | None = None,
    ) -> World:
        """The world of new units with fresh noise: the posterior predictive.

        Parameters
        ----------
        data
            A number of units, or a table of which only the arguments' columns are read. By default
            it is the fitted table, sampled as was declared.
        seed, chunks, counts, weights, cluster, selected
            As in `SCM.simulate`.

        Returns
        -------
        World
            The factual world of the new units. The fitted groups keep their sites, and those of
            any other group are drawn from their prior.

        Raises
        ------
        cfpp.errors.DataError
            If the table lacks a column that the model takes as an argument.

        Examples
        --------
        >>> fit.simulate({"age": [0.0, 1.0]}, seed=0)["y"].shape
        (4, 100, 2)
        """
        program, design = self._abduction.program, Design(counts, weights, cluster, selected)
        if data is None:
            _refuse_without_table(design)
            evidence = self._abduction.evidence.of_arguments(program)
            return World(simulated(self._for_other_units(program, evidence, seed, chunks)))
        table = units_to_simulate(data, program.spec.readings)
        tables = program.spec.readings(data) if table.entries else [table]
        if program.spec.panel and isinstance(data, Integral):
            tables = [program.spec.panel.table_for(int(data))]
        abduction = self._for_other_units(*self._bind(tables, design, sites=False), seed, chunks)
        return World(simulated(replace(abduction, undeclared=self._undeclared(table, design))))

    def _undeclared(self, table: Table, design: Design) -> str:
        """The fit's keywords that would change another table's averages, and that it lacks."""
        fitted, keywords = self._abduction.evidence.design.declared, {}
        for keyword in fitted.keys() & {"counts", "weights", "selected"} - design.declared.keys():
            if fitted[keyword] in table or (keyword == "selected" and table.entries):
                keywords[keyword] = fitted[keyword]
        return str(Design(**keywords))

    def _replicates(self) -> World:
        """Tables that the model might have given in place of the fitted one."""
        if self._abduction.is_selected:
            return World(replicates_of_selected(self._abduction, kept=()))
        return self.simulate(seed=self.seed)

    def _bind(self, tables: list[Table], design: Design, sites: bool) -> tuple[Program, Evidence]:
        """The evidence by the first reading that suits, and a program with room for its groups."""
        errors = []
        for table in tables:
            try:
                fitted = self._abduction.program
                program = with_new_groups(fitted, tidied(fitted, table))
                evidence = bind(
                    program, table, design, sites=sites, fitted=self._abduction.evidence
                )
            except CfppError as error:
                errors.append(error)
                continue
            given = (
                program.variables[k] for k in (*evidence.values, *evidence.bounds) if k in table
            )
            if shared := [v.name for v in given if not (v.per_unit or v.groups)]:
                raise DataError(
                    "Other units do not update what is shared, so they cannot have evidence on "
                    f"{listing(shared)}. Refit with this evidence, or set it with `do`."
                )
            if program.escaped and not program.branched:
                refuse_unseen_path(program, evidence.values, {}, len(evidence.units))
            return program, evidence
        raise errors[0]

    def _for_other_units(
        self, program: Program, evidence: Evidence, seed: int | None, chunks: Any
    ) -> Abduction:
        others = for_other_units(self._abduction, evidence)
        others = replace(others, seed=new_seed(seed), chunks=chunk_sizes(chunks))
        return conditioning.with_groups_of_table(others, program)

    def __repr__(self) -> str:
        abduction = self._abduction
        groups, timeline = abduction.program.spec.groups, abduction.evidence.timeline
        units = timeline.panel.units if timeline else abduction.units
        what = "one series" if timeline and units.single else f"{len(units):,} units"
        lines = [
            f"Fit of {self.scm!r} to {what}",
            f"time: {timeline.panel}" if timeline else "",
            _sampling_in_words(abduction.evidence),
            *(f"groups: {len(labels.levels):,} of {name!r}" for name, labels in groups.items()),
            f"draws: {abduction.chains} x {abduction.draws}, seed {abduction.seed}",
            f"parameters: {listing(arviz_groups.parameter_names(abduction), 12) or 'none'}",
            *str(self.diagnostics).splitlines(),
        ]
        return "\n  ".join(filter(None, [*lines, abduction.caveat]))


def _refuse_without_table(design: Design) -> None:
    if design.declared:
        raise DataError(
            f"`{design}` describes a table, and none was given. The fitted table's sampling is "
            "declared in `fit`, and is inherited from there."
        )


def _sampling_in_words(evidence: Evidence) -> str:
    design, parts = evidence.design, []
    if repeats := evidence.units.repeats:
        source = f"counts={design.counts!r}" if design.counts else "counts from poutine.scale"
        parts.append(f"{source} ({len(repeats.table):,} rows)")
    if evidence.weights is not None:
        effective = len(evidence.weights) / float(evidence.weights.square().mean())
        parts.append(f"weights={design.weights!r} (effective size {effective:,.0f})")
    if evidence.clusters is not None:
        parts.append(f"cluster={design.cluster!r} ({int(evidence.clusters.max()) + 1:,} clusters)")
    if design.selected:
        parts.append(f"selected={design.selected!r}")
    return f"sampling: {', '.join(parts)}" if parts else ""
