"""Which units count as sampled together, when an average is taken."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cfpp.errors import QueryError
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.bootstrap import Clustering
from cfpp.worlds.lazy.tiled_array import TiledArray


def is_nested(inner: Tensor, outer: Tensor) -> bool:
    """Whether units that share an `inner` code always share an `outer` one."""
    some_outer = torch.zeros(int(inner.max()) + 1, dtype=outer.dtype).index_put((inner,), outer)
    return torch.equal(some_outer[inner], outer)


def declared_clusters(abduction: Abduction) -> dict[str, Tensor]:
    """Codes from 0, by name: those of `cluster=`, or else of the model's outermost groups."""
    evidence, program = abduction.evidence, abduction.program
    if evidence.clusters is not None:
        return {evidence.design.cluster or "": evidence.clusters}
    groupings = {
        name: codes.unique(return_inverse=True)[1]
        for name in program.spec.groups
        if (codes := evidence.group_codes(program, name)) is not None and (codes != codes[0]).any()
    }
    for name in list(groupings):
        others = (codes for other, codes in groupings.items() if other != name)
        if any(is_nested(groupings[name], codes) for codes in others):
            del groupings[name]
    return groupings


def inherited(abduction: Abduction) -> list[Clustering]:
    """The clusterings that a question has if it names none."""
    return [
        Clustering(
            name,
            TiledArray.of(codes[None], units=abduction.units),
            int(codes.max()) + 1,
            () if abduction.evidence.clusters is not None else (name,),
        )
        for name, codes in declared_clusters(abduction).items()
    ]


def _first_draw(abduction: Abduction, codes: TiledArray) -> Tensor:
    return codes.read(slice(0, 1), slice(0, len(abduction.units)))[0].long()


def check_parameters_allow_for(abduction: Abduction, clustering: Clustering) -> str:
    """Refuse a question's own clusters if the parameters were learned as if there were none.

    Where they were learned from other units, that cannot be told, and the result is a note.
    """
    if not (abduction.shared or abduction.params):
        return ""
    if abduction.fitted and not abduction.simulated:
        if abduction.fitted.clusters is not None:
            return ""
        return "The parameters' own uncertainty takes the fitted rows to be independent."
    declared = abduction.evidence.clusters
    if declared is None or not is_nested(_first_draw(abduction, clustering.codes), declared):
        raise QueryError(
            "`cluster=` in a question cannot widen the parameters, which were fitted without these "
            "clusters, so the interval would be too narrow. Name the column when you fit, as in "
            '`scm.fit(table, cluster="school")`. Every question then allows for it.'
        )
    return ""


def numbers_in_subgroups(
    abduction: Abduction, clustering: Clustering, subgroups: Tensor, members: Tensor
) -> tuple[int, int]:
    """The fewest and the most clusters among the `members` of any one of the units' subgroups."""
    codes = _first_draw(abduction, clustering.codes)
    pairs = (subgroups * clustering.size + codes)[members].unique()
    counts: Sequence[int] = (pairs // clustering.size).unique(return_counts=True)[1].tolist()
    return min(counts, default=clustering.size), max(counts, default=clustering.size)
