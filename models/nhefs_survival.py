"""Did quitting smoking help people to survive the next ten years?

In NHEFS, 76.2% of the quitters and 82.0% of the others were alive after 120 months. But quitters
were older. Hernán and Robins (Causal Inference: What If, chapter 17) weight that away, and find
80.7% and 80.5%.
"""

import numpy as np
import pandas as pd
from causaldata import nhefs

import cfpp

df = nhefs.load_pandas().data.rename(columns={"qsmk": "quit"})

# A death is known to the month. The others lived for more than 120.
month = ((df["yrdth"] - 83) * 12 + df["modth"]).where(df["death"] == 1)
df["months"] = [pd.Interval(m - 1, m) if m > 0 else pd.Interval(120, np.inf) for m in month]

factors = "sex + race + C(education) + C(exercise) + C(active)"
amounts = "poly(age, 2) + poly(smokeintensity, 2) + poly(smokeyrs, 2) + poly(wt71, 2)"
formulas = [f"months ~ quit + {factors} + {amounts}", "shape(months) ~ quit"]
scm = cfpp.SCM.from_formulas(formulas, df, families={"months": "weibull"})
world = scm.fit(df, draws=500, seed=0).abduct()

alive = {}
for quit, name in enumerate(["if nobody had quit", "if all had quit"]):
    alive[quit] = cfpp.estimands.survival(world.do(quit=quit), "months", at=120)
    print(cfpp.summary(alive[quit].rename(name)).round(3))
