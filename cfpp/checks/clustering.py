"""Noise that is alike within groups of rows which the model and the fit know nothing of."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
import torch
from scipy import special, stats

from cfpp.checks.bases import legendre, orthogonal, residual
from cfpp.checks.columns import exact_values
from cfpp.checks.report import MIN_ROWS
from cfpp.structure.evidence import is_nested
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.plan import Output
from cfpp.worlds.world import World

_LEVELS_OF_NUMBERS = 10  # with fewer, whole numbers are more likely a score than a group's label
_TREND_DEGREE = 3


def _follows(levels: pd.Categorical, column: np.ndarray) -> bool:
    """Whether the levels split a column into ranges that do not overlap, as bins of it would."""
    ends = pd.Series(column).groupby(levels.codes).agg(["min", "max"]).dropna()
    ends = ends.drop_duplicates().sort_values(["min", "max"])
    return len(ends) > 1 and bool((ends["max"].to_numpy()[:-1] < ends["min"].to_numpy()[1:]).all())


def groupings_to_test(abduction: Abduction, site: str) -> Iterator[tuple[str, pd.Categorical]]:
    """The table's groupings, but for those that are declared or that follow from the site."""
    evidence, values = abduction.evidence, exact_values(abduction)
    after = (values[name] for name in abduction.program.descendants([site]) if name in values)
    consequences = [cells.cpu().numpy() for cells in after if cells.dim() == 1]
    for name, levels in evidence.unused_labels.items():
        is_score = (
            levels.categories.dtype.kind in "iuf" and len(levels.categories) < _LEVELS_OF_NUMBERS
        )
        if is_score or any(_follows(levels, column) for column in consequences):
            continue
        # Beside declared clusters, only a grouping of whole clusters is left to test.
        codes = torch.from_numpy(levels.codes.astype(int) + 1)
        if evidence.clusters is None or is_nested(evidence.clusters, codes):
            yield name, levels


def tests_of_groups(world: World, draw: int) -> Iterator[tuple[str, str, np.ndarray, float]]:
    """For each site of groups and larger grouping: their names, each row's noise, and a p-value."""
    abduction = world.state.abduction
    program, evidence = abduction.program, abduction.evidence
    for v in program.variables.values():
        groups = evidence.lookups_of(program, v) if v.grouping else None
        if groups is None or v.discrete or v.noise_problem or v.noise_shape != v.shape[:1]:
            continue
        for name, levels in groupings_to_test(abduction, v.name):
            if is_nested(groups, torch.from_numpy(levels.codes.astype(int))):
                (noise,) = world.state.compute([Output(v.name, "noise")], slice(draw, draw + 1))
                by_row, everyone = noise[0][groups].cpu().numpy(), np.ones(len(groups), dtype=bool)
                together = (
                    (groups if evidence.clusters is None else evidence.clusters).cpu().numpy()
                )
                yield v.name, name, by_row, clustering_test(by_row, levels, everyone, together)


def clustering_test(
    noise: np.ndarray, levels: pd.Categorical, observed: np.ndarray, clusters: np.ndarray | None
) -> float:
    """The p-value of an analysis of variance of the noise's normal scores, between the levels.

    With `clusters`, it is of their means. Levels that are numbers may be amounts, such as ages, so
    a smooth trend in them does not count.
    """
    rows = observed & (levels.codes >= 0)
    table: Mapping[str, np.ndarray] = {"noise": noise[rows], "level": levels.codes[rows]}
    if clusters is not None:
        means = pd.DataFrame(table).groupby(clusters[rows]).mean()
        table = {name: means[name].to_numpy() for name in table}
    present, codes = np.unique(table["level"], return_inverse=True)
    count, degree = len(codes), _TREND_DEGREE if levels.categories.dtype.kind in "iuf" else 0
    if count < MIN_ROWS or not degree + 1 < len(present) < count:
        return np.nan
    ranks = (stats.rankdata(codes) - 0.5) / count
    trend = orthogonal(np.column_stack([np.ones(count), *legendre(ranks, degree)]))
    scores = residual(special.ndtri((stats.rankdata(table["noise"]) - 0.5) / count), trend)
    between = np.sum(np.bincount(codes, scores) ** 2 / np.bincount(codes))
    degrees = len(present) - trend.shape[1], count - len(present)
    within = max(scores @ scores - between, 1e-300)
    return stats.f.sf(between / degrees[0] / (within / degrees[1]), *degrees)
