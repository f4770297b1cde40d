"""Opening a saved fit."""

from cfpp.fit import Fit
from cfpp.handlers.sites import Model
from cfpp.runtime.isolation import autograd_enabled
from cfpp.runtime.snapshot import snapshot
from cfpp.scm import SCM
from cfpp.storage import files, saved_fit
from cfpp.worlds.conditioning import abduction_of


@autograd_enabled()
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
    scm = model if isinstance(model, SCM) else SCM(model, **saved_fit.saved_options(contents))
    posterior, table = saved_fit.restored(contents, snapshot(scm._spec))
    return Fit(scm, abduction_of(posterior, **contents["sampling"]), posterior, table)
