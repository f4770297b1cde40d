"""Each test meets a refusal, does what its message says, and checks the answer that follows."""

import pytest

from cfpp.errors import CfppError

FEW = {"draws": 3, "chains": 1, "seed": 0}


def advises(words):
    """A context that must end in a refusal whose message has these words."""
    return pytest.raises(CfppError, match=words)
