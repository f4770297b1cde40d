"""How a contender is called: `python FILE FUNCTION INPUT.npz OUTPUT.npz [SETTING ...]`."""

import sys
import time

import numpy as np


def serve(namespace):
    function, source, target, *settings = sys.argv[1:]
    np.savez(target, **namespace[function](dict(np.load(source)), *settings))


def timed(function, repeats=1):
    """The median seconds that a call takes, and its last result."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start)
    return np.median(seconds), result
