"""How a contender is called: `python FILE FUNCTION INPUT.npz OUTPUT.npz [SETTING ...]`."""

import sys

import numpy as np


def serve(namespace):
    function, source, target, *settings = sys.argv[1:]
    np.savez(target, **namespace[function](dict(np.load(source)), *settings))
