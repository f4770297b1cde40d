"""What the analyst says about a long table, which has a row for each unit and period."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cfpp.errors import ModelError


@dataclass(frozen=True)
class Timing:
    """The keywords of `SCM` that describe a long table."""

    time: str
    unit: str | None = None
    ends: tuple[str, ...] = ()
    step: float | str | None = None

    @staticmethod
    def of(unit: Any, time: Any, ends: str | Sequence[str], step: Any) -> "Timing | None":
        """None if the keywords say nothing, so that each row is a unit of its own."""
        ends = (ends,) if isinstance(ends, str) else tuple(dict.fromkeys(ends))
        if time is None:
            if unit is not None or ends or step is not None:
                raise ModelError(
                    "`unit`, `ends` and `step` describe a long table. Pass `time=` too, with the "
                    "name of the column that says which period a row is."
                )
            return None
        for name in (time, *([] if unit is None else [unit]), *ends):
            if not isinstance(name, str):
                raise ModelError(f"`unit`, `time` and `ends` take names, not {name!r}.")
        if unit == time:
            raise ModelError(
                f"{time!r} is both `unit` and `time`. For one series, leave out `unit`."
            )
        if not (
            step is None or isinstance(step, str) or (isinstance(step, int | float) and step > 0)
        ):
            raise ModelError(
                f"`step` is a positive number, or for dates text such as '7D', not {step!r}."
            )
        return Timing(time, unit, ends, step)

    @property
    def columns(self) -> list[str]:
        return [self.time] if self.unit is None else [self.unit, self.time]

    @property
    def keywords(self) -> dict[str, Any]:
        """The keywords that were given, with their values."""
        given = {"unit": self.unit, "time": self.time, "ends": list(self.ends), "step": self.step}
        return {keyword: value for keyword, value in given.items() if value}
