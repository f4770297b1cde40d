"""Running a page of the manual as a notebook, and writing what it showed back as Markdown.

A page's `python` blocks are its cells, and share their variables. Two forms are special:

- A block that opens with `python raises` must end in one of cfpp's errors, which is then shown.
- A comment such as `<!-- assert x > 0 -->` is run, and not shown. It checks what the text claims.
"""

import hashlib
import html
import os
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

import cfpp

ROOT = Path(__file__).parent.parent
_KEPT_OUTPUTS = ROOT / ".cache" / "examples"
_CELL = re.compile(
    r"^```python(?P<raises> raises)?\n(?P<code>.*?)\n```$|^<!-- (?P<check>assert .*?) -->$",
    re.DOTALL | re.MULTILINE,
)
_SETUP = """
import sys, warnings, cfpp
warnings.simplefilter("error", cfpp.errors.CfppWarning)
warnings.filterwarnings("ignore", category=FutureWarning, module="arviz")
"""
# IPython keeps a cell's exception in `sys.last_value`.
_WAS_REFUSED = "assert isinstance(vars(sys).pop('last_value'), cfpp.errors.CfppError)"
_AS_A_SCRIPT = 'get_ipython().ast_node_interactivity = "none"'


def _hidden(code: str) -> NotebookNode:
    return new_code_cell(code, metadata={"tags": ["hidden"]})


def from_page(text: str) -> NotebookNode:
    """A page's cells. As in a script, a last line's value is shown only if it is printed."""
    cells, position = [_hidden(_AS_A_SCRIPT)], 0
    for match in _CELL.finditer(text):
        cells.append(new_markdown_cell(text[position : match.start()]))
        position = match.end()
        if match["check"]:
            cells.append(_hidden(match["check"]))
        else:
            tags = ["raises-exception"] if match["raises"] else []
            cells.append(new_code_cell(match["code"], metadata={"tags": tags}))
        if match["raises"]:
            cells.append(_hidden(_WAS_REFUSED))
    return new_notebook(cells=[*cells, new_markdown_cell(text[position:])])


@cache
def _package_text() -> bytes:
    """All that an example's output depends on, beside its own code."""
    sources = sorted(
        path for path in Path(cfpp.__file__).parent.rglob("*") if path.suffix in (".py", ".c", ".h")
    )
    return b"".join(path.read_bytes() for path in [*sources, ROOT / "constraints.txt"])


def _execute(cells: list[NotebookNode]) -> NotebookNode:
    notebook = new_notebook(cells=[_hidden(_SETUP), *cells])
    # Pages run side by side, so each gets one thread.
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    environment.pop("MPLBACKEND", None)
    with tempfile.TemporaryDirectory() as folder:
        client = NotebookClient(notebook, timeout=900, resources={"metadata": {"path": folder}})
        return client.execute(env=environment, stderr=subprocess.DEVNULL)


def run(notebook: NotebookNode) -> None:
    """Fill in the cells' outputs. They are kept until the code of the cells or of cfpp changes."""
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    code = repr([cell.source for cell in cells]).encode()
    kept = _KEPT_OUTPUTS / f"{hashlib.sha256(code + _package_text()).hexdigest()}.ipynb"
    if not kept.exists():
        executed = _execute(cells)
        kept.parent.mkdir(parents=True, exist_ok=True)
        nbformat.write(executed, kept)
    _setup, *executed_cells = nbformat.read(kept, 4).cells
    for cell, done in zip(cells, executed_cells, strict=True):
        cell.outputs = done.outputs


def _printed(text: str, style: str = "output") -> str:
    return f'<pre class="{style}">{html.escape(text.rstrip())}</pre>'


def _shown(output: NotebookNode) -> str:
    """One output as HTML. Progress bars and widgets have none."""
    if output.output_type == "stream":
        return _printed(output.text) if output.name == "stdout" else ""
    if output.output_type == "error":
        return _printed(f"{output.ename}: {output.evalue}", "output refusal")
    data = output.data
    if "application/vnd.jupyter.widget-view+json" in data:
        return ""
    if "image/png" in data:
        source = f"data:image/png;base64,{data['image/png'].strip()}"
        return f'<div><img alt="The picture that the code above draws" src="{source}"></div>'
    if "text/html" in data:
        return f'<div class="output">{data["text/html"]}</div>'
    return _printed(data["text/plain"])


def _joined(outputs: list[NotebookNode]) -> list[NotebookNode]:
    """The outputs, with what a cell printed in several pieces as one."""
    joined: list[NotebookNode] = []
    for output in filter(_shown, outputs):
        if joined and output.output_type == joined[-1].output_type == "stream":
            joined[-1].text += output.text
        else:
            joined.append(output)
    return joined


def to_markdown(notebook: NotebookNode) -> str:
    parts = []
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            parts.append(cell.source)
        elif "hidden" not in cell.metadata.get("tags", ()):
            parts += [f"```python\n{cell.source}\n```", *map(_shown, _joined(cell.outputs))]
    return "\n\n".join(parts)
