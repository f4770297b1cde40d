"""Time cfpp against its peers: `python -m benchmarks.run PEERS_PYTHON [SECTION ...]`.

Every contender runs alone, in a new process with no compiled code to hand. A time counts only if
the answer agrees with cfpp's.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import breadth_tables, problems
from cfpp.inference import arviz_bridge

REPEATS = 3
FIGURES = ("seconds", "again", "recompiled")


def call(contender, function, data, *settings, python=None, **environment):
    python = python or (sys.executable if contender.endswith("cfpp") else sys.argv[1])
    script = Path(__file__).with_name("contenders") / f"{contender}.py"
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in.npz"), Path(folder, "out.npz")
        np.savez(source, **data)
        cold = {"PYTENSOR_FLAGS": f"base_compiledir={folder}", "NUMBA_CACHE_DIR": folder}
        cold |= {"CFPP_CACHE_DIR": folder, "PYTHONPATH": str(script.parents[2]), **environment}
        command = [python, script, function, source, target, *map(str, settings)]
        run = subprocess.run(command, env=os.environ | cold, capture_output=True, text=True)
        if run.returncode:
            sys.exit(run.stderr[-3000:])
        return dict(np.load(target))


def middle(runs, key="seconds"):
    return sorted(runs, key=lambda run: run[key])[len(runs) // 2]


def show(*cells):
    texts = (c if isinstance(c, str) else f"{c:,.{0 if c >= 100 else 2}f}" for c in cells)
    print(" | ".join(texts), flush=True)


def described(run, names=None):
    """The smallest bulk ESS, and every parameter's mean with its Monte Carlo error."""
    names = sorted((names or run).keys() - set(FIGURES))
    if "L" in names:  # the rest of a correlation matrix's root follows from these
        run = run | {"L": run["L"][..., *np.tril_indices(run["L"].shape[-1], -1)]}
    draws = np.concatenate([run[name].reshape(*run[name].shape[:2], -1) for name in names], 2)
    found = arviz_bridge.diagnostics(draws, only=("ess_bulk", "mcse_mean", "r_hat"))
    ess = found["ess_bulk"].min()
    return run | found | {"ess": ess, "rate": ess / run["seconds"], "mean": draws.mean((0, 1))}


def lead(ours, theirs):
    """cfpp's effective draws a second over a peer's, if they have the same posterior."""
    error = np.hypot(theirs["mcse_mean"], ours["mcse_mean"])
    agrees = (abs(theirs["mean"] - ours["mean"]) < 5 * error).all() and theirs["r_hat"].max() < 1.1
    return ours["rate"] / theirs["rate"] if agrees else "another answer"


def nuts():
    show("model", "contender", "seconds", "ESS", "ESS/s", "cfpp's ratio", "ESS/s once compiled")
    for problem, table in problems.TABLES.items():
        peers = ["with_numpyro", "with_pymc"]
        if problem == "nhefs":  # Pyro takes many minutes over each model
            peers.append("with_pyro")
        entries = [("with_cfpp", "default", REPEATS)]
        entries += [(name, s, 1) for name in peers for s in ("default", "tuned")]
        for name, settings, count in entries:
            runs = [call(name, "nuts", table(), problem, settings, seed) for seed in range(count)]
            run = middle([described(own) for own in runs], "rate")
            if name == "with_cfpp":
                ours = run
                show(problem, "functions compiled for a second fit", run["recompiled"])
            warm = run["ess"] / run["again"] if "again" in run else ""
            figures = run["seconds"], run["ess"], run["rate"], lead(ours, run), warm
            show(problem, f"{name} {settings}", *figures)


def breadth():
    """Every contender has its default settings. ESS is of the parameters that units share."""
    show("model", "contender", "seconds", "ESS", "ESS/s", "cfpp's ratio")
    for problem, table in breadth_tables.TABLES.items():
        runs = [call("breadth_cfpp", "nuts", table(), problem, "", seed) for seed in range(REPEATS)]
        ours = middle([described(run) for run in runs], "rate")
        show(problem, "cfpp", ours["seconds"], ours["ess"], ours["rate"])
        for peer in "numpyro", "pymc":
            run = described(call(f"breadth_{peer}", "nuts", table(), problem, "", 0), runs[0])
            show(problem, peer, run["seconds"], run["ess"], run["rate"], lead(ours, run))


def bundled():
    """NHEFS with nothing on the path, so that cfpp uses the compiler that comes with it."""
    show("contender", "seconds", "ESS/s", "over NumPyro's")
    task = "nuts", problems.nhefs(), "nhefs", "default"
    peer = described(call("with_numpyro", *task, 0))
    show("NumPyro", peer["seconds"], peer["rate"])
    for name, environment in ("the system's", {}), ("the bundled", {"PATH": "", "CC": ""}):
        runs = [call("with_cfpp", *task, seed, **environment) for seed in range(REPEATS)]
        ours = middle([described(run) for run in runs], "rate")
        show(f"cfpp with {name} compiler", ours["seconds"], ours["rate"], lead(ours, peer))


def textbook():
    clock = "import time; s = time.perf_counter(); import torch; print(time.perf_counter() - s)"
    imports = [float(subprocess.check_output([sys.executable, "-c", clock])) for _ in range(5)]
    show("import torch", np.median(imports))
    t, y = np.arange(10) % 2, np.arange(10) / 3
    for kind, exact in (("known", 2), ("fitted", t @ y / (t.sum() + 1 / 25))):
        run = middle(
            [call("with_cfpp", "textbook", {"t": t, "y": y}, kind) for _ in range(REPEATS)]
        )
        assert abs(run["answer"] - exact) < 0.06
        show(kind, run["seconds"], "times the import", run["seconds"] / np.median(imports))


def svi():
    data = problems.nhefs()
    ours = middle([call("with_cfpp", "svi", data) for _ in range(REPEATS)])
    show("cfpp", ours["seconds"], "ELBO", f"{ours['elbo']:.1f}")
    for settings in ("default", "tuned"):
        run = call("with_pyro", "svi", data, settings, ours["elbo"] - 1)
        gain = ours["gain"].reshape(-1, 2)
        agrees = (abs(run["gain"] - gain.mean(0)) < gain.std(0) / 2).all()
        state = "reached" if agrees and run["elbo"] >= ours["elbo"] - 1 else "NOT reached"
        ratio = run["seconds"] / ours["seconds"]
        show(f"Pyro {settings}", run["seconds"], f"{state} in {run['steps']} steps", ratio)
    stock = call("with_pyro", "own_guide", data)
    for optimiser in "cfpp's", "Adam":
        run = call("with_cfpp", "own_guide", data, optimiser)
        rate = run["draws"] / run["seconds"] * stock["seconds"] / stock["draws"]
        show(
            f"a guide of one's own, with {optimiser} steps",
            run["seconds"],
            "times Pyro's rate",
            rate,
        )


def replay():
    ours = middle([call("with_cfpp", "replay", {}, "Normal") for _ in range(REPEATS)])
    show("contender", "seconds", "against cfpp's first call", "against its later calls")
    show("cfpp: first call, and later ones", ours["seconds"], ours["again"])
    for entry in (
        ("by_hand", "in_torch", ours),
        *(("with_chirho", "replay", ours, settings) for settings in ("default", "tuned")),
    ):
        run = middle([call(*entry) for _ in range(REPEATS)])
        np.testing.assert_allclose(run["answer"], ours["answer"], atol=1e-9)
        ratios = (run["seconds"] / ours[key] for key in ("seconds", "again"))
        show(" ".join([entry[0], *entry[3:]]), run["seconds"], *ratios)


def families(share=20):
    """SciPy does one draw in `share`, and its time is multiplied up."""
    show("family", "cfpp's first call", "SciPy", "ratio", "ratio to `ppf` alone")
    for family in ("Bernoulli", "Poisson", "NegativeBinomial", "Gamma"):
        ours = call("with_cfpp", "replay", {}, family)
        run = call("by_hand", "in_scipy", ours | {"b": ours["b"][::share]}, family)
        gaps = run["answer"] - ours["answer"][::share]
        assert abs(gaps.mean()) < 4.5 * gaps.std() / gaps.size**0.5 + 1e-8
        ratios = (share * run[key] / ours["seconds"] for key in ("seconds", "ppf"))
        show(family, ours["seconds"], share * run["seconds"], *ratios)


def interactive():
    for name, figure in call("with_cfpp", "small_queries", {}).items():
        show(name, figure)
    show("analysis", "seconds to fit", "to audit")
    for study in "NHEFS", "RHC":
        run = call("with_cfpp", "audit", {}, study)
        show(study, run["fit"], run["audit"])


def scaling():
    for name, ratio in call("with_cfpp", "scaling", {}).items():
        show(f"ten times the {name}", ratio)


def million():
    for study in "million", "million_latents":
        run = call("with_cfpp", study, {})
        show(study, "peak GB", run.pop("peak") / 1e9, *(x for item in run.items() for x in item))


SECTIONS = {
    f.__name__: f
    for f in (
        nuts,
        breadth,
        bundled,
        textbook,
        svi,
        replay,
        families,
        interactive,
        scaling,
        million,
    )
}

if __name__ == "__main__":
    for section in sys.argv[2:] or SECTIONS:
        print(f"\n## {section}")
        SECTIONS[section]()
