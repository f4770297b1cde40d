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
        """The shape of the noise, which starts with `dist.batch_shape`."""
        return (*dist.batch_shape, *dist.event_shape)

    @abstractmethod
    def to_value(self, dist: Distribution, noise: Tensor) -> Tensor:
        """`f` itself. Standard normal noise must give a value with the law of `dist`."""

    @abstractmethod
    def to_noise(self, dist: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        """A draw of the noise given `value`, or NaN where the value is impossible.

        `fresh` holds independent standard normals in the shape of the noise, to be used
        where the value does not determine the noise. A value on the very end of a continuous
        support has infinite noise.
        """

    def shortcut(self, before: Distribution, value: Tensor, after: Distribution) -> Tensor | None:
        """The value under `after` with the noise it has under `before`, if a formula gives it."""
        return None

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"
