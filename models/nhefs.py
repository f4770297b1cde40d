"""What did quitting smoking do to people's weight?

NHEFS followed 1,566 smokers from 1971 to 1982. Hernán and Robins (Causal Inference: What If,
chapter 13) standardise over the covariates below and find a gain of 3.52 kg. Their model has normal
noise of one size, which serves for an average. One person's counterfactual also rests on the shape
of the noise, so this script checks that, and mends it as the check advises.

`make demo` runs it.
"""

from pathlib import Path

from causaldata import nhefs_complete

import cfpp

df = nhefs_complete.load_pandas().data
df.index = df["seqn"].astype(int)

factors = "sex + race + education + exercise + active"
amounts = "poly(age, 2) + poly(smokeintensity, 2) + poly(smokeyrs, 2) + poly(wt71, 2)"
formulas = [
    f"qsmk ~ {factors} + {amounts}",
    f"wt82_71 ~ qsmk + qsmk:smokeintensity + {factors} + {amounts}",
]

textbook = cfpp.SCM.from_formulas(formulas, df).fit(df, seed=0)
textbook_effect = cfpp.effect(textbook.abduct(), "qsmk", "wt82_71")
print("The average effect of quitting on weight (kg), in the textbook's model:")
print(cfpp.summary(textbook_effect).round(2), "\n")
print(cfpp.checks.noise(textbook).verdict, "\n")

formulas.append("sigma(wt82_71) ~ wt71 + qsmk + exercise + sex")
mended = cfpp.SCM.from_formulas(formulas, df, families={"wt82_71": "student"}).fit(df, seed=0)
world = mended.abduct()
effect = cfpp.effect(world, "qsmk", "wt82_71")
print("With heavy tails and a spread that varies, under which extreme changes count for less:")
print(cfpp.summary(effect).round(2), "\n")

had_quit = world.do(qsmk=1)
print(f"Person 233 kept smoking, and lost {-df.loc[233, 'wt82_71']:.1f} kg. Had they quit:")
print(cfpp.summary(had_quit.unit(233, "wt82_71"))[["mean", "5%", "95%"]].round(2), "\n")

audit = cfpp.audit(mended, "qsmk", "wt82_71")
print(audit, "\n")

figure, (left, right) = cfpp.plots.panels(2)
cfpp.plots.effects(effect, ax=left)
left.set(title="Everyone", xlabel="effect of quitting on weight (kg)")
cfpp.plots.unit({"kept smoking": world, "had they quit": had_quit}, "wt82_71", 233, ax=right)
right.set(title="Person 233", xlabel="weight change, 1971 to 1982 (kg)")

Path("output").mkdir(exist_ok=True)
figure.savefig("output/nhefs.png", dpi=120)
audit.save("output/nhefs.html")
print("The picture is in output/nhefs.png, and the audit in output/nhefs.html.")
