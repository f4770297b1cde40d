"""A guide for twin worlds."""

from collections.abc import Callable
from typing import Any

from pyro import poutine
from torch import Tensor

from cfpp.handlers.sites import Model
from cfpp.inference.svi.guides import Amortised, Correlated
from cfpp.twins.models import Conditioned


class TwinWorldGuide:
    """A guide over the factual unknowns of a twin world, so that one fit serves every `do`.

    It is a Gaussian that keeps their correlations. Its first call fits a starting point, so a few
    hundred steps of `SVI` with a learning rate near 0.01 are usually enough.

    Parameters
    ----------
    model
        From `cfpp.twin_world` or `cfpp.condition`, or a model with `obs=`.
    amortised
        Give each unit's latents by an encoder of its evidence. Such a guide trains on minibatches
        (`cfpp.condition(..., batch_size=...)`), and serves other units through `on`. Its network
        needs a lower learning rate, such as 0.002.
    """

    def __init__(self, model: Model, amortised: bool = False) -> None:
        self.model, self.amortised = _conditioned(model), amortised
        self._module: Correlated | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        return self._guide(self.model, args, kwargs)

    def on(self, model: Model) -> Callable[..., dict[str, Tensor]]:
        """This guide, for the same model on other units, who do not update what is shared.

        Parameters
        ----------
        model
            The model, conditioned on the other units' evidence.

        Returns
        -------
        callable
            A Pyro guide for that model, with this one's parameters.

        Raises
        ------
        cfpp.errors.FitError
            When it is called, if the guide is not amortised and the units have unknowns of their
            own.
        """
        other = _conditioned(model)
        return lambda *args, **kwargs: self._guide(other, args, kwargs)

    def _guide(self, model: Conditioned, args: Any, kwargs: Any) -> dict[str, Tensor]:
        collapsed = model.bind(*args, **kwargs).collapsed
        if self._module is None:
            with poutine.block():
                self._module = Amortised(collapsed) if self.amortised else Correlated(collapsed)
        return self._module(collapsed)


def _conditioned(model: Model) -> Conditioned:
    return model if isinstance(model, Conditioned) else Conditioned(model, {})
