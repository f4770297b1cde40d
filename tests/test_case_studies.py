"""The case studies, against published and exact answers."""

import numpy as np
import pytest
from scipy import stats

from models import nhefs, vitamin_a
from tests.helpers import assert_mean


def test_the_demo(tmp_path, capsys):
    nhefs.main(tmp_path / "picture.png")
    printed = capsys.readouterr().out
    mean, *_, r_hat = map(
        float, next(line for line in printed.splitlines() if line.startswith("effect")).split()[1:]
    )
    assert mean == pytest.approx(3.52, abs=0.15) and r_hat < 1.01
    assert "Second opinions" in (tmp_path / "picture.html").read_text(encoding="utf-8")
    assert "Had they" in printed and (tmp_path / "picture.png").stat().st_size > 10_000


@pytest.mark.parametrize(
    ("exclusion", "mean", "low", "high"), [(True, 3.21, 1.33, 5.14), (False, 2.77, -0.38, 6.11)]
)
def test_vitamin_a(exclusion, mean, low, high):
    effect = vitamin_a.complier_effect(exclusion, seed=0, progress=False)
    assert_mean(effect, mean, within=0.44, bias=0.005)
    density = stats.norm.pdf(1.645) / float(effect.std())
    for end, share in ((low, 0.05), (high, 0.95)):
        assert_mean(np.asarray(effect < end), share, within=0.045, bias=0.005 * density)
