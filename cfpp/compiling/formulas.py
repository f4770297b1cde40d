"""Torch's elementwise operators as C, with `{0}`, `{1}`, ... for the arguments of their schemas."""

_SAME = "exp expm1 exp2 log log1p log2 log10 sqrt sin cos tan sinh cosh tanh asin acos atan asinh"
_SAME += " erf erfc floor ceil trunc digamma sigmoid"
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

# These give 0 or 1.
TESTS = {
    **{name: f"{{0}} {sign} {{1}} ? 1. : 0." for name, sign in _COMPARISONS.items()},
    "isnan": "{0} != {0} ? 1. : 0.",
    "isinf": "fabs({0}) == INFINITY ? 1. : 0.",
    "logical_not": "{0} == 0 ? 1. : 0.",
    "logical_and": "({0} != 0) & ({1} != 0) ? 1. : 0.",
    "logical_or": "({0} != 0) | ({1} != 0) ? 1. : 0.",
    "logical_xor": "({0} != 0) != ({1} != 0) ? 1. : 0.",
}
ON_BOOLEANS = {
    "bitwise_not": "1 - {0}",
    "bitwise_and": "{0} * {1}",
    "bitwise_or": "{0} + {1} - {0} * {1}",
    "bitwise_xor": "fabs({0} - {1})",
}
FORMULAS = {
    **{name: f"{name}({{0}})" for name in _SAME.split()},
    **TESTS,
    "add": "{0} + {2} * {1}",
    "sub": "{0} - {2} * {1}",
    "rsub": "{1} - {2} * {0}",
    "mul": "{0} * {1}",
    "addcmul": "{0} + {3} * {1} * {2}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "reciprocal": "1 / {0}",
    "lgamma": "log_gamma({0})",
    "special_ndtri": "ndtri({0})",
    "special_log_ndtr": "log_ndtr({0})",
    "atan2": "atan2({0}, {1})",
    "rsqrt": "1 / sqrt({0})",
    "pow": "pow({0}, {1})",
    "abs": "fabs({0})",
    "round": "rint({0})",
    "sign": "sign({0})",
    "sgn": "sign({0})",
    "maximum": "larger({0}, {1})",
    "minimum": "smaller({0}, {1})",
    "clamp_min": "larger({0}, {1})",
    "clamp_max": "smaller({0}, {1})",
    "clamp": "smaller(larger({0}, {1}), {2})",
    "where": "{0} != 0 ? {1} : {2}",
    "masked_fill": "{1} != 0 ? {2} : {0}",
    "nan_to_num": "{0} != {0} ? {1} : {0} == INFINITY ? {2} : {0} == -INFINITY ? {3} : {0}",
    "xlogy": "({0} == 0) & ({1} == {1}) ? 0. : {0} * log({1})",
    "special_xlog1py": "({0} == 0) & ({1} == {1}) ? 0. : {0} * log1p({1})",
    "logaddexp": "log_add_exp({0}, {1})",
    "logit": "log({0} / (1 - {0}))",
    "logit_backward": "({1} < 0) | ({1} > 1) ? NAN : {0} / ({1} * (1 - {1}))",
    "sigmoid_backward": "{0} * (1 - {1}) * {1}",
    "tanh_backward": "{0} * (1 - {1} * {1})",
    "relu": "larger({0}, 0)",
    "threshold_backward": "{1} <= {2} ? 0. : {0}",
    "silu": "{0} * sigmoid({0})",
    "silu_backward": "{0} * sigmoid({1}) * (1 + {1} * (1 - sigmoid({1})))",
    "softplus": "{0} * {1} > {2} ? {0} : -log_sigmoid(-{0} * {1}) / {1}",
    "softplus_backward": "{1} * {2} > {3} ? {0} : {0} * sigmoid({1} * {2})",
    "log_sigmoid_forward": "log_sigmoid({0})",
    "log_sigmoid_backward": "{0} * sigmoid(-{1})",
    "binary_cross_entropy_with_logits": "(1 - {1}) * {0} - log_sigmoid({0})",
}
# The powers that torch, too, takes without calling `pow`.
POWERS = {3: "{0} * {0} * {0}", 0.5: "sqrt({0})", -0.5: "1 / sqrt({0})", -2: "1 / ({0} * {0})"}
# What an argument of None stands for.
_LARGEST = 1.7976931348623157e308
ABSENT = {
    "clamp": {1: -float("inf"), 2: float("inf")},
    "nan_to_num": {1: 0.0, 2: _LARGEST, 3: -_LARGEST},
}

# For some functions behind `cfpp::call`, by their number: a formula for the value, and then one
# for the slope in each input. Those read the inputs, and then the value.
EXACT: dict[int, tuple[str, ...]] = {}
# For others: formulas of which the last gives the function's value, or NaN to have it called after
# all. Each reads the inputs, and then the formulas before it.
SHORTCUTS: dict[int, tuple[str, ...]] = {}
