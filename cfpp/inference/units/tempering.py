"""Sequential Monte Carlo for the units whose posterior has ridges, walls or several modes.

The sampler is that of Del Moral, Doucet and Jasra (2006).
Independent groups of particles are tempered from a broad reference to the posterior, each under
one draw of what is shared. Every draw then takes a particle, and moves it under its own posterior
until it has forgotten where it began.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cfpp.inference.units import laplace
from cfpp.inference.units.unit_posterior import BlockPosterior

_GROUPS = 4
_PARTICLES = 256  # in a group, at least
_TWINS = 256  # further chains, each under the same draw as another, to measure mixing
_SEARCHES, _MODES = 64, 4  # searches for modes, and how many of those the reference keeps
_MAX_EPOCH = 32  # moves between two checks of mixing
_MAX_MEMORY = 0.25  # the correlation of a chain's start and end, over an epoch

# The log density and its gradient, over (particles, rows) and (particles, rows, slots).
Density = Callable[[Tensor], list[Tensor]]


class Result(NamedTuple):
    """Draws of some units' free cells, with the checks on them."""

    x: Tensor
    memory: Tensor  # how much of its start a chain kept over an epoch of moves
    r_hat: Tensor  # between the groups
    passed: Tensor
    possible: Tensor


def _choose(mask: Tensor, new: list[Tensor], old: list[Tensor]) -> list[Tensor]:
    return [
        torch.where(mask if a.dim() == 2 else mask.unsqueeze(2), a, b)
        for a, b in zip(new, old, strict=True)
    ]


class _Mover:
    """Hamiltonian steps, tuned for each row, and jumps by the difference of two particles.

    Two particles of one group lie in the same posterior, so their difference leads from one of
    its modes to another even when another draw has shifted both.
    """

    def __init__(self, rows: int) -> None:
        self.step = torch.full((rows,), 0.3)

    def __call__(
        self, density: Density, state: list[Tensor], particles: Tensor, max_leaps: int
    ) -> list[Tensor]:
        groups = particles.unflatten(0, (_GROUPS, -1))
        centred = (groups - groups.mean(1, keepdim=True)).flatten(0, 1).transpose(0, 1)
        spread = centred.mT @ centred / len(particles)
        spread = spread + torch.diag_embed(1e-9 * spread.diagonal(0, 1, 2) + 1e-200)
        state = self._leap(density, state, torch.linalg.cholesky_ex(spread)[0], max_leaps)
        for _ in range(max(max_leaps // 6, 2)):
            state = self._jump(density, state, groups)
        return state

    def _leap(
        self, density: Density, state: list[Tensor], root: Tensor, max_leaps: int
    ) -> list[Tensor]:
        x, value, slope = state
        size = (self.step * 4 ** -torch.rand(value.shape)).unsqueeze(2)
        momentum = start = torch.randn(x.shape)
        for _ in range(int((2 / self.step.min()).clamp(2, max_leaps))):
            momentum = momentum + size / 2 * torch.einsum("rij,pri->prj", root, slope)
            x = (x + size * torch.einsum("rij,prj->pri", root, momentum)).clamp(-1e100, 1e100)
            value, slope = density(x)
            momentum = momentum + size / 2 * torch.einsum("rij,pri->prj", root, slope)
        gain = value - state[1] + (start.square() - momentum.square()).sum(2) / 2
        take = torch.rand(gain.shape).log() < gain
        self.step = (self.step * (3 * (take.double().mean(0) - 0.7)).exp()).clamp(1e-6, 1.5)
        return _choose(take, [x, value, slope], state)

    def _jump(self, density: Density, state: list[Tensor], groups: Tensor) -> list[Tensor]:
        count = len(state[0])
        group, (a, b) = torch.randint(_GROUPS, (count,)), torch.randint(groups.shape[1], (2, count))
        length = torch.where(torch.rand(count, 1, 1) < 0.7, 1.0, 30 ** -torch.rand(count, 1, 1))
        tried = state[0] + length * (groups[group, a] - groups[group, b])
        proposed = density(tried)
        return _choose(
            torch.rand(proposed[0].shape).log() < proposed[0] - state[1], [tried, *proposed], state
        )


class _Reference:
    """Student t's: half the weight around the cells' own mechanisms, half at the modes found."""

    def __init__(self, target: BlockPosterior, count: int) -> None:
        prior = target.prior(count).sort(0).values
        low, middle, high = prior[[count // 6, count // 2, -count // 6]]
        broad = ((high - low) * 0.6).clamp(min=1e-8)
        modes = laplace.modes(target.at(torch.arange(_SEARCHES) * (count // _SEARCHES)), _SEARCHES)
        sd = modes.root.square().sum(-1).sqrt()
        mass = torch.where(modes.reached, modes.value + sd.log().sum(2), -torch.inf)
        locs, scales = [middle], [broad]
        for _ in range(_MODES):
            best = mass.argmax(0, keepdim=True).unsqueeze(2)
            loc, scale = modes.x.take_along_dim(best, 0)[0], 2 * sd.take_along_dim(best, 0)[0]
            real = mass.amax(0).isfinite().unsqueeze(1)
            locs.append(torch.where(real, loc, middle))
            scales.append(torch.where(real, scale, broad))
            mass = torch.where(((modes.x - loc).abs() < scale).all(2), -torch.inf, mass)
        self.loc, self.scale = (torch.stack(parts).unsqueeze(1) for parts in (locs, scales))
        self.weights = torch.tensor([_MODES] + [1.0] * _MODES)

    def sample(self, count: int) -> Tensor:
        part = torch.multinomial(self.weights, count, replacement=True)
        noise = torch.distributions.StudentT(4.0).sample((count, *self.loc.shape[2:]))
        return self.loc[part, 0] + self.scale[part, 0] * noise

    def __call__(self, x: Tensor) -> list[Tensor]:
        z = (x - self.loc) / self.scale
        parts = self.weights.log()[:, None, None] - (
            2.5 * (z.square() / 4).log1p() + self.scale.log()
        ).sum(3)
        slopes = -5 * z / (4 + z.square()) / self.scale
        return [parts.logsumexp(0), (parts.softmax(0).unsqueeze(3) * slopes).sum(0)]


def _next_heat(gap: Tensor, room: Tensor) -> Tensor:
    """The largest rise, up to `room`, that keeps 60% of the effective particles."""

    def effective(rise: Tensor) -> Tensor:
        return 1 / torch.where(gap.isfinite(), gap * rise, -torch.inf).softmax(0).square().sum(0)

    wanted = 0.6 * gap.isfinite().sum(0)
    low, high = torch.full_like(room, -60.0), torch.zeros_like(room)
    for _ in range(12):
        middle = (low + high) / 2
        enough = effective(room * middle.exp()) >= wanted
        low, high = torch.where(enough, middle, low), torch.where(enough, high, middle)
    return torch.where(effective(room) >= wanted, room, room * low.exp())


def _resample(log_weights: Tensor) -> Tensor:
    """Systematic resampling within each group: an index over (particles, rows)."""
    weights = log_weights.unflatten(0, (_GROUPS, -1)).transpose(1, 2).softmax(2).nan_to_num(1.0)
    size = weights.shape[2]
    ticks = (torch.arange(size) + torch.rand(*weights.shape[:2], 1)) / size
    index = torch.searchsorted(weights.cumsum(2).contiguous(), ticks).clamp(max=size - 1)
    index = index[..., torch.randperm(size)] + size * torch.arange(_GROUPS)[:, None, None]
    return index.transpose(1, 2).flatten(0, 1)


def _first_particles(
    target: BlockPosterior, reference: _Reference, count: int
) -> tuple[Tensor, Tensor]:
    """Draws from the reference, redrawn for a while where the evidence rules them out."""
    x = reference.sample(count)
    alive = target.log_density(x).isfinite()
    for _ in range(300):
        if (alive.unflatten(0, (_GROUPS, -1)).double().mean(1) > 0.3).all():
            break
        x = torch.where(alive.unsqueeze(2), x, reference.sample(count))
        alive = target.log_density(x).isfinite()
    return x, (alive.unflatten(0, (_GROUPS, -1)).sum(1) >= 10).all(0)


def _anneal(target: BlockPosterior, count: int, mover: _Mover) -> tuple[Tensor, Tensor]:
    """Particles tempered from the reference to the posterior, and the rows that got there."""
    reference = _Reference(target, count)
    x, possible = _first_particles(target, reference, count)
    heat = torch.where(possible, 0.0, 1.0)

    def density(x: Tensor) -> list[Tensor]:
        (value, slope), (base, pull) = target.derivatives(x, 1), reference(x)
        mixed = torch.where(value.isfinite(), base + heat * (value - base), -torch.inf)
        return [mixed, pull + heat[:, None] * (slope - pull)]

    for _ in range(300):
        if (heat == 1).all():
            break
        gap = target.log_density(x) - reference(x)[0]
        rise = _next_heat(gap, 1 - heat)
        index = _resample(torch.where(gap.isfinite(), gap * rise, -torch.inf))
        x = x.take_along_dim(index.unsqueeze(2), 0)
        heat = torch.where(rise == 1 - heat, 1.0, heat + rise)
        state = [x, *density(x)]
        for _ in range(2):
            state = mover(density, state, x, 6)
        x = state[0]
    return x, possible & (heat == 1)


def _features(state: list[Tensor]) -> Tensor:
    """What mixing is judged by: each particle's coordinates, and last its log density."""
    return torch.cat([state[0], state[1].unsqueeze(2)], 2).nan_to_num(0, 0, 0)


def _between_groups(features: Tensor) -> Tensor:
    """Each row's largest R-hat, with the groups of particles in place of chains."""
    groups = features.unflatten(0, (_GROUPS, -1))
    return (1 + groups.mean(1).var(0) / groups.var(1).mean(0)).nan_to_num(1.0).sqrt().amax(1)


def sample(target: BlockPosterior, draws: int) -> Result:
    count = _GROUPS * (_PARTICLES if target.varies else max(_PARTICLES, -(-draws // _GROUPS)))
    anchors = torch.linspace(0, draws - 1, _GROUPS).long().repeat_interleave(count // _GROUPS)
    mover = _Mover(len(target.used))
    particles, possible = _anneal(target.at(anchors), count, mover)
    if not possible.all():
        nothing = torch.full(possible.shape, torch.nan)
        return Result(particles[torch.arange(draws) % count], nothing, nothing, possible, possible)

    # Twins share a draw, so their difference shows mixing and not the draw's own effect.
    chains = _GROUPS * -(-max(draws, _TWINS) // _GROUPS)
    per_chain = target.at(torch.cat([torch.arange(chains), torch.arange(_TWINS)]) % draws)
    # The chains are shared evenly among the groups, and each starts at a particle of its group.
    chain, group_size = torch.arange(chains), count // _GROUPS
    order = chain * _GROUPS // chains * group_size + chain % group_size
    x = particles[torch.cat([order, torch.randint(count, (_TWINS,))])]

    def density(x: Tensor) -> list[Tensor]:
        return per_chain.derivatives(x, 1)

    def epoch(state: list[Tensor], length: int) -> tuple[list[Tensor], Tensor, Tensor]:
        before = _features(state)
        for _ in range(length):
            state = mover(density, state, particles, 60 if target.varies else 18)
        after = _features(state)
        a, b = (features[:_TWINS] - features[chains:] for features in (before, after))
        correlation = (a * b).mean(0) / (a.square().mean(0) * b.square().mean(0)).sqrt()
        memory = correlation.nan_to_num(0.0).amax(1)
        change = (after - before)[..., -1]
        climbing = (
            change.mean(0).abs() > (4 * change.std(0) / len(change) ** 0.5).clamp(max=1) + 0.02
        )
        return state, memory, ~climbing & state[1].isfinite().all(0)

    state, length = [x, *density(x)], 2
    while True:
        state, memory, steady = epoch(state, length)
        # Where every draw has the same posterior, the particles were draws from it already.
        mixed = (memory < _MAX_MEMORY) | (not target.varies)
        if target.varies and (steady & mixed).all():
            state = epoch(state, length)[0]
        r_hat = _between_groups(_features(state)[:chains])
        passed = steady & mixed & (r_hat < 1.005 + 16 / chains)
        if passed.all() or length == _MAX_EPOCH:
            break
        length *= 2
    return Result(state[0][:draws], memory, r_hat, passed, possible)
