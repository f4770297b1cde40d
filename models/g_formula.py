"""Risks under always and never treating, with a competing event, from a long table as it is.

It takes the path of pygformula's example table `example_data_basicdata.csv` (MIT licence).
"""

import sys

import pandas as pd

import cfpp

PAST = "lag(cummean(L1)) + lag(cummean(L2)) + L3 + t0"
FORMULAS = [
    f"L1 ~ lag(A) + lag(A, 2, initial=0) + {PAST}",
    f"L2 ~ lag(A) + L1 + {PAST}",
    f"A ~ lag(A) + L1 + L2 + {PAST}",
    "D ~ A + L1 + L2 + L3 + t0",
    "Y ~ A + L1 + L2 + L3 + lag(A, initial=0) + lag(L1, initial=0) + lag(L2, initial=0)",
]


def answers(table: pd.DataFrame, **options) -> dict:
    scm = cfpp.SCM.from_formulas(FORMULAS, table, unit="id", time="t0", ends=["D", "Y"])
    world = scm.fit(table, **options).abduct()
    plans = {"natural course": world, "never": world.do(A=0), "always": world.do(A=1)}
    return {name: cfpp.estimands.risk(plan, "Y").sel(time=6) for name, plan in plans.items()}


if __name__ == "__main__":
    for question, draws in answers(pd.read_csv(sys.argv[1]), seed=0).items():
        print(cfpp.summary(draws.rename(question)))
