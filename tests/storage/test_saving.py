"""A saved fit answers as the original does, and a file that cannot says why."""

import datetime
import decimal
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import h5netcdf
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr

import cfpp
from cfpp.errors import FitWarning, StorageError
from cfpp.inference.arviz_bridge import arviz
from tests.helpers import QUICK, trial
from tests.reading.test_pyro_meaning import tilted
from tests.saved import sampled, study

FOLDER = Path(study.__file__).parent
SVI = {"method": "svi", "draws": 20, "chains": 2, "seed": 2**70, "progress": False}
rough = pytest.mark.filterwarnings("ignore::cfpp.errors.FitWarning")


def regression(x, prior=5.0, bend=0.0, factor=2.0):
    b = pyro.sample("b", dist.Normal(0, prior).expand([3]).to_event(1))
    with cfpp.units():
        t = pyro.sample("t", dist.Bernoulli(logits=x))
        y = pyro.sample("y", dist.Normal(b[0] + b[1] * t + b[2] * x + bend * x**2, 1.0))
        pyro.deterministic("cost", factor * y)


@pytest.fixture(scope="module")
def fit():
    return cfpp.SCM(regression).fit(trial(), **QUICK)


@pytest.fixture
def path(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    return tmp_path / "fit.nc"


def test_a_fit_whose_model_was_misread_opens_and_goes_on_saying_so(tmp_path):
    with pytest.warns(FitWarning, match=r"misread the density of 'b \(log_density\)'"):
        fit = cfpp.load(FOLDER / "format_1_delta.nc", tilted)
    assert float(fit.posterior["a"][0, 0]) == pytest.approx(2.81515219)
    fit.save(tmp_path / "again.nc")
    assert "Fit again" in cfpp.load(tmp_path / "again.nc", tilted).diagnostics.problems[-1]


@rough
def test_format_1_opens_and_answers_as_it_did():
    fit = cfpp.load(FOLDER / "format_1.nc", study.model)
    expected = json.loads((FOLDER / "format_1.json").read_text())
    for name, found in study.answers(fit).items():
        np.testing.assert_allclose(found, expected[name], rtol=1e-7, atol=1e-9)
    assert fit.abduct().to_frame()["arm"].cat.categories.tolist() == ["none", "low", "high"]
    assert fit.abduct().to_frame().index.equals(study.table().index)


def test_format_2_opens_with_its_sampling_and_answers_as_it_did():
    fit = cfpp.load(FOLDER / "format_2.nc", sampled.model)
    expected = json.loads((FOLDER / "format_2.json").read_text())
    for name, draws in sampled.answers(fit).items():
        np.testing.assert_allclose(draws, expected[name], rtol=1e-7, atol=1e-9)
    assert all(f"{keyword}={name!r}" in str(fit) for keyword, name in sampled.DESIGN.items())


def counted(n, times=1):
    p = pyro.sample("p", dist.Beta(1, 1))
    with cfpp.units(), pyro.poutine.scale(scale=n * times):
        pyro.sample("y", dist.Bernoulli(p))


def test_format_1_with_a_scale_by_row_answers_as_it_did_and_says_what_that_is(tmp_path):
    path = FOLDER / "format_1_scale.nc"  # of the rows y = 0 and 1, with the scales 1.5 and 4.5
    for _ in range(2):
        with pytest.warns(FitWarning, match="count each row once"):
            fit = cfpp.load(path, counted)
        assert (fit.abduct().mean("y", target="sample") == 0.5).all()
        fit.save(path := tmp_path / "again.nc")


def test_a_scale_that_has_changed_is_another_model(tmp_path):
    table = {"y": [0, 1], "n": [2, 6]}
    cfpp.SCM(counted).fit(table, seed=0, progress=False).save(tmp_path / "fit.nc")
    assert (
        cfpp.load(tmp_path / "fit.nc", counted).abduct().mean("y", target="sample") == 0.75
    ).all()
    with pytest.raises(StorageError, match="other counts"):
        cfpp.load(tmp_path / "fit.nc", lambda n: counted(n, 2))


@rough
def test_a_new_process_gives_exactly_the_same_answers(tmp_path):
    scm = cfpp.SCM(study.model, **study.OPTIONS)
    fit = scm.fit(study.table(), guide="amortised", max_steps=100, **SVI)
    fit.save(tmp_path / "fit.nc")
    program = """
import sys, numpy, cfpp
from tests.saved import study
fit = cfpp.load(sys.argv[1] + "/fit.nc", study.model)
numpy.savez(sys.argv[1] + "/answers", **study.answers(fit), words=repr(fit))
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, cwd=FOLDER.parent.parent)
    found = np.load(tmp_path / "answers.npz")
    for name, expected in study.answers(fit).items():
        np.testing.assert_array_equal(found[name], expected)
    assert found["words"] == repr(fit)
    assert b"private" not in (tmp_path / "fit.nc").read_bytes()


def test_arviz_reads_the_file(fit, path):
    data = arviz().from_netcdf(str(path))
    np.testing.assert_array_equal(data.posterior["b"], fit.posterior["b"])
    assert len(arviz().summary(data)) == 3 and not data.sample_stats["diverging"].any()
    loaded = cfpp.load(path, regression)
    assert loaded.diagnostics == fit.diagnostics
    xr.testing.assert_equal(
        loaded.to_arviz().log_likelihood["y"], fit.to_arviz().log_likelihood["y"]
    )
    loaded.save(path)
    xr.testing.assert_identical(cfpp.load(path, regression).posterior, fit.posterior)


N = 12
INDEXES = {
    "duplicates": pd.Index([1, 1, *range(N - 2)]),
    "mixed": pd.Index(["ann", (1, "a"), 2.5, None, *range(N - 4)]),
    "dates": pd.date_range("2020", periods=N, tz="Europe/Paris", name="when"),
    "plain dates": pd.Index([datetime.date(2020, 1, i + 1) for i in range(N)]),
    "naive times": pd.date_range("2020", periods=N),
    "periods": pd.period_range("2020", periods=N, freq="M"),
    "categories": pd.CategoricalIndex(list("abcdefghijkl")),
    "levels": pd.MultiIndex.from_product([["a", "b"], range(N // 2)], names=["site/id", None]),
}
TABLES = {name: trial(N).set_axis(index) for name, index in INDEXES.items()} | {
    "nullable": trial(N).convert_dtypes().mask(np.eye(N, 3, 1, dtype=bool)),
    "text": trial(N).astype(str).assign(t=["no", "yes"] * (N // 2)),
    "decimals": trial(N).assign(x=[decimal.Decimal(i) / 8 for i in range(N)]),
    "intervals": trial(N).assign(y=pd.interval_range(0, periods=N)),
    "mapping": {"x": torch.arange(N) / N, "t": [1, None] * (N // 2), "y": 1.5, "prior": 2.0},
    "shuffled series": {"x": trial(N)["x"], "y": trial(N)["y"][::-1], "b": np.ones(3)},
}


@rough
@pytest.mark.parametrize("name", TABLES)
def test_any_table_comes_back(name, tmp_path):
    fit = cfpp.SCM(regression).fit(TABLES[name], max_steps=100, **SVI)
    fit.save(tmp_path / "fit.nc")
    ours, theirs = (f.abduct().do(x=1) for f in (cfpp.load(tmp_path / "fit.nc", regression), fit))
    pd.testing.assert_frame_equal(
        ours.to_frame(), theirs.to_frame(), check_exact=True, check_freq=False
    )
    np.testing.assert_array_equal(ours["y"], theirs["y"])
    assert ours["y"].attrs == theirs["y"].attrs


def test_the_table_is_saved_as_it_was_fitted(tmp_path):
    table = {name: column.to_numpy(copy=True) for name, column in trial().items()}
    fit = cfpp.SCM(regression).fit(table, **SVI)
    table["y"] += 100
    fit.save(tmp_path / "fit.nc")
    assert cfpp.load(tmp_path / "fit.nc", regression).abduct()["y"].max() < 20


def with_another_site(x):
    regression(x)
    pyro.sample("extra", dist.Normal(0, 1))


@pytest.mark.parametrize(
    ("model", "says"),
    [
        (lambda x: regression(x, prior=5.1), "'b' gives other numbers"),
        (lambda x: regression(x, bend=1e-3), "'y' gives other numbers"),
        (lambda x: regression(x, factor=3), "'cost' gives other numbers"),
        (with_another_site, "'extra' has been added"),
        (lambda x, z: regression(x + z), "not the model that was fitted"),
        (cfpp.SCM(regression, noise={"t": cfpp.noise.GumbelMax()}), "it had `noise={}`"),
    ],
)
def test_a_changed_model_is_refused(path, model, says):
    with pytest.raises(StorageError, match=says):
        cfpp.load(path, model)


def logged(x, y, seen=torch.log, rare=1.0, hidden=1.0, sign=1.0, weight=1.0, small=1e-10):
    b = pyro.sample("b", dist.Normal(0, 1))
    with cfpp.units():
        odd = pyro.sample("odd", dist.Bernoulli(1e-5))
        centre = b + rare * (x == 1) + hidden * odd
        flipped = dist.transforms.AffineTransform(centre, sign)
        noisy = dist.TransformedDistribution(dist.Normal(0 * centre, 1), [flipped])
        pyro.deterministic("tiny", small * pyro.sample("log_y", noisy, obs=seen(y)))
    pyro.sample("more", dist.Normal(b, 1).mask(weight == 1), obs=torch.tensor(0.5))


def test_changes_that_seldom_show_are_refused(tmp_path):
    x = np.select([np.arange(30_000) == 1234, np.arange(30_000) % 2 == 0], [1, 2], 0)
    table = {"x": x, "y": 1 + np.arange(30_000) % 3}
    cfpp.SCM(logged).fit(table, **SVI).save(tmp_path / "fit.nc")
    assert cfpp.load(tmp_path / "fit.nc", logged).seed == SVI["seed"]
    changes = {"rare": 2, "hidden": 2, "sign": -1.0, "weight": 0, "small": 2e-10}
    for name, value in [*changes.items(), ("seen", torch.log10), ("seen", lambda y: y)]:
        with pytest.raises(StorageError, match="not the model that was fitted"):
            cfpp.load(tmp_path / "fit.nc", partial(logged, **{name: value}))


def test_a_model_may_be_rewritten_if_it_means_the_same(fit, path):
    loaded = cfpp.load(path, lambda x: regression(2 * x - x))
    xr.testing.assert_allclose(loaded.abduct().do(t=1)["y"], fit.abduct().do(t=1)["y"])


def test_a_coupling_of_ones_own_must_be_passed(tmp_path):
    class Mine(cfpp.noise.Quantile):
        pass

    scm = cfpp.SCM(regression, noise={"y": Mine()})
    scm.fit(trial(), **SVI).save(tmp_path / "fit.nc")
    with pytest.raises(StorageError, match="Pass the `SCM`"):
        cfpp.load(tmp_path / "fit.nc", regression)
    assert cfpp.load(tmp_path / "fit.nc", scm).scm is scm


def test_files_that_cannot_be_loaded(fit, path):
    whole, other = path.read_bytes(), path.with_name("other.nc")
    at = whole.index(b'"sampling"')
    for damaged in (whole[:-100], whole[:500], b"", b"x,y", whole[:at] + b"!" + whole[at + 1 :]):
        other.write_bytes(damaged)
        with pytest.raises(StorageError, match="damaged, cut short"):
            cfpp.load(other, regression)
    fit.posterior.to_netcdf(other, engine="h5netcdf")
    with pytest.raises(StorageError, match="holds no fit"):
        cfpp.load(other, regression)
    with h5netcdf.File(path, "a") as file:
        file.attrs["cfpp_format"] = 3
    with pytest.raises(StorageError, match=r"format 3.*Upgrade"):
        cfpp.load(path, regression)


def test_a_failed_save_leaves_the_old_file(fit, path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        fit.save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def curved(curve):
    def model(dose):
        slope = pyro.sample("slope", dist.Normal(0, 5))
        with cfpp.units():
            pyro.sample("y", dist.Normal(slope * curve(dose), 1))

    return model


def saved_curve(curve, path):
    table = {"dose": [0.5, 1, 3, 5], "y": [0, 1, 3, 5]}
    cfpp.SCM(curved(curve)).fit(table, "svi", 1000, 1, seed=0, progress=False).save(path)
    return path


@pytest.mark.parametrize(
    "curve",
    [
        lambda dose: dose.clamp(max=6),
        lambda dose: dose.clamp(max=1e12),
        lambda dose: dose.abs(),
        lambda dose: dose + 1.0 * (dose == 0),
        lambda dose: dose + 1.0 * ((dose > 8) & (dose < 8.001)),
        lambda dose: dose + (dose / 1000) ** 8,
        lambda dose: torch.from_numpy(np.minimum(dose.numpy(), 100)),
    ],
)
def test_a_model_that_differs_only_beyond_the_data_is_refused(curve, tmp_path):
    for fitted, passed in (lambda dose: dose, curve), (curve, lambda dose: dose):
        with pytest.raises(StorageError, match="beyond the range of the data"):
            cfpp.load(saved_curve(fitted, tmp_path / "fit.nc"), curved(passed))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda d: d.clamp(max=6), lambda d: torch.where(2 * d > 12, 6, d)),
        (lambda d: d.clamp(max=torch.inf), lambda d: d),
        (lambda d: (1 + d.exp()).log(), torch.nn.functional.softplus),
        (lambda d: (d * d).log(), lambda d: 2 * d.log()),
        (lambda d: d * d - 2 * d + 1, lambda d: (d - 1) ** 2),
    ],
)
def test_tidied_code_is_accepted_beyond_the_data_too(before, after, tmp_path):
    assert cfpp.load(saved_curve(before, tmp_path / "fit.nc"), curved(after)).seed == 0
