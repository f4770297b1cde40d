"""SVI with a guide other than the default, on Pyro's ELBO."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoGuide, AutoGuideList
from pyro.infer.autoguide.initialization import InitMessenger, init_to_value
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.nn.utils import parameters_to_vector
from tqdm import tqdm

from cfpp.errors import FitError, listing
from cfpp.handlers.sites import Site, kind
from cfpp.inference import gaussian, health, optimise
from cfpp.inference.guides import Amortised
from cfpp.inference.health import Diagnostics
from cfpp.inference.latents import Collapsed, latents
from cfpp.inference.options import Options
from cfpp.inference.potential import Potential, at_each
from cfpp.program.arithmetic import Arithmetic
from cfpp.program.isolation import isolated
from cfpp.program.tiles import spans

_BATCH_SIZE = 256
_PARTICLES = (3, 16)  # run one by one, or all at once


class _Rows(Messenger):
    """Sizes `cfpp.units()` in a guide."""

    def __init__(self, n: int) -> None:
        super().__init__()
        self.n = n

    def _pyro_unit_count(self, msg: Site) -> None:
        msg["value"] = self.n


def _is_factory(guide: Any) -> bool:
    made_by = guide.func if isinstance(guide, functools.partial) else guide
    return inspect.isclass(made_by) or (
        inspect.isfunction(guide) and list(inspect.signature(guide).parameters) == ["model"]
    )


@contextmanager
def _as_guide(
    guide: Any, model: Collapsed, start: dict[str, Tensor]
) -> Iterator[Callable[[], Any]]:
    """The user's guide as a function of no arguments, for the conditioned model."""
    program, evidence = model.program, model.unknowns.evidence
    guide = guide(model) if _is_factory(guide) else guide
    if not callable(guide):
        raise FitError(f"`guide` is a Pyro guide, an AutoGuide or 'amortised', not {guide!r}.")
    if not isinstance(guide, AutoGuide):

        def call() -> Any:
            held = {a: evidence.values.get(v.name) for a, v in program.carried.items()}
            fed = {
                a: None if value is None else program.feed(a, value) for a, value in held.items()
            }
            with _Rows(model.n), Arithmetic(None):
                return guide(**program.constants, **fed)

        yield call
        return
    if isinstance(guide, AutoGuideList):
        if guide.model is not model:
            raise FitError(
                "Pass an AutoGuideList as a function that builds it: `guide=lambda model: ...`."
            )
        yield guide
        return
    # An AutoGuide made on the bare model would take the observed sites for latents.
    own, guide._model = guide._model, (InitMessenger(init_to_value(values=start))(model),)
    try:
        yield guide
    finally:
        guide._model = own


def _train(
    model: Collapsed, guide: Callable[[], Any], options: Options, amortised: bool, tick: Any
) -> optimise.Climb:
    """Leaves the trained values in the param store."""
    # Only an AutoGuide is sure to broadcast over particles.
    vectorised = isinstance(guide, AutoGuide)
    particles = 1 if amortised else _PARTICLES[vectorised]
    elbo = Trace_ELBO(particles, max_plate_nesting=4, vectorize_particles=vectorised)
    with poutine.trace(param_only=True) as seen:
        elbo.loss(model, guide)
    store = pyro.get_param_store()
    names = list(seen.trace.nodes)
    params = [store[name].unconstrained() for name in names]

    def assign(x: np.ndarray) -> None:
        for param, part in zip(
            params, torch.tensor(x).split([p.numel() for p in params]), strict=True
        ):
            param.data.copy_(part.view_as(param))

    def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        assign(x)
        loss = elbo.differentiable_loss(model, guide)
        slopes = torch.autograd.grad(loss, params, materialize_grads=True)
        slope = -torch.cat([s.flatten() for s in slopes]).double().cpu().numpy()
        return (
            (-loss.item(), slope)
            if np.isfinite(loss.item() + slope.sum())
            else (-np.inf, np.zeros_like(x))
        )

    def same_noise(x: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.random.fork_rng(devices=[]):
            return objective(x)

    def scale_at(x: np.ndarray) -> np.ndarray:
        natural = np.split(
            optimise.natural_scale(same_noise, x), np.cumsum([p.numel() for p in params])[:-1]
        )
        rules, scales = store._constraints, []
        for name, param, own in zip(names, params, natural, strict=True):
            if amortised and name not in model.program.points:  # already in natural units
                own = np.full_like(own, 0.05 if name.endswith(("weight", "bias")) else 0.5)
            elif amortised or rules[name] is not torch.distributions.constraints.real:
                # Where a scale is far too small the ELBO is flat, yet long steps would overshoot.
                own = np.minimum(own, np.maximum(param.detach().abs().flatten().cpu().numpy(), 1))
            scales.append(own)
        return np.concatenate(scales)

    x = parameters_to_vector(params).detach().double().cpu().numpy()
    tolerance = optimise.tolerance(amortised or model.program.has_modules, model.n // 4)
    first = options.max_steps // 10 * (not amortised)
    if first:  # the right step sizes show only once the guide has about the right spread
        x = optimise.adam(objective, x, scale_at(x), min(first, 400), tolerance, tick).x
    climb = optimise.adam(objective, x, scale_at(x), options.max_steps - first, tolerance, tick)
    assign(climb.x)
    return climb


def _drawn(model: Collapsed, guide: Callable[[], Any], count: int) -> tuple[Tensor, Tensor]:
    """Vectors from a guide, and their log density."""
    points, sites, vectors, log_q = model.points(), latents(model.whole), [], []
    for i in range(count):
        trace = poutine.trace(guide).get_trace()
        vectors.append(
            model.vectors(
                model.whole, {s.name: trace.nodes[s.name]["value"] for s in sites}, points
            )
        )
        if i < health.CHECKED:
            log_q.append(trace.log_prob_sum() + sum(s.value(vectors[-1])[1][0] for s in sites))
    return torch.cat(vectors), torch.tensor(log_q)


def _check_sites(model: Collapsed, guide: Callable[[], Any]) -> None:
    nodes = poutine.trace(guide).get_trace().nodes
    drawn = {
        k
        for k, site in nodes.items()
        if site["type"] == "sample"
        and kind(site) in ("sample", "deterministic")
        and not site["infer"].get("is_auxiliary")
        and not site["is_observed"]
    }
    wanted = {site.name for site in latents(model.whole)}
    if wanted != drawn:
        raise FitError(
            f"The guide must draw exactly the continuous latents, {listing(sorted(wanted), 20)}, "
            f"but it draws {listing(sorted(drawn), 20)}. Discrete ones are summed out, and "
            "`<name>_free` holds the unobserved cells of a partly observed site, unconstrained."
        )


def fit(potential: Potential, options: Options) -> tuple[np.ndarray, Diagnostics, Any]:
    """Vectors from the trained guide, how it went, and the guide if it is an encoder."""
    count, amortised = options.chains * options.draws, isinstance(options.guide, str)
    if (amortised and options.guide not in ("amortised", "amortized")) or (
        options.batch_size and not amortised
    ):
        raise FitError(
            "The only guide with a name is 'amortised', and a guide of your own takes no "
            "`batch_size`."
        )
    # Copies, so that the user's modules keep their weights.
    points = {k: point._replace(weight=None) for k, point in potential.program.points.items()}
    model = Collapsed(
        potential.unknowns, (options.batch_size or _BATCH_SIZE) if amortised else None
    )
    model.whole = potential
    with (
        isolated(options.seed),
        tqdm(desc="SVI", unit=" steps", disable=not options.progress, mininterval=0.5) as bar,
    ):
        model.program = replace(potential.program, points=points)
        encoder = None
        if amortised:
            network = Amortised(model)
            encoder = network.encoder
            climb = _train(model, lambda: network(model), options, True, bar.update)
            with torch.no_grad():
                parts = [
                    (*network.draw(potential, s.stop - s.start), encoder.whitened)
                    for s in spans(slice(0, count), model.n * 16)
                ]
                x, log_q, encoder.whitened = (torch.cat(part) for part in zip(*parts, strict=True))
                x = torch.cat([x, model.points().expand(count, -1)], 1)
        else:
            warm = gaussian.warm_start(
                potential, potential.density(), np.random.default_rng(options.seed), bar.update
            )
            centre = torch.tensor(warm.x)[None]
            for name, value in potential.state(centre).points.items():
                points[name] = points[name]._replace(initial=value)
            start = {site.name: site.value(centre)[0][0] for site in latents(potential)}
            with _as_guide(options.guide, model, start) as guide:
                _check_sites(model, guide)
                climb = _train(model, guide, options, False, bar.update)
                with torch.no_grad():
                    x, log_q = _drawn(model, guide, count)
    vectors = x.cpu().numpy()
    found = at_each(potential.density(), vectors[: health.checked_draws(potential)])
    return vectors, health.of_guide(potential, vectors, log_q.cpu().numpy(), found, climb), encoder
