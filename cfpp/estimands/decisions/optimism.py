"""A chosen tree's gain, without the optimism that comes of its having been chosen.

A tree fits two kinds of luck: the error in the units' estimated effects, and which units happen to
be in the table. So trees are chosen again with both partly held out, and are judged on that part.

- For the effects, posterior deviations stand in for their error. A tree that is chosen on
  `rewards + a * deviation` is independent of `rewards - deviation / a`, on which it is judged (data
  fission; Leiner et al. 2023).
- For the units, it is cross-validation.
"""

from collections.abc import Callable

import numpy as np

_NUDGE, _FOLDS = 0.5, 5  # each holds out a fifth of the information


def _held_out(clusters: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Masks over (count, units). Each run of five covers every cluster once."""
    rounds = (
        rng.permutation(clusters.max() + 1)[clusters] % _FOLDS for _ in range(0, count, _FOLDS)
    )
    return np.array([folds == fold for folds in rounds for fold in range(_FOLDS)])


def out_of_sample(
    choose: Callable[[np.ndarray], np.ndarray],
    rewards: np.ndarray,
    deviations: np.ndarray,
    clusters: np.ndarray | None,
    rng: np.random.Generator,
) -> tuple[float, float]:
    """The gain of trees that are chosen as ours was, and that estimate's further sd.

    `choose` says whom the best tree for some rewards treats. Without `clusters`, the gain is for
    just these units, and none is held out.
    """
    count = -(-len(deviations) // _FOLDS) * _FOLDS
    deviations = np.resize(deviations, (count, len(rewards)))
    if clusters is None:
        in_training = in_test = np.ones(deviations.shape)
    else:
        held_out = _held_out(clusters, count, rng)
        in_training, in_test = ~held_out, _FOLDS * held_out
    up, down = (
        np.array(list(map(choose, in_training * (rewards + nudge * deviations))), dtype=float)
        for nudge in (_NUDGE, -_NUDGE)
    )
    # How much each deviation's change of tree gains under each deviation.
    responses = (up - down) @ deviations.T / (2 * _NUDGE)
    gain = ((up + down) / 2 * in_test).mean(0) @ rewards - responses.diagonal().mean()
    # Stein's second-order variance, for how far the choice moves with the data.
    variance = (responses * responses.T)[~np.eye(count, dtype=bool)].mean()
    return gain, max(variance, 0) ** 0.5
