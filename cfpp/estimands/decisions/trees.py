"""The small tree that collects the most reward from the units that it treats."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

_TIE = 1e-12  # a split must gain more than this share of the rewards' total size


class Branch(NamedTuple):
    """A question, by its place, and the trees for the units that answer yes and no."""

    question: int
    yes: "Tree"
    no: "Tree"


Tree: TypeAlias = Branch | bool  # a leaf says whether to treat


def _stump(option: int, questions: int) -> Tree:
    """The tree at one place among the options of `_stump_totals`."""
    if option < 2:
        return bool(option)
    treats_no, question = divmod(option - 2, questions)
    return Branch(question, not treats_no, bool(treats_no))


def _stump_totals(answers: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """The amount that is treated, over (first question's side, first question, options).

    The options on a side are to treat none, all, those who say yes to each second question, and
    those who say no to it. The last of the first questions is one to which all say yes.
    """
    asked = np.c_[answers, np.ones(len(answers))]
    both = (asked * amounts[:, None]).T @ asked
    sides = np.stack([both, both[-1] - both])
    whole, yes = sides[..., -1:], sides[..., :-1]
    return np.concatenate([0 * whole, whole, yes, whole - yes], 2)


def _best_pair(gains: np.ndarray, sizes: np.ndarray, budget: float) -> tuple[float, int, int]:
    """From two sides' options: the greatest gain within the budget, and each side's option."""
    if sizes[:, 1].sum() <= budget:
        left, right = gains.argmax(1)
        return gains[0, left] + gains[1, right], left, right
    order = sizes[1].argsort(kind="stable")
    best_so_far = np.maximum.accumulate(gains[1, order])
    counts = np.searchsorted(sizes[1, order], budget - sizes[0], side="right")
    totals = np.where(counts > 0, gains[0] + best_so_far[counts - 1], -np.inf)
    left = int(totals.argmax())
    return totals[left], left, order[gains[1, order[: counts[left]]].argmax()]


@dataclass(frozen=True)
class TreeSearch:
    """Units with their `answers` to each question, as 0 or 1, and `weights` that add up to 1."""

    answers: np.ndarray
    weights: np.ndarray

    @cached_property
    def _sizes(self) -> np.ndarray:
        return _stump_totals(self.answers, self.weights).clip(min=0)

    def treated(self, tree: Tree) -> np.ndarray:
        if not isinstance(tree, Branch):
            return np.full(len(self.weights), tree)
        says_yes = self.answers[:, tree.question] == 1
        return np.where(says_yes, self.treated(tree.yes), self.treated(tree.no))

    def _up_to_two_levels(self, rewards: np.ndarray, depth: int, budget: float) -> Tree:
        gains, questions = _stump_totals(self.answers, rewards), self.answers.shape[1]
        splits = np.arange(gains.shape[2]) >= 2
        gains = gains - _TIE * np.abs(rewards).sum() * splits  # so that the simpler tree wins ties
        firsts = [questions, *range(questions)] if depth > 1 else [questions]
        pairs = [_best_pair(gains[:, k], self._sizes[:, k], budget + _TIE) for k in firsts]
        totals = [
            total - _TIE * np.abs(rewards).sum() * (i > 0) for i, (total, _, _) in enumerate(pairs)
        ]
        best = int(np.argmax(totals))
        yes, no = (_stump(int(option), questions) for option in pairs[best][1:])
        return Branch(firsts[best], yes, no) if best else yes

    def best(self, rewards: np.ndarray, depth: int, budget: float) -> Tree:
        """It treats at most a share `budget`. It is the best of all up to a depth of 2.

        A deeper tree takes each question from the best tree that looks two levels ahead.
        """
        tree = self._up_to_two_levels(rewards, depth, budget)
        if depth <= 2 or not isinstance(tree, Branch):
            return tree
        for side, answer in ("yes", 1), ("no", 0):
            here = self.answers[:, tree.question] == answer
            left_over = max(budget - self.weights[self.treated(tree) & ~here].sum(), 0)
            below = TreeSearch(self.answers[here], self.weights[here])
            tree = tree._replace(**{side: below.best(rewards[here], depth - 1, left_over)})  # type: ignore[arg-type]
        return tree
