"""Runs the README's program outside the clone: `python tests/readme.py FOLDER_THAT_HOLDS_CFPP`."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
_SAME_BY_HAND = "assert abs(cfpp.effect(world, 'quit', 'gain').mean() - 3.3) < 0.1\n"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


def check_readme(home=""):
    readme, number = ROOT / "README.md", r"-?\d+\.\d+"
    program = "".join(blocks(readme, "python")) + _SAME_BY_HAND
    program += f"assert cfpp.__file__.startswith({home!r})"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", program]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0 and "Warning" not in run.stderr, run.stderr
    shown = blocks(readme, "text")[0]
    assert re.sub(number, "", run.stdout).split() == re.sub(number, "", shown).split()
    printed, expected = ([*map(float, re.findall(number, text))] for text in (run.stdout, shown))
    # A last digit may round the other way. The last interval is wide, and so has more error.
    np.testing.assert_allclose(printed[:-2], expected[:-2], atol=0.11)
    np.testing.assert_allclose(printed[-2:], expected[-2:], atol=1)


if __name__ == "__main__":
    check_readme(sys.argv[1])
