"""What did quitting smoking do to people's weight?

NHEFS followed 1,566 smokers from 1971 to 1982. Hernán and Robins (Causal Inference: What If,
chapter 13) standardise over the covariates below and find a gain of 3.52 kg. Their model has normal
noise of one size, which serves for an average. One person's counterfactual also rests on the shape
of the noise, so the demo checks that, and mends it as the check advises.

Run it with `make demo`.
"""

from pathlib import Path

import pandas as pd
from causaldata import nhefs_complete

import cfpp

FACTORS = ["sex", "race", "education", "exercise", "active"]
AMOUNTS = ["age", "smokeintensity", "smokeyrs", "wt71"]
COVARIATES = " + ".join([*FACTORS, *(f"poly({name}, 2)" for name in AMOUNTS)])
TEXTBOOK = [f"qsmk ~ {COVARIATES}", f"wt82_71 ~ qsmk + qsmk:smokeintensity + {COVARIATES}"]
SPREAD = "sigma(wt82_71) ~ wt71 + qsmk + exercise + sex"
PERSON = 233
SHOWN = ["mean", "sd", "5%", "95%", "r_hat"]


def load() -> pd.DataFrame:
    """The cohort, by each person's study number."""
    raw = nhefs_complete.load_pandas().data
    return raw.set_index(raw["seqn"].astype(int))[[*FACTORS, *AMOUNTS, "qsmk", "wt82_71"]]


def textbook(**options) -> cfpp.Fit:
    table = load()
    return cfpp.SCM.from_formulas(TEXTBOOK, table).fit(table, **options)


def mended(**options) -> cfpp.Fit:
    table = load()
    scm = cfpp.SCM.from_formulas([*TEXTBOOK, SPREAD], table, families={"wt82_71": "student"})
    return scm.fit(table, **options)


def main(picture: Path = Path("output/nhefs.png")) -> None:
    first = textbook(seed=0)
    print("Average effect of quitting on weight (kg), in the textbook's model:")
    print(cfpp.summary(cfpp.effect(first.abduct(), "qsmk", "wt82_71"))[SHOWN].round(3), "\n")
    print(cfpp.checks.noise(first).verdict, "\n")

    fitted = mended(seed=0)
    world = fitted.abduct()
    average = cfpp.effect(world, "qsmk", "wt82_71")
    print(f"With heavy tails and {SPREAD!r}, under which extreme changes count for less:")
    print(cfpp.summary(average)[SHOWN].round(3), "\n")

    fact = world.to_frame().loc[PERSON]
    other = world.do(qsmk=1 - fact["qsmk"])
    did, had = ("quit", "kept smoking") if fact["qsmk"] else ("kept smoking", "quit")
    print(f"Person {PERSON} {did}, and their weight changed by {fact['wt82_71']:+.1f} kg.")
    print(f"Had they {had}:")
    table = cfpp.summary(other["wt82_71"].sel(unit=PERSON))
    print(table[["mean", "sd", "5%", "95%"]].round(2))

    figure, (left, right) = cfpp.plots.panels(2)
    cfpp.plots.effects(average, ax=left)
    left.set(title="Everyone", xlabel="effect of quitting on weight (kg)")
    cfpp.plots.unit({did: world, f"had they {had}": other}, "wt82_71", PERSON, ax=right)
    right.set(title=f"Person {PERSON}", xlabel="weight change, 1971 to 1982 (kg)")
    picture.parent.mkdir(exist_ok=True)
    figure.savefig(picture, dpi=120)

    audit = cfpp.audit(fitted, "qsmk", "wt82_71")
    audit.save(picture.with_suffix(".html"))
    print(
        f"\n{audit}\n\nThe picture is in {picture}, and the audit in {picture.with_suffix('.html')}"
    )


if __name__ == "__main__":
    main()
