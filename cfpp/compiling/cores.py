"""How many threads are worth running."""

from dask.system import CPU_COUNT


def cores() -> int:
    """Those that this process may use, which in a container are fewer than the machine has."""
    return CPU_COUNT
