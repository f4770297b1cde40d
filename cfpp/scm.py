"""A Pyro model, read as a structural causal model."""

import copy
import uuid
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from cfpp.data.design import Design
from cfpp.data.panel import with_unit_and_time
from cfpp.data.table import Table, blank
from cfpp.data.timing import Timing
from cfpp.errors import DataError, FitWarning, ModelError, QueryError, listing, nearest
from cfpp.fit import Fit
from cfpp.formulas import building
from cfpp.formulas import fitting as formula_fitting
from cfpp.formulas.graphs import formulas_of
from cfpp.formulas.model import FormulaModel
from cfpp.graph.graph import Graph
from cfpp.handlers.sites import Model
from cfpp.inference import sampling
from cfpp.inference.density.roles import Roles
from cfpp.inference.sampler_options import SamplerOptions
from cfpp.noise import Noise
from cfpp.options import check_positive, choose, chunk_sizes, new_seed, units_to_simulate
from cfpp.reading.arguments import missing_argument
from cfpp.reading.binding import bind, observes_nothing
from cfpp.reading.reader import read, read_evidence
from cfpp.runtime.isolation import autograd_enabled
from cfpp.runtime.snapshot import snapshot
from cfpp.storage.saved_fit import used_part
from cfpp.structure.causal_graph import graph_of, observed_in
from cfpp.structure.evidence import Evidence
from cfpp.structure.spec import Spec, each
from cfpp.structure.variables import Program
from cfpp.worlds import conditioning
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.plan import Output
from cfpp.worlds.simulation import simulated
from cfpp.worlds.world import World

_CAREFUL = 0.95  # a `target_accept` for weights whose scale is itself a parameter
_CHECKED_DRAWS = 20
_ROWS_WITHOUT_DATA = 41  # an unusual number, so that no other axis is taken for the rows


class SCM:
    """A Pyro model as a structural causal model: each site is a function of its parents and noise.

    Parameters
    ----------
    model
        An ordinary Pyro model. Its arguments and sites take their data from columns of the same
        name.
    columns
        For an argument or site, its column if that has another name, or a list of columns that
        make up a vector.
    noise
        For a site, a coupling other than its default: see `cfpp.noise`.
    interference
        Whether one row's values may reach another row, as in a network.
    unit, time
        For a long table, which has a row for each unit and period: the columns, or levels of the
        index, that say which. The model then describes one row, and reads the past with
        `cfpp.lag`. Without `unit`, the table is one series.
    ends
        The 0/1 sites after whose first 1 nothing more happens to a unit, such as death or drop-out.
    step
        The length of a period: a number, or for dates a frequency of pandas such as `"7D"`. By
        default it is the commonest gap between a unit's rows.

    Raises
    ------
    cfpp.errors.ModelError
        If `model` is not callable, a coupling is no `cfpp.noise.Noise`, or the options conflict.

    Notes
    -----
    The model's sites and their parents are taken to be the true causes and effects. A common cause
    that the model leaves out is assumed not to exist.

    Examples
    --------
    >>> cfpp.SCM(model)
    SCM(model(age))
    """

    def __init__(
        self,
        model: Model,
        columns: Mapping[str, str | Sequence[str]] | None = None,
        noise: Mapping[str, Noise] | None = None,
        interference: bool = False,
        *,
        unit: str | None = None,
        time: str | None = None,
        ends: str | Sequence[str] = (),
        step: float | str | None = None,
    ) -> None:
        if not callable(model):
            raise ModelError(f"`SCM` takes a Pyro model, which is a function, not {model!r}.")
        for name, coupling in (noise or {}).items():
            if not isinstance(coupling, Noise):
                raise ModelError(
                    f"The noise for {name!r} must be an instance of `cfpp.noise.Noise`, such as "
                    f"`cfpp.noise.Quantile()`, not {coupling!r}."
                )
        listed = {k: c if np.isscalar(c) else tuple(c) for k, c in (columns or {}).items()}
        timing = Timing.of(unit, time, ends, step)
        if timing and interference:
            raise ModelError(
                "The units of a long table cannot interfere. Make each set of units that affect "
                "each other one unit, whose sites are vectors."
            )
        self._spec = Spec(model, listed, dict(noise or {}), interference, timing)  # type: ignore[arg-type]

    @classmethod
    @autograd_enabled()
    def from_formulas(
        cls,
        formulas: str | Sequence[str],
        data: Any,
        families: Mapping[str, str] | None = None,
        priors: Mapping[str, Any] | None = None,
        noise: Mapping[str, Noise] | None = None,
        *,
        unit: str | None = None,
        time: str | None = None,
        ends: str | Sequence[str] = (),
        step: float | str | None = None,
    ) -> "SCM":
        """A model with one formula for each outcome, whose variables are the table's own columns.

        Parameters
        ----------
        formulas
            Such as `"y ~ t * x + s(age) + (1 | clinic)"`, and for a spread, `"sigma(y) ~ x"`.
        data
            The table that fixes levels, knots, scales and default priors. A covariate that has
            empty cells in it is imputed.
        families
            For an outcome, the name of its family. By default that follows from its column:
            `"bernoulli"`, `"ordered"`, `"categorical"` or `"normal"`.
        priors
            Pyro distributions, by the names of parameters that `print(scm)` shows.
        noise, unit, time, ends, step
            As in `SCM`. With `time`, a formula may use `lag(x)`, `lag(x, 2, initial=0)`,
            `cumsum(x)` and `cummean(x)`.

        Returns
        -------
        SCM
            Its `model` is an ordinary Pyro model, and a saved fit of it opens without one.

        Raises
        ------
        cfpp.errors.ModelError
            If a formula, a family or a prior cannot be read.
        cfpp.errors.DataError
            If a column is missing, or the table cannot determine a term.

        Notes
        -----
        Each formula is taken to list all the direct causes of its outcome.

        Examples
        --------
        >>> formulas = cfpp.SCM.from_formulas(["t ~ age", "y ~ t + age"], df)
        >>> fitted = formulas.fit(df, "svi", draws=100, seed=0, progress=False)
        >>> round(float(cfpp.effect(fitted.abduct(), "t", "y").mean()))
        2
        """
        timing = Timing.of(unit, time, ends, step)
        model = building.build(formulas, data, families or {}, priors or {}, timing)
        return cls(model, noise=noise, unit=unit, time=time, ends=ends, step=step)

    @classmethod
    def from_graph(
        cls,
        graph: Graph | Iterable[tuple[str, str] | tuple[str, str, int]],
        data: Any,
        treatments: str | Sequence[str] = (),
        families: Mapping[str, str] | None = None,
        priors: Mapping[str, Any] | None = None,
        noise: Mapping[str, Noise] | None = None,
        *,
        unit: str | None = None,
        time: str | None = None,
        ends: str | Sequence[str] = (),
        step: float | str | None = None,
        initial: Mapping[str, Any] | None = None,
    ) -> "SCM":
        """A model in which each variable that has parents is a flexible function of them all.

        Parameters
        ----------
        graph
            Pairs `(cause, effect)` of columns, or a `Graph`. A hidden common cause is refused.
            For a long table, `(cause, effect, steps)` is an edge from that many periods earlier.
        treatments
            The parents that get an effect function of their own, so that their effect is not
            shrunk away among many covariates. Any variable can still be set.
        data, families, priors, noise, unit, time, ends, step
            As in `from_formulas`.
        initial
            For a cause that is lagged, its value before a unit's first row. See `cfpp.lag`.

        Returns
        -------
        SCM
            The model of the formulas that `print(scm)` shows, with a Gaussian process for each mean
            and for each `sigma`.

        Raises
        ------
        cfpp.errors.CfppError
            If the graph has a cycle or a hidden common cause, or names a column that the table
            lacks.

        Notes
        -----
        The graph is taken to have every cause that two of its variables share.

        Examples
        --------
        >>> edges = [("age", "t"), ("age", "y"), ("t", "y")]
        >>> flexible = cfpp.SCM.from_graph(edges, df, treatments=["t"])
        >>> flexible.graph(df).adjustment_set("t", "y")
        {'age'}
        """
        timing = Timing.of(unit, time, ends, step)
        formulas = formulas_of(graph, data, treatments, families or {}, timing, initial or {})
        return cls.from_formulas(
            formulas, data, families, priors, noise, **(timing.keywords if timing else {})
        )

    @property
    def model(self) -> Model:
        """The Pyro model, which for formulas is the one that cfpp wrote."""
        return self._spec.model

    def _with_model(self, model: Model) -> "SCM":
        if model is self.model:
            return self
        other = copy.copy(self)
        other._spec = replace(self._spec, model=model, identity=uuid.uuid4().hex)
        return other

    def __repr__(self) -> str:
        spec = self._spec
        name = getattr(spec.model, "__name__", type(spec.model).__name__)
        model = f"{name}({', '.join(spec.parameters)})"
        given = {"noise": spec.noise, "interference": spec.interference}
        given |= spec.timing.keywords if spec.timing else {}
        extra = "".join(f", {key}={value!r}" for key, value in given.items() if value)
        return f"SCM({repr(spec.model) if isinstance(spec.model, FormulaModel) else model}{extra})"

    def __str__(self) -> str:
        return str(self.model) if isinstance(self.model, FormulaModel) else repr(self)

    @autograd_enabled()
    def graph(self, data: Any = None) -> Graph:
        """The causal graph of a unit, read by running the model.

        Parameters
        ----------
        data
            A table. With it, the graph is over the variables that have a column, and the others
            leave bidirected edges. Without it, the graph has every variable, and a matrix argument
            needs its `columns`.

        Returns
        -------
        Graph
            It leaves out the shared parameters.

        Raises
        ------
        cfpp.errors.ModelError
            If the model cannot be read as a causal model.

        Examples
        --------
        >>> scm.graph(df).adjustment_set("t", "y")
        {'age'}
        """
        if data is None:
            return graph_of(read(self._spec, blank(_ROWS_WITHOUT_DATA), for_fit=False))
        program, _, evidence = read_evidence(self._spec, data)
        return graph_of(program, observed_in(program, evidence))

    @autograd_enabled()
    def fit(
        self,
        data: Any,
        method: str = "nuts",
        draws: int = 1000,
        chains: int = 4,
        guide: Any = None,
        seed: int | None = None,
        progress: bool = True,
        *,
        warmup: int = SamplerOptions.warmup,
        target_accept: float | None = None,
        mass_matrix: str = SamplerOptions.mass_matrix,
        max_steps: int = SamplerOptions.max_steps,
        batch_size: int | None = None,
        optimiser: Any = None,
        counts: str | None = None,
        weights: str | None = None,
        cluster: str | None = None,
        selected: str | None = None,
    ) -> Fit:
        """Learn the shared parameters, and whatever is unobserved of the units, from a table.

        Parameters
        ----------
        data
            A DataFrame, or a mapping from names to arrays. Empty cells of sites are inferred.
        method
            `"nuts"`, or `"svi"`, which is approximate and can learn `pyro.param` and module
            weights.
        draws, chains
            The fit holds `chains * draws` draws, by either method.
        guide
            For SVI: a Pyro guide, an `AutoGuide` class or instance, or `"amortised"`. The default
            is a Gaussian that keeps the correlations between parameters.
        warmup, target_accept
            For NUTS: tuning draws in each chain, and the acceptance rate that tuning aims at. That
            is 0.85 by default, or 0.95 with a smooth or a group term of a formula or `cfpp.terms`.
        mass_matrix
            For NUTS: `"auto"` learns the correlations of up to 500 unknowns in the warm-up, and
            `"diagonal"` only their scales. That can be steadier where the posterior is curved.
        max_steps, batch_size
            For SVI: the step at which it gives up converging, and the rows in a minibatch. The
            default guide takes minibatches unasked above 100,000 rows. It then holds no draws of
            the units' own latents, but makes them when a question needs them.
        optimiser
            For a `guide` of your own: one from `pyro.optim`, such as `Adam({"lr": 0.001})`. By
            default cfpp chooses a step size for each parameter.
        seed, progress
            The seed of every random number in the fit, and whether to show a progress bar.
        counts
            The column that says how many units each row stands for. Every answer is that of the
            table with its rows repeated.
        weights
            The column of sampling weights, on any scale. The fit and its averages are weighted,
            and intervals have the design-based (sandwich) width.
        cluster
            The column, or level of the index, of the rows that were sampled or assigned together.
            Intervals allow for any dependence within a cluster that the model leaves out.
        selected
            A 0/1 site that is 1 in every row, because only such units were recorded. It needs no
            column. The fit is conditional on it, and averages are for the units before selection.

        Returns
        -------
        Fit
            Every question and check of it inherits `counts`, `weights`, `cluster` and `selected`.

        Raises
        ------
        cfpp.errors.ModelError
            If the model cannot be read as a causal model, or does not suit the method.
        cfpp.errors.DataError
            If a column is missing, or holds a value that its site cannot take.
        cfpp.errors.FitError
            If inference cannot start or finish.

        Warns
        -----
        cfpp.errors.FitWarning
            If the fit needs more draws, or cannot be trusted. `fit.diagnostics` keeps the reasons.

        Notes
        -----
        The rows are taken to be a simple random sample, unless `counts`, `weights`, `cluster` or
        `selected` says otherwise. An empty cell is taken to be missing at random, unless the model
        has a site for its missingness.

        Examples
        --------
        >>> fit = scm.fit(df, method="svi", draws=100, seed=0, progress=False)
        >>> fit.posterior["b"].shape
        (4, 100, 3)
        """
        choose("method", method, ("nuts", "svi"))
        choose("mass_matrix", mass_matrix, ("auto", "diagonal"))
        check_positive(draws=draws, chains=chains, warmup=warmup, max_steps=max_steps)
        if (guide is not None or batch_size is not None) and method != "svi":
            raise ModelError("`guide` and `batch_size` are for SVI. Pass `method='svi'` too.")
        if optimiser is not None and (guide is None or isinstance(guide, str)):
            raise ModelError("`optimiser` is for a Pyro guide. Pass `guide=` too, or leave it out.")
        design = Design(counts, weights, cluster, selected)
        program, table, evidence = read_evidence(snapshot(self._spec), data, design, for_fit=True)
        _check_fittable(program, table, evidence, method)
        if target_accept is None:
            is_hierarchical = any(v.hints.hierarchical for v in program.variables.values())
            target_accept = _CAREFUL if is_hierarchical else SamplerOptions.target_accept
        options = SamplerOptions(
            method=method,
            draws=draws,
            chains=chains,
            seed=new_seed(seed),
            progress=progress,
            guide=guide,
            warmup=warmup,
            target_accept=target_accept,
            mass_matrix=mass_matrix,
            max_steps=max_steps,
            batch_size=batch_size,
            optimiser=optimiser,
        )
        if isinstance(self.model, FormulaModel):
            posterior = formula_fitting.fit(program, table, evidence, options)
            scm = self._with_model(posterior.unknowns.program.spec.model)
        else:
            posterior, scm = sampling.fit(program, evidence, "all", options), self
        if program.integrates:
            posterior = _with_integrals_checked(posterior, options)
        _warn(posterior)
        abduction = conditioning.abduction_of(posterior, chains, draws, options.seed)
        return Fit(scm, abduction, posterior, used_part(program, table, design))

    @autograd_enabled()
    def abduct(
        self,
        evidence: Any,
        draws: int = 1000,
        chains: int = 4,
        method: str = "auto",
        seed: int | None = None,
        progress: bool = False,
        *,
        chunks: Any = None,
        counts: str | None = None,
        weights: str | None = None,
        cluster: str | None = None,
        selected: str | None = None,
    ) -> World:
        """The world of some units: everything unknown, shared or not, given the evidence.

        Parameters
        ----------
        evidence
            A table, or for one unit a Series or a dict of scalars. `{}` is no evidence. A cell may
            be missing or a `pandas.Interval`.
        method
            `"auto"` takes the most exact route for each unit, and `world.routes` says which.
            `"nuts"` and `"svi"` use that method for the continuous unknowns.
        chunks
            Makes the world's arrays lazy, as they are anyway above 1 GiB: the number of units in a
            chunk, a dict with `"unit"` or `"draw"`, or `"auto"`.
        draws, chains, seed, progress, counts, weights, cluster, selected
            As in `fit`.

        Returns
        -------
        World
            The factual world of these units.

        Raises
        ------
        cfpp.errors.DataError
            If the evidence is impossible under the model.
        cfpp.errors.FitError
            If a unit's unknowns cannot be sampled reliably.

        Examples
        --------
        >>> def known(t):
        ...     with cfpp.units():
        ...         pyro.sample("y", dist.Normal(2 * t, 1))
        >>> person = cfpp.SCM(known).abduct({"t": 0.0, "y": 0.5}, seed=0)
        >>> float(person.do(t=1)["y"].mean())
        2.5
        """
        choose("method", method, ("auto", "nuts", "svi"))
        check_positive(draws=draws, chains=chains)
        design = Design(counts, weights, cluster, selected)
        program, _, bound = read_evidence(snapshot(self._spec), evidence, design)
        seed, chunks = new_seed(seed), chunk_sizes(chunks)
        roles = Roles(program, bound, "relevant")
        if method == "auto" and not (roles.shared_latents or roles.are_coupled):
            abduction = Abduction(
                program, bound, chains, draws, seed, program.initial_params(), chunks=chunks
            )
            return World(conditioning.abduct(abduction, method, progress))
        options = SamplerOptions(
            "svi" if method == "svi" else "nuts", draws, chains, seed, progress
        )
        posterior = sampling.fit(program, bound, "relevant", options)
        _warn(posterior)
        return World(
            replace(conditioning.abduction_of(posterior, chains, draws, seed), chunks=chunks)
        )

    @autograd_enabled()
    def simulate(
        self,
        data: Any,
        draws: int = 1000,
        chains: int = 4,
        seed: int | None = None,
        *,
        chunks: Any = None,
        counts: str | None = None,
        weights: str | None = None,
        cluster: str | None = None,
        selected: str | None = None,
    ) -> World:
        """The world of new units under the prior, with fresh noise and parameters in every draw.

        Parameters
        ----------
        data
            A number of units, or a table of which only the arguments' columns are read.
        draws, chains, seed, chunks
            As in `abduct`.
        counts, weights, cluster, selected
            How the table's rows were sampled, as in `fit`. With `selected`, the units get fresh
            noise whether or not it would select them, and weights that undo the selection of
            their arguments.

        Returns
        -------
        World
            The factual world of the new units.

        Raises
        ------
        cfpp.errors.DataError
            If the table lacks a column that the model takes as an argument.

        Examples
        --------
        >>> prior = scm.simulate({"age": [0.0, 1.0]}, draws=10, seed=0)
        >>> prior["y"].shape
        (4, 10, 2)
        """
        check_positive(draws=draws, chains=chains)
        table = units_to_simulate(data, self._spec.readings)
        if self._spec.timing:
            table = with_unit_and_time(table, self._spec.timing)
        program = read(snapshot(self._spec), table, for_fit=False)
        evidence = bind(program, table, Design(counts, weights, cluster, selected), sites=False)
        params, chunks = program.initial_params(), chunk_sizes(chunks)
        abduction = Abduction(
            program, evidence, chains, draws, new_seed(seed), params, chunks=chunks
        )
        # The sites' columns, if they can be read, may show that an argument was derived from one.
        with suppress(DataError):
            abduction = replace(abduction, source_table=bind(program, table))
        return World(simulated(abduction))


def _with_integrals_checked(
    posterior: sampling.Posterior, options: SamplerOptions
) -> sampling.Posterior:
    """A world checks its integrals, so this computes the first draws of the factual one.

    Whatever that refuses is a problem of the fit.
    """
    world = World(conditioning.abduction_of(posterior, options.chains, options.draws, options.seed))
    sites = [
        v for v in world.state.program.variables.values() if v.kind in ("sample", "deterministic")
    ]
    outputs = [
        Output(v.name, "natural" if v.kind == "deterministic" else lambda _, x: x) for v in sites
    ]
    try:
        world.state.compute(outputs, slice(_CHECKED_DRAWS))
    except QueryError as error:
        problems = (*posterior.diagnostics.problems, str(error))
        return replace(posterior, diagnostics=replace(posterior.diagnostics, problems=problems))
    return posterior


def _warn(posterior: sampling.Posterior) -> None:
    if warning := posterior.diagnostics.warning:
        warnings.warn(warning, FitWarning, stacklevel=4)


def _check_fittable(program: Program, table: Table, evidence: Evidence, method: str) -> None:
    spec, variables = program.spec, program.variables
    if program.rows.one_unit and all(v.per_unit for v in variables.values() if v.is_site):
        raise ModelError(
            "This model describes one unit, so its rows share nothing that could be fitted. Put "
            "the sites of a unit inside `with cfpp.units():` and leave the parameters above it. "
            "To condition it as it is, use `abduct`."
        )
    for name, parameter in spec.parameters.items():
        site = program.carried[name].name if name in program.carried else None
        is_required = parameter.default is parameter.empty and name not in spec.lag_arguments
        if is_required and not spec.locate(table, name, site):
            raise missing_argument(spec, table, name)
    for name, columns in spec.columns.items():
        if not spec.locate(table, name):
            column = each(columns)[0]
            raise DataError(
                f"`columns` maps {name!r} to {column!r}, which the data does not have. "
                f"{nearest(column, list(table.entries))}"
            )
    sites = [v for v in variables.values() if v.is_site and v.per_unit]
    seen = {
        v.name
        for v in variables.values()
        if v.is_site and (v.name in (*evidence.values, *evidence.bounds) or v.kind == "factor")
    }
    if evidence.design.selected:
        seen -= {evidence.selection_site(program).name}
    if not seen:
        raise observes_nothing(program, table)
    if program.loose_weights:
        raise ModelError(
            "The model uses a torch module with trainable weights that Pyro does not know of. To "
            "learn them, register it with `pyro.module(name, module)` and fit by SVI. To keep them "
            "as they are, call `module.requires_grad_(False)`."
        )
    if program.params and method == "nuts":
        raise ModelError(
            f"NUTS cannot learn the point parameters {listing(program.params)}. Give them priors "
            "with `pyro.sample`, freeze them, or use `method='svi'`."
        )
    carried = evidence.timeline.needed_later if evidence.timeline else ()
    informed = program.ancestors({*seen, *evidence.values, *carried})
    for v in (v for v in sites if v.kind == "sample" and v.name not in informed):
        idle = [
            k
            for k in program.ancestors([v.name]) - informed
            if variables[k].kind == "sample" and not variables[k].per_unit
        ]
        if idle:
            warnings.warn(
                f"Site {v.name!r} has no data and nothing observed depends on it, so "
                f"{listing(sorted(idle))} will stay at the prior. If it has a column, map it with "
                "`SCM(model, columns=...)`.",
                FitWarning,
                stacklevel=4,
            )
