"""What a file holds of a fit. Reading the model again, on the saved table, gives the rest."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from cfpp import export, noise
from cfpp.data.table import Table, as_cells
from cfpp.data.units import Units
from cfpp.errors import CfppError, StorageError, listing
from cfpp.inference.encoder import Encoder
from cfpp.inference.fitting import Posterior
from cfpp.inference.health import Diagnostics
from cfpp.inference.planning import few, guesses
from cfpp.inference.unknowns import Unknowns
from cfpp.program.evidence import bind
from cfpp.program.facts import Facts
from cfpp.program.reading import read
from cfpp.program.spec import Spec, each
from cfpp.program.variables import Program
from cfpp.storage import files, fingerprint

_BUILT_IN = {kind.__name__: kind for kind in (noise.Default, noise.GumbelMax, noise.Quantile)}


def used_part(program: Program, table: Table) -> Table:
    """A copy of the entries that the model reads, in row order. Other columns are never saved."""
    spec, entries = program.spec, dict[str, Any]()
    for v in program.variables.values():
        for column in each(spec.locate(table, v.argument, v.name) or ()):
            own = table.column(column) if v.per_unit else as_cells(table.entries[column])
            entries[column] = (own if v.per_unit else np.asarray(own)).copy()
    return Table(entries | dict(program.constants), table.units, table.is_mapping)


def _options(spec: Spec) -> dict[str, Any]:
    couplings = {name: type(own).__qualname__ for name, own in spec.noise.items()}
    return {"columns": dict(spec.columns), "noise": couplings, "interference": spec.interference}


def save(path: files.PathLike, facts: Facts, posterior: Posterior, table: Table) -> None:
    contents = {
        "options": _options(facts.program.spec),
        "table": {
            "entries": table.entries,
            "is_mapping": table.is_mapping,
            "index": table.units.index,
            "single": table.units.single,
        },
        "model": fingerprint.take(facts),
        "sampling": {"chains": facts.chains, "draws": facts.draws, "seed": facts.seed},
        "tops": posterior.unknowns.tops,
        "shared": posterior.shared,
        "free": posterior.free,
        "points": posterior.points,
        "diagnostics": asdict(posterior.diagnostics),
        "stats": posterior.stats,
        "encoder": posterior.guide and posterior.guide.saved(),
    }
    files.write(path, contents, export.plain_groups(facts, posterior))


def saved_options(contents: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `SCM`, but for the model."""
    options = contents["options"]
    if own := [name for name, kind in options["noise"].items() if kind not in _BUILT_IN]:
        raise StorageError(
            f"The fit has a coupling of your own for {listing(own)}, which a file cannot hold. "
            "Pass the `SCM` that was fitted, in place of the model."
        )
    return options | {"noise": {name: _BUILT_IN[kind]() for name, kind in options["noise"].items()}}


def _table(saved: Mapping[str, Any]) -> Table:
    entries = {
        name: entry.set_axis(saved["index"]) if isinstance(entry, pd.Series) else entry
        for name, entry in saved["entries"].items()
    }
    return Table(entries, Units(saved["index"], saved["single"]), saved["is_mapping"])


def restored(contents: Mapping[str, Any], spec: Spec) -> tuple[Posterior, Table]:
    for option, value in _options(spec).items():
        if value != contents["options"][option]:
            raise fingerprint.changed(f"it had `{option}={contents['options'][option]!r}`")
    table, shared, points = _table(contents["table"]), contents["shared"], contents["points"]
    try:
        program = read(spec, table, fresh_points=True)
        evidence = bind(program, table)
        fingerprint.check(contents["model"], program, evidence, points)
    except StorageError:
        raise
    except (CfppError, RuntimeError, TypeError, LookupError) as error:
        raise fingerprint.changed(f"it does not run on the saved data ({error})") from error
    probed = guesses(program, evidence) | few(shared)
    unknowns = Unknowns(program, evidence, "all", probed, points, contents["tops"])
    if unknowns.free.keys() != contents["free"].keys():
        raise fingerprint.changed("other variables are unobserved in it")
    guide = contents["encoder"] and Encoder.restored(contents["encoder"])
    diagnostics = Diagnostics(**contents["diagnostics"])
    return Posterior(
        unknowns, shared, contents["free"], points, diagnostics, contents["stats"], guide
    ), table
