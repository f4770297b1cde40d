"""The sites of groups that a fit did not see, within each draw of what is shared."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import networkx as nx
import torch
from torch import Tensor

from cfpp.errors import DataError, listing
from cfpp.handlers.sites import Site
from cfpp.inference.density.as_sampled import unknowns_as_sampled
from cfpp.inference.density.revision import Drawn, few, guesses, settled
from cfpp.inference.density.row_likelihood import State
from cfpp.inference.density.sample_likelihood import SampleLikelihood
from cfpp.inference.density.terms import finite_or_impossible
from cfpp.inference.density.unknowns import Unknowns
from cfpp.inference.units.blocks import FreeCells, draws_from, slots_of
from cfpp.inference.units.unit_posterior import BlockPosterior, SharedDraws
from cfpp.runtime.batcher import Draw, DrawBatcher
from cfpp.runtime.isolation import isolated
from cfpp.runtime.model_run import ModelRun
from cfpp.runtime.tiles import Results, Tile, check_size
from cfpp.structure import validity
from cfpp.structure.evidence import Evidence
from cfpp.structure.variables import Program, Variable, padded

_ARRAYS_FOR_GRADIENT = 8  # about how many a run of the model keeps, for each slot


class _Layout:
    """The new groups, in blocks that no row and no site ties to each other.

    Attributes
    ----------
    row_blocks
        Each row's block, or -1 if all its groups were fitted.
    cell_blocks
        For each site of new groups, the block of each of its cells, or -1.
    noise_blocks
        The same over the site's noise, but -1 also where the site is observed.
    """

    def __init__(
        self,
        program: Program,
        evidence: Evidence,
        fitted_sizes: Mapping[str, int],
        known: Mapping[str, Tensor],
    ) -> None:
        sizes = {name: len(labels.levels) for name, labels in program.spec.groups.items()}
        new = {name: range(fitted_sizes[name], size) for name, size in sizes.items()}
        sites = [
            v
            for v in program.variables.values()
            if v.name in known and any(new[k] for k in v.groups)
        ]
        codes = {k: c for k in new if (c := evidence.group_codes(program, k)) is not None}
        ties = nx.empty_graph([(name, code) for name in new for code in new[name]])
        for row in torch.stack(list(codes.values()), 1).unique(dim=0).tolist():
            nx.add_path(ties, [group for group in zip(codes, row, strict=True) if group in ties])
        for v in (v for v in sites if len(v.groups) > 1):
            nx.add_path(ties, [(name, code) for name in v.groups for code in new[name]])
        group_blocks = {name: torch.full([size], -1) for name, size in sizes.items()}
        components = list(nx.connected_components(ties))
        for block, groups in enumerate(components):
            for name, code in groups:
                group_blocks[name][code] = block
        self.count = len(components)
        self.row_blocks = torch.stack([group_blocks[k][codes[k]] for k in codes]).amax(0)
        self.cell_blocks, self.noise_blocks = dict[str, Tensor](), dict[str, Tensor]()
        for v in sites:
            blocks = torch.full(v.shape, -1)
            for name in v.groups:
                along = padded(group_blocks[name], len(v.shape) - v.dims.index(name))
                blocks = torch.maximum(blocks, along)
            self.cell_blocks[v.name] = blocks
            self.noise_blocks[v.name] = _over_noise(
                v, torch.where(known[v.name][0].isnan(), blocks, -1)
            )


def _over_noise(v: Variable, blocks: Tensor) -> Tensor:
    """From an array over a site's cells to one over its noise, which may have a further axis."""
    if v.noise_shape == v.shape:
        return blocks
    by_event = blocks.reshape(*v.shape[: len(v.shape) - v.event_dim], -1).amax(-1)
    return padded(by_event, len(v.noise_shape)).expand(v.noise_shape)


@dataclass(frozen=True)
class _GroupPosterior(BlockPosterior):
    """The density of the new groups' noise. A block's slots are the normal scores of its sites."""

    program: Program
    evidence: Evidence
    layout: _Layout
    places: Tensor  # of each score, in a point's flattened (blocks, slots)
    rows: Tensor  # those that have a new group
    likelihood: SampleLikelihood | None = None  # of those rows
    free: FreeCells | None = None  # of those rows, if they have further slots

    def sites_at(self, x: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The groups' sites over (particles, ...), and by block the log density of those given."""
        layout, program = self.layout, self.program
        counts = [int((blocks >= 0).sum()) for blocks in layout.noise_blocks.values()]
        scores = x.flatten(1)[:, self.places].split(counts, 1)
        shared: dict[Hashable, Tensor] = dict(self.shared.items())
        for (name, blocks), part in zip(layout.noise_blocks.items(), scores, strict=True):
            cells = (blocks >= 0).flatten().nonzero()[:, 0]
            noise = x.new_zeros(len(x), blocks.numel()).index_copy(1, cells, part)
            shared["noise", name] = noise.reshape(len(x), *blocks.shape)

        def run(draw: Draw) -> Results:
            results = Results({}, {})

            def choose(v: Variable, site: Site) -> Tensor:
                given = draw.arrays[v.name]
                drawn = v.noise.to_value(site["fn"], draw.arrays["noise", v.name])
                value = results.shared[v.name] = torch.where(given.isnan(), drawn, given)
                results.shared["density", v.name] = validity.log_density(site["fn"], value)
                return value

            values = {k: a for k, a in draw.arrays.items() if isinstance(k, str)}
            ModelRun(draw, self.params, values, layout.noise_blocks, choose).execute()
            return results

        rows = torch.arange(1 if program.rows.can_split() else len(self.evidence.units))
        arguments = self.evidence.of_arguments(program).values
        unit: dict[Hashable, Tensor] = {k: a[rows][None] for k, a in arguments.items()}
        tile = Tile(torch.arange(len(x)), rows[None], unit, shared)
        results = DrawBatcher(program, run)(tile).shared
        density = x.new_zeros(x.shape[:2])
        for name, blocks in layout.cell_blocks.items():
            terms = results["density", name]
            observed = torch.where(self.shared[name][0].isnan(), -1, blocks)
            observed = observed.reshape(*terms.shape[1:], -1).amax(-1)
            density = density.index_add(1, observed[observed >= 0], terms[:, observed >= 0])
        return {name: results[name] for name in layout.noise_blocks}, density

    def prior(self, particles: int) -> Tensor:
        x = torch.randn(particles, *self.used.shape)
        if not (self.free and self.likelihood):
            return x
        state = State({**self.shared, **self.sites_at(x)[0]}, self.params, self.free.unpack(x))
        return self.free.packed_into(x, self.likelihood.evidence.likelihood.forward(state))

    def log_density(self, x: Tensor) -> Tensor:
        assert self.likelihood
        sites, value = self.sites_at(x)
        free = self.free.unpack(x) if self.free else {}
        by_row = self.likelihood(State({**self.shared, **sites}, self.params, free)).rows
        by_row = by_row.expand(len(x), -1)[:, self.likelihood.kind]
        value = value.index_add(1, self.layout.row_blocks[self.rows], by_row)
        scores = x.flatten(1).index_fill(1, self.free.places, 0).view_as(x) if self.free else x
        value = value - 0.5 * scores.square().sum(2)
        return finite_or_impossible(value)


def _bears_on(program: Program, evidence: Evidence, layout: _Layout, given: SharedDraws) -> bool:
    """Whether anything that is observed of the new groups follows from what is not."""
    unknown = [name for name, blocks in layout.noise_blocks.items() if (blocks >= 0).any()]
    observed = {k for k in (*evidence.values, *evidence.bounds) if program.variables[k].per_unit}
    for name, blocks in layout.cell_blocks.items():
        if ((blocks >= 0) & ~given.shared[name][0].isnan()).any():
            observed.add(name)
    if evidence.timeline:  # a lag may take them to what is observed
        observed |= evidence.timeline.needed_later.keys()
    children = (child for name in unknown for child in program.children[name])
    return not observed.isdisjoint(program.descendants(children))


def _refuse_change_of_block(evidence: Evidence, layout: _Layout) -> None:
    """Rows that read each other's unknowns must be in one block."""
    assert evidence.timeline
    units, blocks = evidence.timeline.units, layout.row_blocks
    if (changes := (units == units.roll(1)) & (blocks != blocks.roll(1))).any():
        raise DataError(
            f"A unit moves into or out of a new group {evidence.units.where(changes)}, and its "
            "rows read unknowns of earlier rows. Fit again with these rows too."
        )


def draw(
    program: Program,
    evidence: Evidence,
    given: SharedDraws,
    fitted_sizes: Mapping[str, int],
    seed: int,
) -> dict[str, Tensor]:
    """The sites of groups, with their NaN cells drawn: from the prior, given any evidence.

    `given.shared` has NaN where a site of a new group is not observed. `fitted_sizes` is the number
    of each grouping's levels that are not new.
    """
    layout = _Layout(program, evidence, fitted_sizes, given.shared)
    if not layout.noise_blocks:
        return {}
    if unknown := [k for k in layout.noise_blocks if program.variables[k].noise_problem]:
        raise DataError(
            f"The table has new groups, but the noise of {listing(unknown)} is not known, so "
            "values cannot be drawn for them. Choose a coupling with `SCM(model, noise=...)`."
        )
    blocks = torch.cat([of_site[of_site >= 0] for of_site in layout.noise_blocks.values()])
    used, places = slots_of(blocks, layout.count)
    rows = (layout.row_blocks >= 0).nonzero()[:, 0]
    if evidence.has_hidden_lags:
        _refuse_change_of_block(evidence, layout)
    target = _GroupPosterior(
        given.shared, given.params, used, program, evidence, layout, places, rows
    )

    def where(failed: Tensor) -> str:
        return evidence.units.where(torch.isin(layout.row_blocks, failed))

    def conditioned(unknowns: Unknowns) -> tuple[dict[str, Tensor], Drawn]:
        likelihood = SampleLikelihood(unknowns, rows)
        joint, free = replace(target, likelihood=likelihood), dict[str, Tensor]()
        if unknowns.free and not unknowns.are_integrated:  # they are drawn too, and then dropped
            masks = {name: mask[rows] for name, mask in unknowns.free.items()}
            of_cells = FreeCells.blocks(masks, layout.row_blocks[rows])
            used, places = slots_of(torch.cat([blocks, of_cells]), layout.count)
            cells = FreeCells(masks, places[len(blocks) :])
            joint = replace(joint, used=used, places=places[: len(blocks)], free=cells)
        check_size(
            given.draws * likelihood.width * joint.used.shape[1] * _ARRAYS_FOR_GRADIENT,
            "Abducting the new groups",
            "Take fewer groups at a time, or use fewer draws.",
        )
        x = draws_from(
            joint, given.draws, f"{listing(layout.noise_blocks)} of the new groups", where
        )
        if joint.free:
            for name, values in few(joint.free.unpack(x)).items():
                in_all_rows = values.new_zeros(len(values), *unknowns.free[name].shape)
                free[name] = in_all_rows.index_copy(1, rows, values)
        sites = joint.sites_at(x)[0]
        return sites, (few({**given.shared, **sites}), given.params, free)

    with isolated(seed), torch.no_grad():
        from_prior = target.sites_at(target.prior(given.draws))[0]
        if not (len(rows) and _bears_on(program, evidence, layout, given)):
            return from_prior
        probed = guesses(program, evidence) | few({**given.shared, **from_prior})
        unknowns = unknowns_as_sampled(
            program, evidence, None, probed, given.params, integrate=not evidence.has_hidden_lags
        )
        return settled(unknowns, conditioned)
