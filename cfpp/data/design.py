"""What the analyst says about how a table was sampled."""

from dataclasses import asdict, dataclass

from cfpp.errors import DataError


@dataclass(frozen=True)
class Design:
    """The keywords that describe a table's sampling. Each is a name, or None. See `SCM.fit`."""

    counts: str | None = None
    weights: str | None = None
    cluster: str | None = None
    selected: str | None = None

    def __post_init__(self) -> None:
        for keyword, name in self.declared.items():
            if not isinstance(name, str):
                raise DataError(
                    f"`{keyword}` is the name of one column or variable, not a "
                    f"{type(name).__name__}. Add the values to the table, and pass their name."
                )
            if not name:
                raise DataError(f"`{keyword}` is empty. Give a name, or leave it out.")
        if self.counts is not None and self.counts == self.weights:
            raise DataError(
                f"{self.counts!r} is given as both `counts` and `weights`. Pass it as `counts` if "
                "it says how many units were recorded, or else as `weights`."
            )

    @property
    def declared(self) -> dict[str, str]:
        return {keyword: name for keyword, name in asdict(self).items() if name is not None}

    @property
    def needs_sandwich(self) -> bool:
        """Whether a posterior's own width is not that of the sampling error."""
        return self.weights is not None or self.cluster is not None

    def __str__(self) -> str:
        return ", ".join(f"{keyword}={name!r}" for keyword, name in self.declared.items())


SIMPLE_RANDOM = Design()
