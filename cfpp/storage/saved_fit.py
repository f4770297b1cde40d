"""What a file holds of a fit. Reading the model again, on the saved table, gives the rest."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd

from cfpp import noise
from cfpp.data.derived.unread import UnreadColumns
from cfpp.data.design import Design
from cfpp.data.table import Table, as_cells
from cfpp.data.units import Units
from cfpp.errors import CfppError, FitWarning, StorageError, listing
from cfpp.formulas.alone import outcomes_of
from cfpp.formulas.fitting import drawn_from
from cfpp.formulas.model import FormulaModel
from cfpp.handlers.sites import Model
from cfpp.inference.density.revision import few, guesses
from cfpp.inference.diagnostics import Diagnostics
from cfpp.inference.hidden_past.unknowns import unknowns_of
from cfpp.inference.sampling import Posterior
from cfpp.inference.svi.encoder import Encoder
from cfpp.inference.units.tiled_cells import Recipe, TiledCells
from cfpp.inference.units.unit_posterior import SharedDraws
from cfpp.reading.binding import bind
from cfpp.reading.reader import read
from cfpp.reading.sampling_design import declared_headers
from cfpp.storage import arviz_groups, files, fingerprint, formula_models
from cfpp.structure.evidence import Evidence
from cfpp.structure.spec import Spec, each, has_rows
from cfpp.structure.variables import Program
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.soundness.derived_columns import keys_of_lags, shown_by_unread

_BUILT_IN = {kind.__name__: kind for kind in (noise.Default, noise.GumbelMax, noise.Quantile)}


def used_part(program: Program, table: Table, design: Design) -> Table:
    """A copy of the entries that the model or the design reads. Other columns are never saved."""
    spec, entries = program.spec, dict[str, Any]()
    for v in program.variables.values():
        for column in each(spec.locate(table, v.argument, v.name) or ()):
            if (v.per_unit or (v.groups and has_rows(table, column))) and not table.units.single:
                entries[column] = table.column(column).copy()
            else:
                entries[column] = np.array(as_cells(table.entries[column]))
    declared = declared_headers(program, table, design)
    entries |= {column: table.column(column).copy() for column in declared}
    return Table(entries | dict(program.constants), table.units, table.is_mapping)


def _options(spec: Spec) -> dict[str, Any]:
    couplings = {name: type(coupling).__qualname__ for name, coupling in spec.noise.items()}
    options = {"columns": dict(spec.columns), "noise": couplings, "interference": spec.interference}
    return options | (spec.timing.keywords if spec.timing else {})


def _counts(evidence: Evidence) -> np.ndarray | None:
    return evidence.units.repeats.counts if evidence.units.repeats else None


def save(path: files.PathLike, abduction: Abduction, posterior: Posterior, table: Table) -> None:
    program, model = abduction.program, abduction.program.spec.model
    alone = outcomes_of(posterior.completions)
    parents = [parent for name in alone for parent in program.variables[name].parents]
    shared_parents = (name for name in parents if not program.variables[name].per_unit)
    drawn_again = program.ancestors(shared_parents) | set(alone)
    tiled = posterior.free if isinstance(posterior.free, TiledCells) else None
    contents = {
        "options": _options(abduction.program.spec),
        "table": {
            "entries": table.entries,
            "is_mapping": table.is_mapping,
            "index": table.units.index,
            "single": table.units.single,
            "keys": keys_of_lags(abduction.program, abduction.evidence),
            "shown_by_unread": shown_by_unread(abduction.program, abduction.evidence),
        },
        "design": {
            "keywords": abduction.evidence.design.declared,
            "counts": _counts(abduction.evidence),
            "scales_as_in_pyro": abduction.program.spec.as_in_pyro,
        },
        "model": fingerprint.take(abduction),
        "sampling": {"chains": abduction.chains, "draws": abduction.draws, "seed": abduction.seed},
        "tops": posterior.unknowns.tops,
        "shared": {k: a for k, a in posterior.shared.items() if k not in drawn_again},
        "formulas": formula_models.as_data(model) if isinstance(model, FormulaModel) else None,
        "completions": formula_models.as_data(posterior.completions),
        "free": {} if tiled else {k: a for k, a in posterior.free.items() if k not in drawn_again},
        "tiled": tiled and {"sites": list(tiled), **tiled.recipe.saved()},
        "points": posterior.params,
        "diagnostics": asdict(posterior.diagnostics),
        "stats": posterior.stats,
        "encoder": posterior.guide and posterior.guide.saved(),
    }
    files.write(path, contents, arviz_groups.plain_groups(abduction, posterior))


def saved_options(contents: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `SCM`, but for the model."""
    options = contents["options"]
    if custom := [name for name, kind in options["noise"].items() if kind not in _BUILT_IN]:
        raise StorageError(
            f"The fit has a coupling of your own for {listing(custom)}, which a file cannot hold. "
            "Pass the `SCM` that was fitted, in place of the model."
        )
    return options | {"noise": {name: _BUILT_IN[kind]() for name, kind in options["noise"].items()}}


def saved_model(contents: Mapping[str, Any], given: Model | None) -> Model:
    """The file's own model if it was built from formulas, and otherwise the one `given`."""
    if not contents.get("formulas"):
        if given is None:
            raise StorageError(
                "This fit is of a hand-written model, and a file holds no code. Pass the model "
                "too: `cfpp.load(path, model)`."
            )
        return given
    model = formula_models.from_data(contents["formulas"])
    if given is not None and _formulas(given) != _formulas(model):
        raise StorageError(
            f"This fit has its own model, the {model!r}, and the one given is another. Leave it "
            "out: `cfpp.load(path)`."
        )
    return model


def _formulas(model: Model) -> list[Any] | None:
    if not isinstance(model, FormulaModel):
        return None
    return [(mechanism.formulas, mechanism.family) for mechanism in model.mechanisms]


def _table(saved: Mapping[str, Any]) -> Table:
    entries = {
        name: entry.set_axis(saved["index"]) if isinstance(entry, pd.Series) else entry
        for name, entry in saved["entries"].items()
    }
    return Table(entries, Units(saved["index"], saved["single"]), saved["is_mapping"])


def _problems_of_0_2(program: Program, misread: Collection[str]) -> Iterator[str]:
    if misread:
        yield (
            f"cfpp 0.2.0 made this fit, and it misread the density of {listing(sorted(misread))}. "
            "The draws are as they were saved, but they are not this model's posterior. Fit again."
        )
    if any(v.scaled_by is not None for v in program.variables.values()):
        yield (
            "cfpp 0.2.0 made this fit, and its averages count each row once, whatever its "
            "`poutine.scale`. They are as they were saved. Fit again, to have the rows counted."
        )


def restored(contents: Mapping[str, Any], spec: Spec) -> tuple[Posterior, Table]:
    for option in _options(spec) | contents["options"]:
        if (saved := contents["options"].get(option)) != _options(spec).get(option):
            raise fingerprint.changed(f"it had `{option}={saved!r}`")
    table, shared, params = _table(contents["table"]), contents["shared"], contents["points"]
    design = contents["design"]
    try:
        program = read(replace(spec, as_in_pyro=design["scales_as_in_pyro"]), table, for_fit=True)
        keywords = Design(**design["keywords"])
        # A saved fit must open, even if a row looks like a total.
        evidence = bind(program, table, keywords, look_for_total=False, for_fit=True)
        if not np.array_equal(_counts(evidence), design["counts"]):  # type: ignore[arg-type]
            raise fingerprint.changed("its `poutine.scale` gives the rows other counts")
        # Files of cfpp 0.2.0 keep nothing of the rest of the table.
        keys = [*evidence.keys, *contents["table"].get("keys", ())]
        unread = UnreadColumns(shown=contents["table"].get("shown_by_unread", ()))
        evidence = replace(evidence, keys=keys, unread=unread)
        misread = fingerprint.check(contents["model"], program, evidence, params)
    except StorageError:
        raise
    except (CfppError, RuntimeError, TypeError, LookupError) as error:
        raise fingerprint.changed(f"it does not run on the saved data ({error})") from error
    free, completions = contents["free"], formula_models.from_data(contents.get("completions", ()))
    chains, draws, seed = (contents["sampling"][key] for key in ("chains", "draws", "seed"))
    if completions:
        sites, cells = drawn_from(completions, program, evidence, chains * draws, seed)
        shared, free = sites | shared, cells | free
    probed = guesses(program, evidence) | few(shared)
    unknowns = unknowns_of(program, evidence, "all", probed, params, contents["tops"])
    tiled = contents.get("tiled")
    if set(unknowns.free) != set(tiled["sites"] if tiled else free):
        raise fingerprint.changed("other variables are unobserved in it")
    if tiled:
        given = SharedDraws(shared, params, chains * draws)
        free = TiledCells(given, unknowns, Recipe.restored(tiled))
    guide = contents["encoder"] and Encoder.restored(contents["encoder"])
    diagnostics = Diagnostics(**contents["diagnostics"])
    for problem in _problems_of_0_2(program, misread):
        warnings.warn(problem, FitWarning, stacklevel=4)
        if problem not in diagnostics.problems:
            diagnostics = replace(diagnostics, problems=(*diagnostics.problems, problem))
    stats = contents["stats"]
    return Posterior(unknowns, shared, free, params, diagnostics, stats, guide, completions), table
