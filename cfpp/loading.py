"""Opening a saved fit."""

from cfpp.fit import Fit
from cfpp.handlers.sites import Model
from cfpp.inference.fitting import facts_of
from cfpp.scm import SCM
from cfpp.storage import files, fits


def load(path: files.PathLike, model: Model | SCM) -> Fit:
    """The fit that `Fit.save` wrote. With the same seed, it gives the same answers.

    A file holds no code, so pass the model too. Its `columns`, built-in couplings and learned
    weights come from the file. With a coupling of your own, pass the `SCM`.

    Raises
    ------
    cfpp.errors.StorageError
        If the model is not the one that was fitted, or the file is damaged or from a later cfpp.
    """
    contents = files.read(path)
    scm = model if isinstance(model, SCM) else SCM(model, **fits.saved_options(contents))
    posterior, table = fits.restored(contents, scm._spec)
    return Fit(scm, facts_of(posterior, **contents["sampling"]), posterior, table)
