"""Which units count as sampled together, when an average is taken."""

from torch import Tensor

from cfpp.errors import QueryError
from cfpp.structure.evidence import is_nested
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.bootstrap import FEWEST_CLUSTERS, Clustering
from cfpp.worlds.lazy.tiled_array import TiledArray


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


def chosen(abduction: Abduction, asked: Clustering) -> list[Clustering]:
    """The clusters that a question names, unless those that it inherits hold them already."""
    codes = _first_draw(abduction, asked.codes)
    is_finer = any(is_nested(codes, outer) for outer in declared_clusters(abduction).values())
    return inherited(abduction) if is_finer else [asked]


def note_on_parameters(abduction: Abduction, asked: Clustering | None) -> str:
    """Whether the parameters allow for the clusters of a question, or else of its own table.

    They do if the fit had the same clusters, or larger ones. If the units are the fitted ones and
    it did not, that is an error. For other units it cannot be told, so the result is a note.
    """
    evidence = abduction.evidence
    fitted = evidence if abduction.stand_ins else abduction.reference_table
    codes = evidence.clusters if asked is None else _first_draw(abduction, asked.codes)
    if codes is None or not (abduction.shared or abduction.params):
        return ""
    name = evidence.design.cluster if asked is None else asked.name
    if not evidence.equals(fitted):
        if name == fitted.design.cluster:
            return ""
        return f"The parameters' own uncertainty does not allow for clusters such as {name!r}."
    if fitted.clusters is not None and is_nested(codes, fitted.clusters):
        return ""
    way_round = " If the model's groups are the clusters, leave `cluster` out here."
    raise QueryError(
        "`cluster=` cannot widen the parameters after the fit, so the interval might be too "
        'narrow. Name the column when you fit, as in `scm.fit(table, cluster="school")`. Every '
        f"question then allows for it.{way_round if abduction.program.spec.groups else ''}"
    )


def as_sampled(
    abduction: Abduction, clustering: Clustering, subgroups: Tensor, members: Tensor
) -> tuple[Clustering, str]:
    """The clustering as it applies to averages over some `members`, and any note on it.

    An average within one cluster is about that cluster, so there its units are resampled instead.
    """
    codes = _first_draw(abduction, clustering.codes)
    pairs = (subgroups * clustering.size + codes)[members].unique()
    numbers = (pairs // clustering.size).bincount(minlength=int(subgroups.max()) + 1)
    fewest, note = min(numbers[numbers > 1].tolist(), default=FEWEST_CLUSTERS), ""
    if fewest < FEWEST_CLUSTERS:
        note = (
            f"An average rests on only {fewest} of the clusters in {clustering.name!r}, which is "
            "too few to show how much others would differ."
        )
    is_alone = numbers[subgroups] == 1
    return clustering._replace(sampled=~is_alone if is_alone.any() else None), note
