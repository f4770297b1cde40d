"""Incidents of the PetShop data, whose true causes are known."""

from models import petshop


def test_the_service_that_failed_is_blamed(reference):
    """All 26 are in the benchmarks. These are the first for each of three true causes."""
    folder = reference / "petshop"
    options = {"method": "svi", "seed": 0, "progress": False}
    monitor, windows = petshop.Monitor(folder, "availability", **options), {}
    for _, metric, window, cause in petshop.incidents(folder):
        if metric == "availability":
            windows.setdefault(cause, window)
    for cause, window in list(windows.items())[:3]:
        assert monitor.shares(window).mean(("chain", "draw")).idxmax() == cause
        assert monitor.alarms(window).all()
