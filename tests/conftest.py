import os
from pathlib import Path

import matplotlib
import pytest
import torch

from cfpp import errors
from cfpp.inference import arviz_bridge
from cfpp.inference.mcmc import nuts

# The tests run side by side, and their arrays are small. Workers and notebooks inherit this.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
matplotlib.use("agg")
nuts._PATIENCE = float("inf")  # no test may depend on the clock
# ArviZ writes a file on its first import of the day, and workers would race to do so.
arviz_bridge.arviz()


@pytest.fixture(scope="session", autouse=True)
def compiled_code_is_kept_apart(tmp_path_factory):
    """From the user's own cache. The workers of one run share it."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    os.environ.setdefault("CFPP_CACHE_DIR", str(folder / "compiled"))


@pytest.fixture(autouse=True)
def slow_paths_are_news():
    errors.slow_path.cache_clear()


@pytest.fixture(scope="session")
def reference():
    """The folder of public data sets, which is not part of the repository."""
    folder = os.environ.get("CFPP_REFERENCE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set CFPP_REFERENCE_DATA to the folder of reference data")
    return Path(folder)
