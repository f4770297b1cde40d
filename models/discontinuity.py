"""Did a cash transfer buy support for the government?

In Uruguay, households below an income score were paid (Manacorda, Miguel and Vigorito 2011). That
is a regression discontinuity. Least squares with a parabola on each side gives a jump of 0.093 in
support at the cutoff.
"""

from causaldata import gov_transfers

import cfpp

names = {"Income_Centered": "score", "Participation": "paid", "Support": "support"}
df = gov_transfers.load_pandas().data.rename(columns=names)

fit = cfpp.SCM.from_formulas("support ~ paid * poly(score, 2)", df).fit(df, seed=0)

# The data compares like with like only at the cutoff, so the question is asked there.
at_cutoff = fit.abduct({"score": 0, "paid": 0}, seed=0)
jump = cfpp.effect(at_cutoff, "paid", "support")
print(cfpp.summary(jump.rename("at the cutoff")).round(3))
