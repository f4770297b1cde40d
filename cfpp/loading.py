"""Opening a saved fit."""

from cfpp.fit import Fit
from cfpp.handlers.sites import Model
from cfpp.runtime.isolation import autograd_enabled
from cfpp.runtime.snapshot import snapshot
from cfpp.scm import SCM
from cfpp.storage import files, saved_fit
from cfpp.worlds.conditioning import abduction_of


@autograd_enabled()
def load(path: files.PathLike, model: Model | SCM | None = None) -> Fit:
    """The fit that `Fit.save` wrote. With the same seed, it gives the same answers.

    Parameters
    ----------
    path
        The file.
    model
        A file holds no code, so a hand-written model must be passed. Its `columns`, built-in
        couplings and learned weights come from the file. A fit from formulas or from a graph needs
        no model. With a coupling of your own, pass the `SCM`.

    Returns
    -------
    Fit
        The fit as it was saved.

    Raises
    ------
    cfpp.errors.StorageError
        If the model is not the one that was fitted, or the file is damaged or from a later cfpp.

    Examples
    --------
    >>> fit.save("fit.nc")
    >>> cfpp.load("fit.nc", model).posterior.equals(fit.posterior)
    True
    """
    contents = files.read(path)
    if isinstance(model, SCM):
        scm = model._with_model(saved_fit.saved_model(contents, model.model))
    else:
        scm = SCM(saved_fit.saved_model(contents, model), **saved_fit.saved_options(contents))
    posterior, table = saved_fit.restored(contents, snapshot(scm._spec))
    return Fit(scm, abduction_of(posterior, **contents["sampling"]), posterior, table)
