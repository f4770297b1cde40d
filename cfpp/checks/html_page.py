"""The audit's verdicts, as text and as one HTML page."""

import base64
import html
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from cfpp.errors import counted, joined

_MAX_ROWS = 8
_WORDS = {True: "OK", False: "Look", None: "Not checked"}
_STYLE = """
.cfpp { max-width: 62em; margin: 0 auto; padding: 1em; color: #222; background: #fff;
  font: 15px/1.45 system-ui, sans-serif; }
.cfpp section { padding: .4em 0 1em; border-top: 1px solid #ddd; }
.cfpp h1 { font-size: 1.6em; }
.cfpp h2 { margin: .5em 0; font-size: 1.15em; }
.cfpp img { max-width: 100%; }
.cfpp table { border-collapse: collapse; font-size: .88em; }
.cfpp td, .cfpp th { padding: .2em .6em; border: 0; border-bottom: 1px solid #eee;
  text-align: right; }
.cfpp .verdicts { margin-bottom: 1em; font-size: 1em; }
.cfpp .verdicts td, .cfpp tbody th { text-align: left; vertical-align: top; }
.cfpp .parts { display: flex; flex-wrap: wrap; gap: 1em; align-items: flex-start;
  overflow-x: auto; }
.cfpp b { padding: .15em .55em; border-radius: .8em; background: #e5e5e5; font-size: .8em;
  white-space: nowrap; }
.cfpp b.True { background: #cdebd8; }
.cfpp b.False { background: #ffd9a8; }
"""


@dataclass(frozen=True)
class Section:
    """One check on the page: its verdict, and any table and picture."""

    passed: bool | None  # None if the check does not apply, or could test nothing
    verdict: str
    table: pd.DataFrame | None = None
    picture: bytes | None = None

    def _badge(self) -> str:
        return f'<b class="{self.passed}">{_WORDS[self.passed]}</b>'

    def _parts(self) -> Iterator[str]:
        if self.picture:
            source = f"data:image/png;base64,{base64.b64encode(self.picture).decode()}"
            yield f'<img alt="{html.escape(self.verdict)}" src="{source}">'
        if self.table is not None and len(self.table):
            shown = pd.DataFrame(self.table).head(_MAX_ROWS)
            cells = shown.to_html(float_format="{:.4g}".format, border=0, escape=True)
            if len(self.table) > _MAX_ROWS:
                cells += f"<small>The first {_MAX_ROWS} of {len(self.table)} rows.</small>"
            yield f"<div>{cells}</div>"


@dataclass(frozen=True, repr=False)
class Audit:
    """The checks of one effect. It shows itself in a notebook, and prints its verdicts.

    Attributes
    ----------
    title
        What the audit is of.
    sections
        Each check by its name, with `passed`, a `verdict`, and any `table` and `picture`.
    finding
        The estimate and what it comes from, in sentences.
    """

    title: str
    sections: dict[str, Section]
    finding: str

    @property
    def abstract(self) -> str:
        """One paragraph for a report: the estimate, its basis, and how the checks went."""
        names: dict[bool | None, list[str]] = {True: [], False: [], None: []}
        for name, section in self.sections.items():
            names[section.passed].append(name.lower())
        made = len(names[True]) + len(names[False])
        sentences = [self.finding]
        if names[False]:
            sentences.append(
                f"The audit made {counted(made, 'check')}, and {len(names[False])} of them "
                f"called for a closer look ({joined(names[False], made)})."
            )
        else:
            sentences.append(f"The audit made {counted(made, 'check')}, and found nothing amiss.")
        if unchecked := names[None]:
            sentences.append(
                f"It left out what it could not test ({joined(unchecked, len(unchecked))})."
            )
        return " ".join(sentences)

    def _repr_html_(self) -> str:
        rows, bodies = [], []
        for name, part in self.sections.items():
            name, verdict = html.escape(name), html.escape(part.verdict)
            rows.append(f"<tr><th>{name}</th><td>{part._badge()}</td><td>{verdict}</td></tr>")
            if details := "".join(part._parts()):
                heading = f"<h2>{name} {part._badge()}</h2><p>{verdict}</p>"
                bodies.append(f'<section>{heading}<div class="parts">{details}</div></section>')
        return (
            f'<style>{_STYLE}</style><div class="cfpp"><h1>{html.escape(self.title)}</h1>'
            f"<p>{html.escape(self.abstract)}</p>"
            f'<table class="verdicts">{"".join(rows)}</table>{"".join(bodies)}</div>'
        )

    def to_html(self) -> str:
        """The audit as a web page.

        Returns
        -------
        str
            A whole HTML document, with its pictures inside it.
        """
        return (
            '<!doctype html><html lang="en"><head><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width">'
            f"<title>{html.escape(self.title)}</title></head>"
            f"<body>{self._repr_html_()}</body></html>"
        )

    def save(self, path: str | Path) -> None:
        """Write the audit to one HTML file, which needs nothing else to be read.

        Parameters
        ----------
        path
            The file to write. One that exists is replaced.
        """
        Path(path).write_text(self.to_html(), encoding="utf-8")

    def __repr__(self) -> str:
        return "\n".join(
            [
                self.title,
                self.abstract,
                *(
                    f"  [{_WORDS[s.passed]}] {name}: {s.verdict}"
                    for name, s in self.sections.items()
                ),
            ]
        )
