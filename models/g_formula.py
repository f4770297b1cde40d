"""What are the risks if everyone is always treated, or never?

pygformula's example follows 2,500 people over 7 periods, with a treatment `A`, covariates `L1` to
`L3`, an event `Y` and a competing event `D`. The g-formula gives a risk of 0.42 in the natural
course, 0.59 under never treating, and 0.21 under always treating.

Run this with the path of pygformula's table `example_data_basicdata.csv` (MIT licence).
"""

import sys

import pandas as pd

import cfpp

# The first row's L1, L2 and A are baseline values, so the lags that would reach before it have no
# `initial`. The other lags start from 0, as pygformula's do.
PAST = "lag(cummean(L1)) + lag(cummean(L2)) + L3 + t0"
FORMULAS = [
    f"L1 ~ lag(A) + lag(A, 2, initial=0) + {PAST}",
    f"L2 ~ lag(A) + L1 + {PAST}",
    f"A ~ lag(A) + L1 + L2 + {PAST}",
    "D ~ A + L1 + L2 + L3 + t0",
    "Y ~ A + L1 + L2 + L3 + lag(A, initial=0) + lag(L1, initial=0) + lag(L2, initial=0)",
]


def final_risks(df, **fit_options):
    scm = cfpp.SCM.from_formulas(FORMULAS, df, unit="id", time="t0", ends=["D", "Y"])
    world = scm.fit(df, **fit_options).abduct()
    plans = {"natural course": world, "never": world.do(A=0), "always": world.do(A=1)}
    return {name: cfpp.estimands.risk(plan, "Y").sel(time=6) for name, plan in plans.items()}


if __name__ == "__main__":
    for plan, risk in final_risks(pd.read_csv(sys.argv[1]), seed=0).items():
        print(cfpp.summary(risk.rename(plan)).round(3))
