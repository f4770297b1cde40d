"""What did quitting smoking do to people's weight?

NHEFS followed 1,566 smokers from 1971 to 1982. Hernán and Robins (Causal Inference: What If,
chapter 13) standardise over the covariates below and find a gain of 3.52 kg.

Run it with `make demo`.
"""

from pathlib import Path

import pandas as pd
import pyro
import pyro.distributions as dist
from causaldata import nhefs_complete

import cfpp

FACTORS = ["sex", "race", "education", "exercise", "active"]
AMOUNTS = ["age", "smokeintensity", "smokeyrs", "wt71"]
PERSON = 233


def covariates(raw: pd.DataFrame) -> pd.DataFrame:
    """Indicators of the factors, and the standardised amounts with their squares."""
    z = (raw[AMOUNTS] - raw[AMOUNTS].mean()) / raw[AMOUNTS].std()
    factors = pd.get_dummies(raw[FACTORS].astype("category"), drop_first=True)
    return factors.join(z).join(z.add_suffix("²") ** 2)


def load() -> tuple[pd.DataFrame, list[str]]:
    """The cohort, by each person's study number, and the names of its covariate columns."""
    raw = nhefs_complete.load_pandas().data
    raw = raw.set_index(raw["seqn"].astype(int))
    known = covariates(raw)
    return known.join(raw[["qsmk", "wt82_71"]]), list(known)


def model(covariates, smokeintensity):
    k = covariates.shape[-1]
    a0 = pyro.sample("a0", dist.Normal(0, 2.5))
    a = pyro.sample("a", dist.Normal(0, 1).expand([k]).to_event(1))
    b0 = pyro.sample("b0", dist.Normal(0, 10))
    b = pyro.sample("b", dist.Normal(0, 5).expand([k]).to_event(1))
    gain = pyro.sample("gain", dist.Normal(0, 10).expand([2]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfNormal(10))
    with cfpp.units():
        quit = pyro.sample("quit", dist.Bernoulli(logits=a0 + covariates @ a))
        expected = b0 + covariates @ b + quit * (gain[0] + gain[1] * smokeintensity)
        pyro.sample("weight change", dist.Normal(expected, sigma))


def fit(**options) -> cfpp.Fit:
    table, names = load()
    columns = {"covariates": names, "quit": "qsmk", "weight change": "wt82_71"}
    return cfpp.SCM(model, columns).fit(table, **options)


def main(picture: Path = Path("output/nhefs.png")) -> None:
    fitted = fit(seed=0)
    print(fitted, "\n")
    world = fitted.abduct()
    average = cfpp.effect(world, "quit", "weight change")
    print("Average effect of quitting on weight (kg):")
    print(cfpp.summary(average)[["mean", "sd", "5%", "95%", "r_hat"]].round(3), "\n")

    fact = world.to_frame().loc[PERSON]
    other = world.do(quit=1 - fact["qsmk"])
    did, had = ("quit", "kept smoking") if fact["qsmk"] else ("kept smoking", "quit")
    print(f"Person {PERSON} {did}, and their weight changed by {fact['wt82_71']:+.1f} kg.")
    print(f"Had they {had}:")
    table = cfpp.summary(other["weight change"].sel(unit=PERSON))
    print(table[["mean", "sd", "5%", "95%"]].round(2))

    figure, (left, right) = cfpp.plots.panels(2)
    cfpp.plots.effects(average, ax=left)
    left.set(title="Everyone", xlabel="effect of quitting on weight (kg)")
    cfpp.plots.unit({did: world, f"had they {had}": other}, "weight change", PERSON, ax=right)
    right.set(title=f"Person {PERSON}", xlabel="weight change, 1971 to 1982 (kg)")
    picture.parent.mkdir(exist_ok=True)
    figure.savefig(picture, dpi=120)

    audit = cfpp.audit(fitted, "quit", "weight change")
    audit.save(picture.with_suffix(".html"))
    print(
        f"\n{audit}\n\nThe picture is in {picture}, and the audit in {picture.with_suffix('.html')}"
    )


if __name__ == "__main__":
    main()
