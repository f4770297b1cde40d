"""The posterior's log density as a function of one flat, unconstrained vector."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import transform_to

from cfpp.compiling.compiled import Compiled
from cfpp.compiling.toolchain import NoCompiler
from cfpp.errors import CfppError, FitError, ModelError, listing, slow_path
from cfpp.inference import optimise
from cfpp.inference.density.elimination import MAX_TABLE, TooWide, grid
from cfpp.inference.density.integrals import RowIntegrals
from cfpp.inference.density.row_likelihood import Evaluation, RowLikelihood, State
from cfpp.inference.density.sample_likelihood import SampleLikelihood
from cfpp.inference.density.terms import NEVER, Key, free_shape
from cfpp.inference.density.unknowns import Unknowns, domain
from cfpp.noise import keyed
from cfpp.runtime.isolation import isolated
from cfpp.runtime.tiles import spans

Density = Callable[[np.ndarray], tuple[float, np.ndarray]]
Evaluated = tuple[np.ndarray, np.ndarray]
_START_ATTEMPTS = 400  # random vectors, in the search for one at which the data is possible


def at_each(density: Density, vectors: np.ndarray) -> Evaluated:
    """The values and the gradients at several vectors."""
    values, slopes = np.empty(len(vectors)), np.empty(vectors.shape)
    for i, x in enumerate(vectors):
        values[i], slopes[i] = density(x)
    return values, slopes


class Sizes(NamedTuple):
    """The lengths of the three parts of a `LogDensity`'s vector, in their order."""

    shared: int
    free: int
    params: int

    @property
    def latents(self) -> int:
        return self.shared + self.free


class LogDensity:
    """The posterior's log density, up to a constant, and its gradient.

    Its vector holds the shared latents, then the units' free cells, then any learned params.
    """

    def __init__(
        self,
        unknowns: Unknowns,
        params: dict[str, Tensor],
        learn_params: bool,
        rows: Tensor | None = None,
        weight: float = 1.0,
        merge: bool = True,
    ) -> None:
        """With `rows`, only those count, each `weight` times. See `RowLikelihood` for `merge`."""
        self.unknowns, self.program = unknowns, unknowns.program
        self.rows = rows = torch.arange(unknowns.roles.n) if rows is None else rows
        with isolated():
            self.sample = SampleLikelihood(unknowns, rows, merge)
        sampled = {} if unknowns.are_integrated else unknowns.free
        self.free = {name: mask[rows] for name, mask in sampled.items()}
        of_rows = unknowns.evidence.weights
        self.weights = self.sample.kind.bincount(of_rows if of_rows is None else of_rows[rows])
        self.weights = self.weights.double() * weight
        latents = unknowns.roles.shared_latents
        self.shared = {v.name: free_shape(v) for v in latents if not v.discrete}
        self.params = params
        self.transforms = {
            k: transform_to(p.constraint) for k, p in self.program.params.items() if learn_params
        }
        self._starts = {k: t.inv(params[k]) for k, t in self.transforms.items()}
        self.sizes = Sizes(
            shared=sum(map(math.prod, self.shared.values())),
            free=sum(int(mask.sum()) for mask in self.free.values()),
            params=sum(start.numel() for start in self._starts.values()),
        )
        self.dim = sum(self.sizes)
        self.choices = self._choices([v for v in latents if v.discrete])

    @property
    def likelihood(self) -> RowLikelihood:
        return self.sample.evidence.likelihood

    def _choices(self, variables: Sequence[Any]) -> dict[str, Tensor]:
        """Every joint value of the discrete shared latents, over (choices, ...)."""
        domains, counts = [], []
        for v in variables:
            domains.append(domain(v, MAX_TABLE))
            counts.append(v.example.numel() if v.elementwise else 1)
        try:
            table = grid(
                [len(d) for d, count in zip(domains, counts, strict=True) for _ in range(count)]
            )
        except TooWide:
            raise ModelError(
                f"Summing over the shared discrete {listing(v.name for v in variables)} would take "
                f"more than {MAX_TABLE:,} combinations. Use a continuous prior, or a smaller range."
            ) from None
        parts = zip(variables, domains, table.split(counts, 1) if counts else (), strict=True)
        return {v.name: values[index].reshape(-1, *v.shape) for v, values, index in parts}

    def state(self, x: Tensor) -> State:
        """Unpack vectors over (draws, dim). Params are taken from the first."""
        lengths = [*map(math.prod, self.shared.values())]
        lengths += [int(mask.sum()) for mask in self.free.values()]
        parts = iter(x.split([*lengths, *(s.numel() for s in self._starts.values())], 1))
        shared: dict[Hashable, Tensor] = {
            Key("free", name): next(parts).reshape(len(x), *shape)
            for name, shape in self.shared.items()
        }
        free = {}
        for name, mask in self.free.items():
            part = next(parts)
            if not mask.all():
                blank = x.new_zeros(len(x), mask.numel())
                part = blank.index_copy(1, mask.flatten().nonzero()[:, 0], part)
            free[name] = part.reshape(len(x), *mask.shape)
        learned = {
            k: t(next(parts)[0].reshape(self._starts[k].shape)) for k, t in self.transforms.items()
        }
        return State(shared, self.params | learned, free)

    def evaluate(self, x: Tensor) -> tuple[Tensor, Evaluation]:
        """The log density at one vector, for each choice of the discrete shared latents."""
        state = self.state(x[None])
        evaluation = self.sample(State({**state.shared, **self.choices}, state.params, state.free))
        return evaluation.shared + (evaluation.rows * self.weights).sum(1), evaluation

    def shared_values(self, state: State, count: int, seed: int) -> dict[str, Tensor]:
        """The shared latents in each draw, with the discrete ones drawn from their conditional."""
        names = tuple(v.name for v in self.unknowns.roles.shared_latents)
        choices = max(map(len, self.choices.values()), default=1)
        parts = []
        with isolated(), torch.no_grad():
            likelihood, variables = self.likelihood, self.program.variables
            behind = self.program.ancestors(names)
            from_rows = any(variables[name].per_unit for name in behind)
            if self.program.rows.can_split(behind) and not (self.choices or from_rows):
                # No row bears on them, so a few will do, whatever they read of other rows.
                unknowns = self.unknowns.of_independent_rows
                likelihood = RowLikelihood(unknowns, self.rows[:2])
                state = State(state.shared, state.params, {})
            for part in spans(slice(0, count), likelihood.width * choices) if names else ():
                draws = torch.arange(part.start, part.stop)
                draw, choice = torch.cartesian_prod(draws, torch.arange(choices)).T
                shared = {k: a[draw] for k, a in state.shared.items()}
                shared |= {k: a[choice] for k, a in self.choices.items()}
                each = State(shared, state.params, {k: a[draw] for k, a in state.free.items()})
                if not self.choices:
                    parts.append(likelihood.shared_values(each, names))
                    continue
                evaluation = self.sample(each, values=names)
                total = (evaluation.shared + evaluation.rows @ self.weights).nan_to_num(
                    NEVER, NEVER, NEVER
                )
                below = total.reshape(-1, choices).softmax(1).cumsum(1)[:, :-1]
                u = keyed.uniform(keyed.key(seed, "choice"), draws, torch.tensor(0))
                chosen = torch.arange(len(draws)) * choices + (below < u[:, None]).sum(1)
                parts.append({name: evaluation.results[name][chosen] for name in names})
        return {name: torch.cat([part[name] for part in parts]) for name in names}

    @property
    def _inputs(self) -> Sequence[Tensor]:
        """What the trace is given on each call, after the vector."""
        return ()

    def _with_gradient(self, x: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            total, _ = self.evaluate(x)
            total = (
                torch.where(total > NEVER, total, NEVER).logsumexp(0) if self.choices else total[0]
            )
            gradient = (
                torch.autograd.grad(total, x)[0] if total.requires_grad else torch.zeros_like(x)
            )
        return total.detach(), gradient

    def eager(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        try:
            with isolated():
                total, gradient = self._with_gradient(torch.tensor(x), *self._inputs)
        except (torch.linalg.LinAlgError, OverflowError):
            return -np.inf, np.zeros_like(x)
        return _finite(total, gradient)

    @cached_property
    def centre(self) -> np.ndarray:
        """A vector at which the data is possible, near the prior's median if it can be."""
        params = [start.flatten() for start in self._starts.values()]
        zeros = torch.cat([torch.zeros(self.sizes.latents, dtype=torch.float64), *params])
        with isolated(), torch.no_grad():
            state = self.state(zeros[None])
            first = {name: values[:1] for name, values in self.choices.items()}
            drawn = self.likelihood.forward(
                State({**state.shared, **first}, state.params, state.free)
            )
        parts = [drawn[name].flatten() for name in self.shared]
        parts += [drawn[name][0][mask] for name, mask in self.free.items()]
        median = torch.cat([zeros[:0], *parts, *params]).nan_to_num(0, 0, 0).cpu().numpy()
        best = max(median, zeros.cpu().numpy(), key=lambda x: self.eager(x)[0])
        rng, tried = np.random.default_rng(0), best
        for attempt in range(_START_ATTEMPTS if self.dim else 0):
            if self.eager(tried)[0] > -np.inf:
                return tried
            # In turn: one length of step or a length for each coordinate, from either origin.
            lengths = self.dim if attempt % 2 else 1
            origin = median if attempt % 4 < 2 else zeros.cpu().numpy()
            tried = origin + rng.normal(size=self.dim) * 10 ** rng.uniform(-3, 1, size=lengths)
        with isolated(), torch.no_grad():
            total, evaluation = self.evaluate(torch.tensor(best))
            try:
                # Whoever makes `AdaptiveIntegrals` also sets the centre, so none is searched for.
                assert isinstance(self.sample.evidence, RowIntegrals)
                self.sample.evidence.check(evaluation, in_every_draw=True)
            except CfppError as error:
                searched = " No parameters were found that allow it." if self.dim else ""
                raise type(error)(f"{error}{searched}") from None
        if not self.dim and total.max() > NEVER / 2:
            return best
        bad = [name for name, term in evaluation.terms.items() if not (term > NEVER / 2).any()]
        raise FitError(
            f"No starting point was found: the density{f' of {listing(bad)}' if bad else ''} or "
            "its gradient is not finite. Check the priors and any evidence on shared sites, and "
            "look for a square root, logarithm or division at zero."
        )

    @cached_property
    def _traced(self) -> Compiled | str:
        """The traced graph, or why there is none."""
        observed = {k for k, a in self.unknowns.evidence.values.items() if not a.isnan().any()}
        steering = [
            s.name
            for s in self.program.branched
            if s.origin != "argument" and s.name not in observed
        ]
        if steering:
            names = listing(sorted(set(steering)))
            return f"Python reads the value of {names}, as in `if` or `.item()`"
        try:
            with isolated():
                return Compiled(self._with_gradient, [torch.tensor(self.centre), *self._inputs])
        except NoCompiler as error:
            return str(error)
        except (RuntimeError, TypeError, ValueError) as error:
            return f"torch cannot trace it ({str(error).splitlines()[0][:150]})"

    def _compiled(self, compiled: Compiled, otherwise: Density) -> Density:
        run = compiled.runner()

        def density(x: np.ndarray) -> tuple[float, np.ndarray]:
            try:
                return _finite(*run(torch.from_numpy(x), *self._inputs))
            except RuntimeError:  # such as a matrix that is not positive definite
                return otherwise(x)

        return density

    @cached_property
    def scale(self) -> np.ndarray:
        """A step in each coordinate that changes the log density by about 1."""
        graph = self._traced
        density = self.eager if isinstance(graph, str) else self._compiled(graph, self.eager)
        return optimise.natural_scale(density, self.centre)

    def nearby(self, rng: np.random.Generator, density: Density | None = None) -> np.ndarray:
        """A random vector around the centre at which the `density`, or the eager one, is finite."""
        radius = np.minimum(20 * self.scale, np.maximum(self.scale, 1))
        for shrink in 0.5 ** np.arange(30):
            x = self.centre + rng.uniform(-1, 1, self.dim) * radius * shrink
            if (density or self.eager)(x)[0] > -np.inf:
                return x
        return self.centre

    @cached_property
    def route(self) -> str:
        """The fastest way to get the gradient that is right: "traced", "eager" or "numeric"."""
        rng, graph = np.random.default_rng(0), self._traced
        probes = [(x, *self.eager(x)) for x in (self.nearby(rng) for _ in range(3))]
        route, reason = "traced", ""
        if sum(not self._slope_holds(*probe, rng) for probe in probes) > 1:
            route = "numeric"
            reason = "its gradient is lost, as by `.item()`, `.numpy()` or `.detach()`"
        elif isinstance(graph, str):
            route, reason = "eager", graph
        elif not all(self._agrees(self._compiled(graph, _nowhere), *probe) for probe in probes):
            route, reason = "eager", "the compiled code gives other numbers than the model does"
        if reason:
            slow_path(f"The model is fitted without compiling it, because {reason}.")
        return route

    def _slope_holds(
        self, x: np.ndarray, value: float, gradient: np.ndarray, rng: np.random.Generator
    ) -> bool:
        step = 1e-4 * self.scale * rng.choice([-1, 1], self.dim)
        rise = (self.eager(x + step)[0] - self.eager(x - step)[0]) / 2
        allowed = 1e-3 * np.linalg.norm(gradient * step) + 1e-12 * abs(value) + 1e-9
        return not (np.isfinite(rise) and abs(rise - gradient @ step) > allowed)

    def _agrees(self, density: Density, x: np.ndarray, value: float, gradient: np.ndarray) -> bool:
        other, slope = density(x)
        steep = np.abs(gradient * self.scale).max()
        # Far in a tail, a slope is a ratio of two densities, and has the rounding of their logs.
        tolerance = min(1e-5 + 1e-13 * abs(value), 0.01)
        return bool(
            np.isclose(other, value, rtol=1e-9)
            and np.abs((slope - gradient) * self.scale).max() <= tolerance * (1 + steep)
        )

    def _numeric(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        def value(x: np.ndarray) -> float:
            with isolated(), torch.no_grad():
                return float(self.evaluate(torch.tensor(x))[0].logsumexp(0))

        steps = np.diag(1e-5 * self.scale)
        slopes = [(value(x + h) - value(x - h)) / (2 * h.sum()) for h in steps]
        return _finite(
            torch.tensor(self.eager(x)[0], dtype=torch.float64),
            torch.tensor(slopes, dtype=torch.float64),
        )

    def density(self) -> Density:
        """The log density and its gradient. Each thread needs its own."""
        if self.route == "traced":
            return self._compiled(self._traced, self.eager)  # type: ignore[arg-type]
        return self.eager if self.route == "eager" else self._numeric

    @property
    def machine_code(self) -> Compiled | None:
        """The density as machine code, if it needs nothing else."""
        compiled = self._traced
        if self.route != "traced" or isinstance(compiled, str) or compiled.foreign:
            return None
        return compiled

    @property
    def hindrance(self) -> str:
        """Why a traced density still needs Python, if it does."""
        compiled = self._traced
        if self.route != "traced" or isinstance(compiled, str) or not compiled.foreign:
            return ""
        names = dict.fromkeys("SciPy" if name == "call" else name for name in compiled.foreign)
        return f"it uses {listing(names)}"


def _nowhere(x: np.ndarray) -> tuple[float, np.ndarray]:
    return -np.inf, np.zeros_like(x)


def _finite(total: Tensor, gradient: Tensor) -> tuple[float, np.ndarray]:
    value, slope = total.item(), gradient.cpu().numpy()
    if NEVER / 2 < value < np.inf and math.isfinite(slope.sum()):
        return value, slope
    return -np.inf, np.zeros_like(slope)
