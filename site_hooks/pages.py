"""The MkDocs hook that adds the notebooks and the case studies, and runs every example."""

import ast
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import examples
import nbformat
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files
from nbclient.exceptions import CellExecutionError
from nbformat import NotebookNode
from nbformat.v4 import new_markdown_cell


def _case_study(script: Path) -> str:
    """A page whose title is the script's question, and whose text is the rest of its docstring."""
    source = script.read_text(encoding="utf-8")
    module = ast.parse(source)
    question, _, text = ast.get_docstring(module).partition("\n")
    code = "\n".join(source.splitlines()[module.body[0].end_lineno :]).strip()
    return f'# {question}\n{text}\n\n```python title="models/{script.name}"\n{code}\n```\n'


def _run_examples(page: str, notebook: NotebookNode) -> str:
    """Fill in the outputs of a page's examples, and return what went wrong, if anything did."""
    try:
        examples.run(notebook)
    except CellExecutionError as error:
        return f"An example in {page} failed.\n{error}\n"
    return ""


def on_files(files: Files, config: MkDocsConfig) -> Files:
    notebooks = {
        page.src_uri: examples.from_page(page.content_string)
        for page in files.documentation_pages()
        if "```python" in page.content_string
    }
    for path in sorted(examples.ROOT.glob("notebooks/*.ipynb")):
        files.append(File.generated(config, f"notebooks/{path.name}", abs_src_path=str(path)))
        notebook = notebooks[f"notebooks/{path.stem}.md"] = nbformat.read(path, 4)
        notebook.cells.append(
            new_markdown_cell(f"[Download this notebook]({path.name}) to run it.")
        )

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        if failures := "".join(pool.map(_run_examples, notebooks, notebooks.values())):
            raise PluginError(failures)

    pages = {name: examples.to_markdown(notebook) for name, notebook in notebooks.items()}
    for script in examples.ROOT.glob("models/*.py"):
        pages[f"models/{script.stem}.md"] = _case_study(script)
    for name, text in pages.items():
        if written := files.get_file_from_path(name):
            written.content_string = text
        else:
            files.append(File.generated(config, name, content=text))
    return files
