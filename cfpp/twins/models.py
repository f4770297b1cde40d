"""`condition` and `twin_world`: Pyro models whose inference is that of the factual world alone."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from torch import Tensor

from cfpp.errors import DataError, QueryError
from cfpp.handlers import sites
from cfpp.handlers.condition import ConditionMessenger
from cfpp.handlers.sites import Model
from cfpp.inference.svi.latents import latents
from cfpp.noise import Noise
from cfpp.twins.model_call import Binding, emit, outer_conditions
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.do_arguments import intervene
from cfpp.worlds.intervention import Intervention
from cfpp.worlds.lazy.tiled_outputs import gather
from cfpp.worlds.plan import Output, Plan

_DEFAULTS: Mapping[str, Any] = {"batch_size": None, "noise": {}, "interference": False}


def _same(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    return a.keys() == b.keys() and all(
        a[k] is b[k]
        or (isinstance(a[k], int | float | str) and type(a[k]) is type(b[k]) and a[k] == b[k])
        for k in a
    )


class Conditioned:
    """A model given evidence of any kind."""

    def __init__(self, model: Model, data: Mapping[str, Any], **options: Any) -> None:
        if isinstance(model, TwinWorld):
            raise QueryError(
                "Condition the model first: `twin_world(condition(model, data), do=...)`."
            )
        inner = model if isinstance(model, Conditioned) else None
        self.model: Model = inner.model if inner else model
        self.data: dict[str, Any] = {**(inner.data if inner else {}), **data}
        self.options: dict[str, Any] = {
            **(inner.options if inner else _DEFAULTS),
            **{k: v for k, v in options.items() if v},
        }
        self.__signature__ = sites.signature(self.model)
        self._bindings: dict[bool, tuple[Mapping[str, Any], list[int], Binding]] = {}

    def _bound(self, arguments: Mapping[str, Any], extra: Mapping[str, Any]) -> Binding:
        key = {**arguments, **{f"site {name}": value for name, value in extra.items()}}
        versions = [
            v._version for v in (*key.values(), *self.data.values()) if isinstance(v, Tensor)
        ]
        last = self._bindings.get(bool(extra))
        if not (last and _same(last[0], key) and last[1] == versions):
            earlier = last[2] if last and last[0].keys() == key.keys() else None
            last = (
                key,
                versions,
                Binding.of(self.model, arguments, {**self.data, **extra}, self.options, earlier),
            )
            self._bindings[bool(extra)] = last
        return last[2]

    def bind(self, *args: Any, **kwargs: Any) -> Binding:
        """Reading the model takes a moment, so it is done again only when the arguments change."""
        return self._bound(self.__signature__.bind(*args, **kwargs).arguments, {})

    def _run(self, args: Any, kwargs: Any, twin: bool) -> tuple[Any, Abduction | None, Binding]:
        binding, outside = self.bind(*args, **kwargs), outer_conditions()
        known = {site.name for site in latents(binding.collapsed.whole)} if outside else set()
        variables = binding.program.variables
        extra = {
            k: v
            for k, v in outside.items()
            if k in variables and variables[k].is_site and k not in known
        }
        binding = self._bound(binding.arguments, extra) if extra else binding
        # Pyro's samplers pass positions this way, and read nothing but the density.
        sampling = any(isinstance(v, Tensor) and v.requires_grad for v in outside.values())
        return *binding.run(derive=not sampling, twin=twin), binding

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(args, kwargs, twin=False)[0]


class TwinWorld(Conditioned):
    """A conditioned model that also records its counterfactual."""

    def __init__(self, model: Model, do: Mapping[str, Any], suffix: str, **options: Any) -> None:
        self.worlds = {suffix: dict(do)}
        if isinstance(model, TwinWorld):
            if suffix in model.worlds:
                raise QueryError(f"The suffix {suffix!r} is taken. Give each twin world its own.")
            self.worlds = model.worlds | self.worlds
            model = Conditioned(model.model, model.data, **model.options)
        super().__init__(model, {}, **options)
        self._interventions: tuple[Binding, dict[str, tuple[Intervention, ...]]] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result, abduction, binding = self._run(args, kwargs, twin=True)
        if abduction is None:
            return result
        if self._interventions is None or self._interventions[0] is not binding:
            self._interventions = (
                binding,
                {suffix: self._parse(abduction, do) for suffix, do in self.worlds.items()},
            )
        variables, n = abduction.program.variables, len(abduction.units)
        noises: dict[str, Tensor] = {}
        for suffix, interventions in self._interventions[1].items():
            noises |= self._emit_world(abduction, interventions, suffix)
        for name, noise in noises.items():
            if f"{name}_noise" not in variables:
                emit(f"{name}_noise", variables[name], noise, n)
        return result

    @staticmethod
    def _emit_world(
        abduction: Abduction, interventions: tuple[Intervention, ...], suffix: str
    ) -> dict[str, Tensor]:
        """Record one world's variables as sites, and return the noise of those that it reran."""
        variables = abduction.program.variables
        reached = abduction.program.descendants(s.target.variable.name for s in interventions)
        shown = [
            v
            for v in variables.values()
            if v.name in reached or (v.is_site and v.per_unit and v.kind != "factor")
        ]
        outputs = [Output(v.name) for v in shown]
        outputs += [
            Output(v.name, "noise")
            for v in shown
            if v.kind == "sample" and v.name in reached and not v.noise_problem
        ]
        gathered, noises = gather(Plan(abduction, interventions, outputs)), {}
        for output, (values, _) in zip(outputs, gathered, strict=True):
            name = output.variable
            if output.what == "noise":
                noises[name] = values
            elif name + suffix in variables:
                raise QueryError(
                    f"The model already has {name + suffix!r}. Choose another `suffix`."
                )
            else:
                emit(name + suffix, variables[name], values, len(abduction.units))
        return noises

    @staticmethod
    def _parse(abduction: Abduction, do: Mapping[str, Any]) -> tuple[Intervention, ...]:
        interventions, grid = intervene(abduction, (), {}, do)
        if grid:
            raise QueryError(
                "A twin world takes one value for each unit. For a grid, use `World.do`."
            )
        return interventions


class _Condition(ConditionMessenger):
    """What `cfpp.condition` returns when it is given no model: a decorator or a context manager."""

    def __init__(self, data: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        super().__init__(data)
        self.options = options

    def __call__(self, fn: Model) -> Model:
        return Conditioned(fn, self.data, **self.options)


def condition(
    fn: Model | Mapping[str, Any] | None = None,
    data: Mapping[str, Any] | None = None,
    *,
    batch_size: int | None = None,
    interference: bool = False,
) -> Any:
    """Condition a Pyro model on any evidence: as a function, a decorator or a context manager.

    Inference then sees only the continuous latents that the evidence bears on. Discrete ones are
    summed out, equations are solved for their noise, and intervals are integrated. All of those
    are recorded as deterministic sites, drawn from their exact conditional.

    Parameters
    ----------
    fn
        The model. Leave it out to get a decorator or context manager.
    data
        Values by site name. They may have NaN or `pandas.Interval` cells, and may be for
        deterministic sites. As a context manager it takes only exact values of sample sites.
    batch_size
        The rows in each minibatch, for `TwinWorldGuide(..., amortised=True)`.
    interference
        As in `SCM`.

    Returns
    -------
    callable or context manager
        The conditioned model, which takes the same arguments and works with Pyro's own inference.

    Raises
    ------
    cfpp.errors.DataError
        If no evidence is given, or it is impossible under the model.

    Examples
    --------
    >>> given = cfpp.condition(model, {"y": [1.0, pd.Interval(2, np.inf)]})
    >>> trace = pyro.poutine.trace(given).get_trace(torch.zeros(2))
    >>> bool(trace.nodes["y"]["value"][1] > 2)
    True
    """
    if isinstance(fn, Mapping | pd.DataFrame):
        fn, data = None, fn
    if not isinstance(data, Mapping | pd.DataFrame):
        raise DataError(
            "`condition` needs evidence by name, as in `cfpp.condition(model, {'y': 3.0})`."
        )
    handler = _Condition(
        dict(data.items()), {"batch_size": batch_size, "interference": interference}
    )
    return handler if fn is None else handler(fn)


def twin_world(
    model: Model,
    do: Mapping[str, Any],
    suffix: str = "_cf",
    *,
    noise: Mapping[str, Noise] | None = None,
    interference: bool = False,
) -> Model:
    """A model that runs the factual world, then the world under `do` with the same noise.

    The counterfactual of site `y` is the deterministic site `y_cf`, and its noise is `y_noise`.
    They add no density, so inference on the twin model is inference on the factual one.

    Parameters
    ----------
    model
        A model, usually from `cfpp.condition`, though `obs=` works too.
    do
        As in `World.do`.
    noise, interference
        As in `SCM`.
    suffix
        What is added to a site's name for its counterfactual.

    Returns
    -------
    callable
        A Pyro model with the same arguments.

    Raises
    ------
    cfpp.errors.QueryError
        If the model already has a site with that suffix, or a value in `do` is a grid.

    Notes
    -----
    It rests on the coupling: a unit is taken to keep its noise in both worlds, which no data can
    test.

    Examples
    --------
    >>> twin = cfpp.twin_world(cfpp.condition(model, {"y": [1.0, 2.0]}), do={"t": 1})
    >>> "y_cf" in pyro.poutine.trace(twin).get_trace(torch.zeros(2)).nodes
    True
    """
    return TwinWorld(model, do, suffix, noise=noise, interference=interference)
