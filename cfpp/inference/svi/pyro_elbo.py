"""SVI with a guide other than the default, on Pyro's ELBO."""

import copy
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide, AutoGuideList
from pyro.infer.autoguide.initialization import InitMessenger, init_to_value
from pyro.optim import PyroOptim
from pyro.params.param_store import _MODULE_NAMESPACE_DIVIDER
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.nn.utils import parameters_to_vector
from tqdm import tqdm

from cfpp.errors import FitError, listing
from cfpp.handlers.sites import Site, kind
from cfpp.inference import diagnostics, optimise
from cfpp.inference.density.log_density import LogDensity, at_each
from cfpp.inference.density.unknowns import Unknowns
from cfpp.inference.diagnostics import Diagnostics
from cfpp.inference.sampler_options import SamplerOptions
from cfpp.inference.svi import gaussian
from cfpp.inference.svi.guides import Amortised
from cfpp.inference.svi.latents import Collapsed, latents
from cfpp.inference.svi.traced_guides import Elbo, Guide, sped_up
from cfpp.runtime.arithmetic import Arithmetic
from cfpp.runtime.isolation import isolated
from cfpp.runtime.snapshot import snapshot
from cfpp.runtime.tiles import spans
from cfpp.structure.variables import Program

AMORTISED = "amortised", "amortized"
_BATCH_SIZE = 256
_FINAL_STEPS = 400  # on the whole table
_MIN_STEPS = 1000  # with the user's optimiser
_LOOPED_PARTICLES, _VECTORISED_PARTICLES = 3, 16


class _AroundGuide(Messenger):
    """Sizes `cfpp.units()` in a guide, and makes the weights of its modules float64."""

    def __init__(self, n: int) -> None:
        super().__init__()
        self.n = n

    def _pyro_unit_count(self, msg: Site) -> None:
        msg["value"] = self.n

    def _pyro_param(self, msg: Site) -> None:
        # Otherwise the param store would hold a widened copy, which the module does not use.
        if isinstance(weight := msg["args"][-1], torch.nn.Parameter):
            with torch._C.DisableTorchFunction():
                weight.data = weight.data.double()


def _is_factory(guide: Any) -> bool:
    made_by = guide.func if isinstance(guide, functools.partial) else guide
    return inspect.isclass(made_by) or (
        inspect.isfunction(guide) and list(inspect.signature(guide).parameters) == ["model"]
    )


@contextmanager
def _as_guide(guide: Any, model: Collapsed, start: dict[str, Tensor]) -> Iterator[Guide]:
    """The user's guide as a function of no arguments, for the conditioned model."""
    program, evidence = model.program, model.unknowns.evidence
    guide = guide(model) if _is_factory(guide) else guide
    if not callable(guide):
        raise FitError(f"`guide` is a Pyro guide, an AutoGuide or 'amortised', not {guide!r}.")
    if not isinstance(guide, AutoGuide):
        guide = snapshot(guide)  # so that the user's modules keep their weights

        def call() -> Any:
            held = {a: evidence.values.get(v.name) for a, v in program.carried.items()}
            fed = {
                a: None if value is None else program.feed(a, value) for a, value in held.items()
            }
            with _AroundGuide(model.n), Arithmetic(None):
                return guide(**program.spec.packed({**program.constants, **fed}))

        yield Guide(call, guide)
        return
    if isinstance(guide, AutoGuideList):
        if guide.model is not model:
            raise FitError(
                "Pass an AutoGuideList as a function that builds it: `guide=lambda model: ...`."
            )
        yield Guide(guide)
        return
    # An AutoGuide made on the bare model would take the observed sites for latents.
    original, guide._model = guide._model, (InitMessenger(init_to_value(values=start))(model),)
    try:
        yield Guide(guide, None if type(guide).__module__.startswith("pyro.") else guide)
    finally:
        guide._model = original


def _is_network_weight(name: str, param: Tensor, guide: Callable[[], Any]) -> bool:
    """Whether a parameter comes from `pyro.module`, or from a `PyroModule` of the user's."""
    is_attribute = isinstance(param, torch.nn.Parameter) and not isinstance(guide, AutoGuide)
    return _MODULE_NAMESPACE_DIVIDER in name or is_attribute


def _train_with_optimiser(
    model: Collapsed, guide: Guide, options: SamplerOptions, tick: Any
) -> optimise.Climb:
    """The steps of stock `SVI`, until the last fifth of them gains nothing on the one before."""
    if not isinstance(options.optimiser, PyroOptim):
        raise FitError(
            "`optimiser` is one from `pyro.optim`, such as `Adam({'lr': 0.001})`, not "
            f"{options.optimiser!r}."
        )
    optimiser = copy.copy(options.optimiser)
    optimiser.optim_objs, optimiser.grad_clip = {}, {}  # the user's keeps its own state
    elbo = Elbo(model, guide.call, particles=1, vectorised=False)
    estimate = elbo.in_pyro if guide.has_state() else elbo.sped_up()
    params = list(elbo.params.values())
    elbos, converged = list[float](), False
    while len(elbos) < options.max_steps and not converged:
        value, *slopes = estimate()
        for param, slope in zip(params, slopes, strict=True):
            param.grad = -slope
        optimiser(params)
        elbos.append(value.item())
        tick()
        if not np.isfinite(elbos[-1]):
            raise FitError(f"The ELBO is not finite at step {len(elbos)}. Lower the learning rate.")
        if len(elbos) >= _MIN_STEPS and len(elbos) % 100 == 0:
            before, now = np.reshape(elbos[-2 * (len(elbos) // 5) :], (2, -1))
            converged = now.mean() <= before.mean()
    return optimise.Climb(np.zeros(0), np.array(elbos), bool(converged))


def _train(
    model: Collapsed, guide: Guide, options: SamplerOptions, tick: Any, ends_on_table: bool = True
) -> optimise.Climb:
    """Leaves the trained values in the param store."""
    amortised = options.guide in AMORTISED
    # Only an AutoGuide is sure to broadcast over particles.
    vectorised = isinstance(guide.call, AutoGuide)
    particles = _VECTORISED_PARTICLES if vectorised else _LOOPED_PARTICLES
    particles = 1 if amortised else particles
    elbo, store = Elbo(model, guide.call, particles, vectorised), pyro.get_param_store()
    names, params = list(elbo.params), list(elbo.params.values())
    estimate = elbo.in_pyro if amortised or guide.has_state() else elbo.sped_up()

    def assign(x: np.ndarray) -> None:
        for param, part in zip(
            params, torch.tensor(x).split([p.numel() for p in params]), strict=True
        ):
            param.data.copy_(part.view_as(param))

    def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        assign(x)
        value, *slopes = estimate()
        slope = torch.cat([s.flatten() for s in slopes]).double().cpu().numpy()
        if np.isfinite(value.item() + slope.sum()):
            return value.item(), slope
        return -np.inf, np.zeros_like(x)

    def same_noise(x: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.random.fork_rng(devices=[]):
            return objective(x)

    def scale_at(x: np.ndarray) -> np.ndarray:
        natural = np.split(
            optimise.natural_scale(same_noise, x), np.cumsum([p.numel() for p in params])[:-1]
        )
        rules, scales = store._constraints, []
        for name, param, step in zip(names, params, natural, strict=True):
            if amortised and name not in model.program.params:  # already in natural units
                step = np.full_like(step, 0.05 if name.endswith(("weight", "bias")) else 0.5)
            elif _is_network_weight(name, param, guide.call) and name not in model.program.params:
                # Adam moves all the weights into a neuron at once, so their steps add up. Hence
                # a step of 1 / fan-in, as in Yang et al. (2021), "Tensor Programs V".
                step = np.minimum(step, min(1 / math.prod(param.shape[1:]), 0.05))
            elif amortised or rules[name] is not torch.distributions.constraints.real:
                # Where a scale is far too small the ELBO is flat, yet long steps would overshoot.
                step = np.minimum(step, np.maximum(param.detach().abs().flatten().cpu().numpy(), 1))
            scales.append(step)
        return np.concatenate(scales)

    x = parameters_to_vector(params).detach().double().cpu().numpy()
    tolerance = optimise.tolerance(amortised or model.program.has_modules, model.n // 4)
    first = 0 if amortised else options.max_steps // 10
    if first:  # the right step sizes show only once the guide has about the right spread
        x = optimise.adam(objective, x, scale_at(x), min(first, 400), tolerance, tick).x
    scale = scale_at(x)
    climb = optimise.adam(objective, x, scale, options.max_steps - first, tolerance, tick)
    if model.batch_size and climb.converged and ends_on_table:
        # The noise of minibatches leaves the shared posterior too narrow and a little off centre.
        model.batch_size = None
        final = optimise.adam(objective, climb.x, scale / 4, _FINAL_STEPS, tolerance, tick)
        climb = optimise.Climb(final.x, np.append(climb.values, final.values), converged=True)
    assign(climb.x)
    return climb


def _drawn(model: Collapsed, guide: Guide, count: int) -> tuple[Tensor, Tensor]:
    """Vectors from a guide, and their log density."""
    params, sites = model.params(), latents(model.whole)

    def one_draw() -> tuple[Tensor, Tensor]:
        trace = poutine.trace(guide.call).get_trace()
        values = {site.name: trace.nodes[site.name]["value"] for site in sites}
        vector = model.vectors(model.whole, values, params)
        log_q = trace.log_prob_sum() + sum(site.value(vector)[1][0] for site in sites)
        return vector, torch.as_tensor(log_q, dtype=torch.float64)

    draw = one_draw if guide.has_state() else sped_up(one_draw, [])
    vectors, log_q = zip(*(draw() for _ in range(count)), strict=True)
    return torch.cat(vectors), torch.stack(log_q)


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


def _with_copies_of_params(program: Program) -> Program:
    """With no `weight`, the param store gets copies, and the model's modules stay as they are."""
    params = {name: param._replace(weight=None) for name, param in program.params.items()}
    return replace(program, params=params)


def params_from_minibatches(unknowns: Unknowns, options: SamplerOptions) -> dict[str, Tensor]:
    """The model's params, trained with the amortised guide and no pass over the whole table."""
    model = Collapsed(unknowns, options.batch_size or _BATCH_SIZE)
    with (
        isolated(options.seed),
        tqdm(desc="SVI", unit=" steps", disable=not options.progress, mininterval=0.5) as bar,
    ):
        model.program = _with_copies_of_params(unknowns.program)
        network = Amortised(model)
        _train(model, Guide(lambda: network(model)), options, bar.update, ends_on_table=False)
        return {name: pyro.param(name).detach().double() for name in model.program.params}


def _fit_amortised(
    model: Collapsed, network: Amortised, options: SamplerOptions, tick: Any
) -> tuple[Tensor, Tensor, optimise.Climb]:
    """Train the network. Gives vectors from it, their log density, and how the training went."""
    count, encoder = options.chains * options.draws, network.encoder
    climb = _train(model, Guide(lambda: network(model)), options, tick)
    with torch.no_grad():
        parts = [
            (*network.draw(model.whole, span.stop - span.start), encoder.whitened)
            for span in spans(slice(0, count), model.n * 16)
        ]
        x, log_q, encoder.whitened = (torch.cat(part) for part in zip(*parts, strict=True))
        return torch.cat([x, model.params().expand(count, -1)], 1), log_q, climb


def _fit_users_guide(
    model: Collapsed, options: SamplerOptions, tick: Any
) -> tuple[Tensor, Tensor, optimise.Climb]:
    """As `_fit_amortised`, for a Pyro guide. It starts from the default guide's warm start."""
    log_density, rng = model.whole, np.random.default_rng(options.seed)
    warm = gaussian.warm_start(log_density, log_density.density(), rng, tick)
    centre = torch.tensor(warm.x)[None]
    warmed = {
        name: model.program.params[name]._replace(initial=value)
        for name, value in log_density.state(centre).params.items()
    }
    model.program = replace(model.program, params=warmed)
    start = {site.name: site.value(centre)[0][0] for site in latents(log_density)}
    with _as_guide(options.guide, model, start) as guide:
        _check_sites(model, guide.call)
        train = _train if options.optimiser is None else _train_with_optimiser
        climb = train(model, guide, options, tick)
        with torch.no_grad():
            return *_drawn(model, guide, options.chains * options.draws), climb


def fit(log_density: LogDensity, options: SamplerOptions) -> tuple[np.ndarray, Diagnostics, Any]:
    """Vectors from the trained guide, how it went, and the guide if it is an encoder."""
    amortised = isinstance(options.guide, str)
    if amortised and options.guide not in AMORTISED:
        raise FitError(
            f"There is no guide named {options.guide!r}. Pass 'amortised', or leave `guide` out."
        )
    if options.batch_size and not amortised:
        raise FitError("A guide of your own takes no `batch_size`. Leave one of the two out.")
    model = Collapsed(
        log_density.unknowns, (options.batch_size or _BATCH_SIZE) if amortised else None
    )
    model.whole = log_density
    with (
        isolated(options.seed),
        tqdm(desc="SVI", unit=" steps", disable=not options.progress, mininterval=0.5) as bar,
    ):
        model.program = _with_copies_of_params(log_density.program)
        encoder = None
        if amortised:
            network = Amortised(model)
            encoder = network.encoder
            x, log_q, climb = _fit_amortised(model, network, options, bar.update)
        else:
            x, log_q, climb = _fit_users_guide(model, options, bar.update)
    vectors = x.cpu().numpy()
    evaluated = at_each(log_density.density(), vectors[: diagnostics.checked_draws(log_density)])
    return (
        vectors,
        diagnostics.of_guide(log_density, vectors, log_q.cpu().numpy(), evaluated, climb),
        encoder,
    )
