"""The form of a structural equation in one of its unknowns, as far as rules can prove it."""

from collections.abc import Collection, Sequence
from enum import IntEnum
from typing import NamedTuple

from cfpp.structure import rules
from cfpp.structure.marks import Marks, OneOf, numbered
from cfpp.structure.operators import Node, Source
from cfpp.structure.rows import stays_in_place
from cfpp.structure.variables import Program, Variable


class Form(IntEnum):
    """How a value `y` follows an unknown `u`. Up to UNKNOWN, each is weaker than the one before."""

    CONSTANT = 0
    AFFINE = 1
    MONOTONE = 2
    GENERAL = 3  # every operator is known, but together they may turn
    UNKNOWN = 4  # an operator has no rule, or Python has read a site or may branch
    THRESHOLD = 5  # it changes only where a comparison (`<`, `>`) does
    STEPWISE = 6  # it changes only in jumps, as by rounding


class ProvenForm(NamedTuple):
    """A form, with what else is known of it."""

    form: Form
    direction: int = 0  # 1 if it rises and -1 if it falls; 0 if that depends on other variables
    compared: Form = Form.CONSTANT  # for a threshold, the least simple form that is compared

    @property
    def only_jumps(self) -> bool:
        return self.form in (Form.CONSTANT, Form.THRESHOLD, Form.STEPWISE)


_CONSTANT, _GENERAL = ProvenForm(Form.CONSTANT), ProvenForm(Form.GENERAL)
_ROUNDINGS = {"floor", "ceil", "round", "trunc", "sign", "sgn", "floor_divide", "heaviside"}
_RISING = {
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "sigmoid", "logit"),
    *("tanh", "atanh", "atan", "sinh", "asinh", "erf", "erfinv", "special_ndtri", "relu"),
    *("special_log_ndtr", "log_sigmoid_forward", "clamp", "clamp_min", "clamp_max"),
    *("maximum", "minimum", "logaddexp"),
}
_FALLING = {"erfc", "rsqrt"}
_COPIES = {
    *rules.RESHAPES,
    *rules.MOVES,
    *rules.GATHERS,
    *("variable", "window", "write", "_to_copy", "clone", "copy", "alias", "expand"),
    *("where", "masked_fill"),
}
_SUMS = {"sum", "mean", "cumsum"}


def _sign(factor: object) -> int:
    """Of a number, or of a constant whose elements agree in it; otherwise 0."""
    if isinstance(factor, Node):
        value = factor.value
        return 0 if value is None else int((value >= 0).all()) - int((value <= 0).all())
    return (factor > 0) - (factor < 0) if isinstance(factor, int | float) else 0


def _scaled(response: ProvenForm, sign: int) -> ProvenForm:
    return response._replace(direction=response.direction * sign)


def _sum(terms: Sequence[ProvenForm]) -> ProvenForm:
    terms = [term for term in terms if term.form]
    directions = {term.direction for term in terms}
    direction = directions.pop() if len(directions) == 1 else 0
    form = max((term.form for term in terms), default=Form.CONSTANT)
    if form <= Form.AFFINE or len(terms) == 1 or direction:
        return ProvenForm(form, direction)
    return _GENERAL


def _curved(response: ProvenForm, sign: int) -> ProvenForm:
    return ProvenForm(max(response.form, Form.MONOTONE), response.direction * sign)


def _smooth(node: Node, responses: dict[Node, ProvenForm]) -> ProvenForm:
    """The rules for an operator whose inputs are affine, monotone or general."""
    operator, arguments = node.operator, node.arguments

    def of(name: str) -> ProvenForm:
        operand = arguments.get(name)
        return responses[operand] if isinstance(operand, Node) else _CONSTANT

    moving = [responses[source] for source in node.inputs if responses[source].form]
    if operator in ("add", "sub", "rsub"):
        first, second = ("other", "self") if operator == "rsub" else ("self", "other")
        sign = _sign(arguments["alpha"]) * (1 if operator == "add" else -1)
        return _sum([of(first), _scaled(of(second), sign)])
    if operator in _COPIES:  # each element is one of the inputs' elements
        directions = {response.direction for response in moving}
        form = max(response.form for response in moving)
        return ProvenForm(form, directions.pop() if len(directions) == 1 else 0)
    if operator in rules.PRODUCTS:
        is_linear = not all(of(name).form for name in rules.PRODUCTS[operator])
        is_affine = all(response.form is Form.AFFINE for response in moving)
        return ProvenForm(Form.AFFINE) if is_linear and is_affine else _GENERAL
    if len(moving) > 1:
        return _GENERAL
    (response,) = moving
    if operator in _SUMS:
        return _sum([response, response])  # two terms stand for many of one form
    if operator == "neg":
        return _scaled(response, -1)
    if operator == "mul" or (operator == "div" and of("self").form):
        return _scaled(response, _sign(arguments["other" if of("self").form else "self"]))
    if operator == "pow" and isinstance(power := arguments["exponent"], int | float):
        is_monotone = power > 0 and power % 2 != 0  # a fractional power has no negative base
        if power == 1:
            return response
        return _curved(response, 1) if is_monotone else _GENERAL
    if operator in _RISING or (operator == "softplus" and arguments["beta"] > 0):
        return _curved(response, 1)
    return _curved(response, -1) if operator in _FALLING else _GENERAL


def _response(node: Node, responses: dict[Node, ProvenForm]) -> ProvenForm:
    moving = [responses[source] for source in node.inputs if responses[source].form]
    if not moving:
        return _CONSTANT
    forms, compared = {r.form for r in moving}, max(r.compared for r in moving)
    if all(response.only_jumps for response in moving):
        return ProvenForm(max(forms), 0, compared)
    if node.operator in rules.COMPARISONS:
        smooth = max(r.form for r in moving if not r.only_jumps)
        is_simple = len(moving) == 1 or forms == {Form.AFFINE}
        difference = smooth if is_simple else max(smooth, Form.GENERAL)
        form = Form.STEPWISE if Form.STEPWISE in forms else Form.THRESHOLD
        return ProvenForm(form, 0, max(compared, difference))
    rounds = node.operator in _ROUNDINGS or node.arguments.get("rounding_mode")
    if rounds or not (node.dtype.is_floating_point or node.dtype.is_complex):
        return ProvenForm(Form.STEPWISE)
    if Form.UNKNOWN in forms or node.operator == "detach" or not rules.has_rule(node):
        return ProvenForm(Form.UNKNOWN)  # past a `detach`, the slopes that solving needs are lost
    if any(response.only_jumps for response in moving):
        return _GENERAL
    return _smooth(node, responses)


class EquationForm:
    """A deterministic site `y`, as a function of the variables that lie behind it.

    The deterministic sites in `given` keep their values in all the rows that matter, and those in
    `partly_given` in some.
    """

    def __init__(
        self,
        program: Program,
        y: Variable,
        given: Collection[str] = (),
        partly_given: Collection[str] = (),
    ) -> None:
        self.program, self.y = program, y
        self._nodes = program.operators.behind([program.operators.equations[y.name]])
        self._given, self._partly_given = set(given) - {y.name}, set(partly_given) - {y.name}

    def _name(self, node: Node) -> str | None:
        if node.operator != "variable":
            return None
        source: Source = node.source
        return (
            self.program.carried[source.name].name if source.origin == "argument" else source.name
        )

    def form_in(self, unknowns: Collection[str]) -> ProvenForm:
        """The form in these sites or parameters. `direction` has a meaning only for one."""
        is_read = any(source.origin in ("site", "param") for source in self.program.escaped)
        if self.program.branched or is_read:  # the graph shows only a part of the equation
            return ProvenForm(Form.UNKNOWN)
        responses: dict[Node, ProvenForm] = {}
        for node in self._nodes:
            name = self._name(node)
            if name in unknowns:
                responses[node] = ProvenForm(Form.AFFINE, 1)
            elif name in self._given:
                responses[node] = _CONSTANT
            else:
                responses[node] = _response(node, responses)
                # In some rows it is constant, which is affine too, but may be no longer strictly
                # monotone; so a grid must look.
                if name in self._partly_given and responses[node].form is Form.MONOTONE:
                    responses[node] = _GENERAL
        return responses[self._nodes[-1]]

    def is_elementwise_in(self, u: Variable) -> bool | None:
        """Whether each element of a unit's `y` follows that element of `u` alone, if known."""
        return self._follows(u, across_rows=False)

    def is_rowwise_in(self, u: Variable) -> bool | None:
        """Whether each unit's `y` follows that unit's `u` alone, if known."""
        return self._follows(u, across_rows=True)

    def _follows(self, u: Variable, across_rows: bool) -> bool | None:
        if self.program.branched:
            return None

        def own_marks(shape: Sequence[int], row_axis: int | None) -> Marks:
            axes = [axis for axis in range(len(shape)) if (axis == row_axis) == across_rows]
            return numbered(shape, axes)

        def seed(node: Node) -> Marks | None:
            name = self._name(node)
            if name == u.name:
                is_argument = node.source.origin == "argument" and u.axis is not None
                return own_marks(node.shape, 0 if is_argument else u.axis)
            return 0 if name in self._given else None

        last = self._nodes[-1]
        marks = rules.Propagation(OneOf(), seed).of(self._nodes, [last])[last]
        return stays_in_place(marks, own_marks(last.shape, self.y.axis))
