"""The C forms of the functions behind censoring and truncation, each with its slopes.

In a formula, `{0}`, `{1}`, ... are the function's inputs and then its value. What the formulas call
is in `compiling/c/scores.h`.
"""

from scipy import special as sp

from cfpp.compiling.unbatched import in_c
from cfpp.noise import special


def _score(function: special.Function, score: str, log_density: str) -> None:
    """Of a law with no shape."""
    in_c(function, score, f"score_slope({{1}}, {log_density})")


def _symmetric_score(function: special.Function, log_tail: str, log_density: str) -> None:
    """`log_tail` is the log probability of being above the absolute value."""
    _score(function, f"-sign({{0}}) * ndtri_exp({log_tail})", log_density)


def _of_the_normal_law() -> None:
    in_c(sp.ndtr, ".5 * erfc(-{0} / sqrt(2))", "exp(log_normal_density({0}))")
    in_c(sp.log_ndtr, "log_ndtr({0})", "exp(log_normal_density({0}) - {1})")
    _score(sp.ndtri, "ndtri({0})", "0")
    in_c(
        special.from_tails,
        "from_tails({0}, {1})",
        "{0} < {1} ? score_slope({2}, {0}) : 0.",
        "{0} < {1} ? 0. : -score_slope({2}, {1})",
    )
    in_c(
        special.log_between,
        "log_between({0}, {1})",
        "-exp(log_normal_density({0}) - {2})",
        "exp(log_normal_density({1}) - {2})",
    )
    in_c(
        special.truncated_normal,
        "truncated_normal({0}, {1}, {2})",
        "score_slope({3}, log_normal_density({0}) + log_ndtr(-{2}))",
        "score_slope({3}, log_normal_density({1}) + log_ndtr({2}))",
        "score_slope({3}, log_normal_density({2}) + log_between({0}, {1}))",
    )


def _of_laws_with_a_shape() -> None:
    in_c(
        special.gamma_score,
        "gamma_score({0}, {1})",
        "score_slope({2}, log_gamma_kernel({0}, {1}) - log({0}))",
        "SHAPE_SLOPE(gamma_score, {0}, {1})",
    )
    in_c(
        special.inverse_gamma_score,
        "{0} <= 0 ? -INFINITY : -gamma_score(1 / {0}, {1})",
        "score_slope({2}, log_gamma_kernel(1 / {0}, {1}) - log({0}))",
        "-SHAPE_SLOPE(gamma_score, 1 / {0}, {1})",
    )
    in_c(
        special.student_score,
        "student_score({0}, {1})",
        "score_slope({2}, log_student_density({0}, {1}))",
        "SHAPE_SLOPE(student_score, {0}, {1})",
    )


def _of_laws_with_no_shape() -> None:
    _score(special.exponential_score, "{0} <= 0 ? -INFINITY : -from_below(-{0})", "-{0}")
    in_c(special.exponential_quantile, "-log_ndtr(-{0})", "exp(log_normal_density({0}) + {1})")
    _score(
        special.gumbel_score,
        "{0} > 40 ? -ndtri_exp(-{0}) : from_below(-exp(-{0}))",
        "-{0} - exp(-{0})",
    )
    _score(
        special.half_normal_score,
        "{0} < .5 ? ndtri(erf(larger({0}, 0) / sqrt(2))) : -ndtri_exp(LOG_2 + log_ndtr(-{0}))",
        "LOG_2 + log_normal_density({0})",
    )
    _score(
        special.half_cauchy_score,
        "{0} <= 0 ? -INFINITY : sign(1 - {0}) * ndtri(atan(smaller({0}, 1 / {0})) * 2 / PI)",
        "log(2 / PI) - log_student_base({0}, 1)",
    )
    _symmetric_score(special.laplace[0], "-fabs({0}) - LOG_2", "-fabs({0}) - LOG_2")
    _symmetric_score(
        special.logistic[0], "log_sigmoid(-fabs({0}))", "log_sigmoid({0}) + log_sigmoid(-{0})"
    )
    _symmetric_score(
        special.cauchy[0], "log(atan2(1, fabs({0})) / PI)", "log_student_density({0}, 1)"
    )


def register() -> None:
    """Tell the compiler of all these forms."""
    _of_the_normal_law()
    _of_laws_with_a_shape()
    _of_laws_with_no_shape()
