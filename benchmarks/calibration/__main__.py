"""Do 90% intervals cover 90% of the time?

Each replicate of a study draws parameters from the prior, simulates a table with NumPy alone, and
fits it by NUTS. A study is a function of a random generator and of `fitted(model, table, **design)`
that gives, for each quantity, its draws and its true value. Run it with `make calibration`.
"""

import argparse
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import torch
from scipy import stats

import cfpp
from benchmarks.calibration import designs
from benchmarks.calibration.trial import trial

STUDIES = {
    study.__name__: study
    for study in (
        trial,
        designs.weighted_survey,
        designs.cluster_trial,
        designs.case_control,
        designs.delayed_entry,
    )
}
REPLICATES = dict.fromkeys(STUDIES, 200) | {"weighted_survey": 600}


def replicate(study, seed):
    """Whether each interval covers the truth, and whether any fit cast doubt on itself."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", cfpp.errors.CfppWarning)
    fits = []

    def fitted(model, table, **design):
        options = {"draws": 800, "chains": 1, "warmup": 200, "seed": seed, "progress": False}
        fits.append(cfpp.SCM(model).fit(table, **options, **design))
        return fits[-1]

    answers = STUDIES[study](np.random.default_rng(seed), fitted)
    ranks = {name: float((draws < truth).mean()) for name, (draws, truth) in answers.items()}
    covered = {name: 0.05 <= rank <= 0.95 for name, rank in ranks.items()}
    return covered, any(fit.diagnostics.problems for fit in fits)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    arguments = parser.parse_args()
    all_within = True
    for study in arguments.studies:
        count = arguments.replicates or REPLICATES[study]
        low, high = np.array(stats.binom.interval(0.99, count, 0.9)) / count
        with ProcessPoolExecutor(os.cpu_count()) as pool:
            covered, warned = zip(*pool.map(partial(replicate, study), range(count)), strict=True)
        shares = pd.DataFrame(covered).mean()
        print(f"\n{study}: {sum(warned)} of {count} replicates drew a warning.")
        print(f"Binomial error allows {low:.1%} to {high:.1%}.")
        print("\n".join(f"| {name} | {share:.1%} |" for name, share in shares.items()), flush=True)
        all_within &= shares.between(low, high).all()
    raise SystemExit(int(not all_within))


if __name__ == "__main__":
    main()
