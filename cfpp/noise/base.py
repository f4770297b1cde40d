"""The protocol that every coupling follows."""

from abc import ABC, abstractmethod

from torch import Tensor

from cfpp.noise.families import Distribution


class Noise(ABC):
    """A way to read a distribution as `value = f(parameters, noise)`.

    Noise is always an array of independent standard normals. Two worlds that share it are
    coupled through `f`. Methods get float64 tensors, must treat the elements of the batch
    separately, and must draw no random numbers of their own.
    """

    def shape(self, dist: Distribution) -> tuple[int, ...]:
        """The shape of the noise, which starts with `dist.batch_shape`.

        Parameters
        ----------
        dist
            A site's distribution.

        Returns
        -------
        tuple of int
            The sizes of its axes.
        """
        return (*dist.batch_shape, *dist.event_shape)

    @abstractmethod
    def to_value(self, dist: Distribution, noise: Tensor) -> Tensor:
        """The function `f` itself, from noise to a value.

        Parameters
        ----------
        dist
            A site's distribution.
        noise
            Standard normals, in the `shape` of the noise.

        Returns
        -------
        torch.Tensor
            A value, which must have the law of `dist` when the noise is standard normal.
        """

    @abstractmethod
    def to_noise(self, dist: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        """A draw of the noise, given the value that it made.

        Parameters
        ----------
        dist
            A site's distribution.
        value
            The site's value.
        fresh
            Independent standard normals in the shape of the noise, to be used where the value does
            not determine the noise.

        Returns
        -------
        torch.Tensor
            The noise, or NaN where the value is impossible. A value on the very end of a continuous
            support has infinite noise.
        """

    def shortcut(self, before: Distribution, value: Tensor, after: Distribution) -> Tensor | None:
        """The value under one distribution, with the noise that it has under another.

        A coupling need not have this. It spares the way through the noise, where a formula can.

        Parameters
        ----------
        before, after
            The site's distribution in fact, and in the changed world.
        value
            Its factual value.

        Returns
        -------
        torch.Tensor or None
            The changed value, or None if there is no such formula.
        """
        return None

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"
