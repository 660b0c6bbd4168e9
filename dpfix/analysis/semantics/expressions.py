"""The values of expressions other than calls."""

import ast

from dpfix.analysis.facts import Operand
from dpfix.analysis.frame import EXPRESSIONS, Arguments, Frame, handles
from dpfix.analysis.joins import join_all
from dpfix.analysis.semantics import conditions, containers, devices, names
from dpfix.analysis.semantics.attributes import get_attribute
from dpfix.analysis.semantics.functions import call_routine
from dpfix.analysis.semantics.holding import presume_tensor
from dpfix.analysis.semantics.mixing import combine, prove, use_on_host
from dpfix.analysis.semantics.targets import assign
from dpfix.analysis.semantics.texts import formatted
from dpfix.analysis.syntax import Located
from dpfix.analysis.values import (
    DATA,
    NONE,
    NUMBER,
    UNKNOWN,
    Choice,
    Device,
    Items,
    Lazy,
    Object,
    Plain,
    Routine,
    Stale,
    Tensor,
    Value,
    Wrapper,
    force,
    options,
)

EXPRESSIONS[ast.Name] = names.look_up

_SMALL = [Plain("number", number) for number in range(16)]
_TRUE, _FALSE = Plain("number", True), Plain("number", False)


@handles(ast.Constant)
def _constant(frame: Frame, node: ast.Constant) -> Value:
    value = node.value
    if value is None:
        return NONE
    if type(value) is str:
        return Plain("text", value, frame.site(node) if value.startswith("cuda") else None)
    if type(value) is float:
        return Plain("number", value, role="dotted")
    return _SMALL[value] if type(value) is int and value < len(_SMALL) else Plain("number", value)


@handles(ast.Attribute)
def _attribute(frame: Frame, node: ast.Attribute) -> Value:
    value = get_attribute(frame, node, frame.eval(node.value), node.attr)
    if frame.run.facts.wraps and frame.branch:
        return conditions.narrowed(value, node.attr, frame.branch)
    return value


@handles(ast.Subscript)
def _subscript(frame: Frame, node: ast.Subscript) -> Value:
    value, key = frame.eval(node.value), frame.eval(node.slice)
    if frame.run.facts.wraps and any(type(option) is Wrapper for option in options(value)):
        frame.run.facts.wrapper_reads.append((frame.site(node), value))
    inner = value.value if type(value) is Stale else value
    if type(inner) is Object and (
        method := frame.run.program.lineage(inner.cls).method("__getitem__")
    ):
        call = ast.copy_location(ast.Call(node.value, [node.slice], []), node)
        return call_routine(frame, Routine(method, value), Arguments(call, [(node.slice, key)], {}))
    return containers.index(frame, node, value, key)


@handles(ast.Slice)
def _slice(frame: Frame, node: ast.Slice) -> Value:
    for bound in (node.lower, node.upper):
        if bound is not None:
            value = frame.eval(bound)
            if type(value) is Tensor and value.subject:
                value.subject.is_number = True
            if "longest" in (getattr(value, "role", ""), getattr(value, "tag", "")):
                frame.run.facts.sizes.append((frame.site(bound), value))
    return DATA


@handles(ast.BinOp)
def _binary(frame: Frame, node: ast.BinOp) -> Value:
    left, right = frame.eval(node.left), frame.eval(node.right)
    return arithmetic(frame, node, node.op, (node.left, left), (node.right, right))


def arithmetic(
    frame: Frame,
    node: Located,
    operator: ast.operator,
    first: Operand,
    second: Operand,
    in_place: bool = False,
) -> Value:
    left, right = first[1], second[1]
    if type(left) is Plain and left.kind == "text":
        return formatted(frame, first[0], left, [right])
    if type(left) is Plain and type(right) is Plain:
        marked = left if left.role in ("batch size", "longest") or not right.role else right
        if "array" in (left.kind, right.kind) or "size" in (left.kind, right.kind):
            return Plain(left.kind if left.kind != "number" else right.kind)
        return (
            Plain("number", ..., marked.site, marked.role) if marked.role or marked.site else NUMBER
        )
    if type(left) is Items or type(right) is Items:
        return _sequence_arithmetic(frame, operator, first, second)
    is_product = isinstance(operator, ast.MatMult)
    if not isinstance(left, Tensor | Choice) and not isinstance(right, Tensor | Choice):
        if not (
            frame.run.in_replica and (type(force(left)) is Tensor or type(force(right)) is Tensor)
        ):
            return NUMBER if type(left) is Plain and type(right) is Lazy else UNKNOWN
    operands = [first, second]
    for position, (operand, value) in enumerate(operands):
        other = operands[1 - position]
        if type(value) is Plain and value.kind == "array" and value.site:
            use_on_host(frame, *other)
        elif (
            is_product
            and type(value) is Tensor
            and value.subject
            and type(other[1]) is Tensor
            and not other[1].subject
        ):
            prove(frame, value)
        elif is_product and (presumed := presume_tensor(frame, operand, value)):
            operands[position] = (operand, presumed)
    written = first[0] if in_place and type(left) is Tensor and left.otherwise != "other" else None
    result = combine(
        frame,
        node,
        operands,
        required=[first[0], second[0]],
        pointwise=not is_product,
        written=written,
    )
    if result is None:
        return UNKNOWN
    tensors = [value for _, value in operands if type(value) is Tensor]
    if len(tensors) == 1:
        result.otherwise = "other" if tensors[0].otherwise == "other" else ""
        result.tag = tensors[0].tag if tensors[0].tag in ("gathered", "trainable") else ""
    return result


def _sequence_arithmetic(frame: Frame, operator: ast.operator, *operands: Operand) -> Value:
    kind = next(value.kind for _, value in operands if type(value) is Items)
    exact = [value for _, value in operands if type(value) is Items and value.exact]
    if len(exact) == 2 and isinstance(operator, ast.Add):
        return Items(kind, exact[0].members + exact[1].members, exact=True)
    result = Items("list" if kind == "dict" else kind, [])
    if isinstance(operator, ast.Mult) and exact and all(map(_is_placeholder, exact[0].members)):
        return result
    for node, value in operands:
        if type(value) is Items or isinstance(operator, ast.Add):
            containers.extend(frame, node, result, value)
    return result


def _is_placeholder(value: Value) -> bool:
    """`[torch.empty(0)] * steps` only reserves slots."""
    return type(value) is Tensor and value.leading == 0


@handles(ast.UnaryOp)
def _unary(frame: Frame, node: ast.UnaryOp) -> Value:
    value = frame.eval(node.operand)
    constant = value.constant if type(value) is Plain else ...
    if isinstance(node.op, ast.Not):
        return NUMBER if constant is ... else _FALSE if constant else _TRUE
    if type(value) is Tensor:
        return value.derived(value.rank, keeps_leading=True)
    if type(constant) is int and isinstance(node.op, ast.USub):
        return Plain("number", -constant)
    return Plain(value.kind) if type(value) is Plain else value


@handles(ast.Compare)
def _compare(frame: Frame, node: ast.Compare) -> Value:
    left = frame.eval(node.left)
    right, *_ = [frame.eval(comparator) for comparator in node.comparators]
    operator = node.ops[0]
    if isinstance(operator, ast.Is | ast.IsNot):
        is_none = left is NONE
        is_something = type(left) is Tensor and not (
            left.subject or left.otherwise or left.origins or left.tag
        )
        if right is NONE and (
            is_none or (is_something and isinstance(node.left, ast.Name) and frame.caller)
        ):
            return _TRUE if is_none == isinstance(operator, ast.Is) else _FALSE
        return NUMBER
    if type(left) is Device and left.passed:
        left.passed.inspected = True
    if isinstance(operator, ast.In | ast.NotIn) or (
        type(left) is not Tensor and type(right) is not Tensor
    ):
        return NUMBER if type(left) is Plain and left.kind != "array" else UNKNOWN
    operands = [(node.left, left), (node.comparators[0], right)]
    return combine(frame, node, operands, pointwise=True) or UNKNOWN


@handles(ast.BoolOp)
def _boolean(frame: Frame, node: ast.BoolOp) -> Value:
    outer, is_and = frame.branch, isinstance(node.op, ast.And)
    values = []
    for operand in node.values:
        value = frame.eval(operand)
        constant = value.constant if type(value) is Plain else ...
        if constant is ... or operand is node.values[-1] or bool(constant) != is_and:
            values.append(value)
            if constant is not ... and frame.run.in_replica:
                break
        frame.branch = (*frame.branch, (operand, is_and))
    frame.branch = outer
    return join_all(values)


@handles(ast.IfExp)
def _conditional(frame: Frame, node: ast.IfExp) -> Value:
    known = conditions.outcome(frame, node.test, node.body, node.orelse)
    outer, values = frame.branch, []
    for result, side in ((True, node.body), (False, node.orelse)):
        if known in (None, result):
            saved = frame.names
            frame.names = saved.copy() if frame.run.facts.wraps else saved
            conditions.enter(frame, outer, node.test, result)
            values.append(frame.eval(side))
            frame.names = saved
    frame.branch = outer
    asks_a_tensor = isinstance(node.test, ast.Attribute) and node.test.attr == "is_cuda"
    if asks_a_tensor and frame.run.in_replica and devices.as_device(values[0], certain=False):
        return devices.FOLLOWING if type(values[0]) is not Tensor else join_all(values)
    return join_all(values)


@handles(ast.Tuple, ast.List, ast.Set)
def _sequence(frame: Frame, node: ast.Tuple | ast.List | ast.Set) -> Value:
    items = Items(
        "tuple" if type(node) is ast.Tuple else "list" if type(node) is ast.List else "set",
        [],
        True,
    )
    for element in node.elts[:64]:
        if type(element) is ast.Starred:
            containers.extend(frame, element, items, frame.eval(element.value))
            items.exact = False
        else:
            items.members.append(frame.eval(element))
    items.exact = items.exact and len(node.elts) <= 64
    return items


@handles(ast.Dict)
def _dictionary(frame: Frame, node: ast.Dict) -> Value:
    items = Items("dict", [], exact=True)
    for key, value in zip(node.keys, node.values, strict=True):
        if key is None:
            containers.extend(frame, value, items, frame.eval(value))
        else:
            items.keys.append(frame.eval(key))
            items.members.append(frame.eval(value))
    return items


@handles(ast.ListComp, ast.SetComp, ast.GeneratorExp, ast.DictComp)
def _comprehension(
    frame: Frame, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp
) -> Value:
    outer_names, outer_branch = frame.names, frame.branch
    frame.names = outer_names.copy()
    for generator in node.generators:
        source = frame.eval(generator.iter)
        assign(frame, generator.target, containers.loop_over(frame, generator.iter, source))
        for test in generator.ifs:
            frame.eval(test)
            frame.branch = (*frame.branch, (test, True))
    if isinstance(node, ast.DictComp):
        items = Items("dict", [frame.eval(node.value)], keys=[frame.eval(node.key)])
    else:
        items = Items(
            "list" if isinstance(node, ast.ListComp) else "iterator", [frame.eval(node.elt)]
        )
    frame.names, frame.branch = outer_names, outer_branch
    return items


@handles(ast.Lambda)
def _lambda(frame: Frame, node: ast.Lambda) -> Value:
    return Routine(frame.file.function_at(node, None, frame.function), closure=frame)


@handles(ast.JoinedStr)
def _f_string(frame: Frame, node: ast.JoinedStr) -> Value:
    template = "".join(
        str(getattr(part, "value", "")) if type(part) is ast.Constant else "{}"
        for part in node.values
    )
    written = (part.value for part in node.values if isinstance(part, ast.FormattedValue))
    names_a_device = template.startswith("cuda:")
    fields = [frame.eval(field) for field in written if names_a_device or type(field) is ast.Name]
    return formatted(frame, node, Plain("text", template), fields)


@handles(ast.NamedExpr)
def _named(frame: Frame, node: ast.NamedExpr) -> Value:
    value = frame.names[node.target.id] = frame.eval(node.value)
    frame.maybe_unbound |= {node.target.id}
    return value


@handles(ast.Yield)
def _yield(frame: Frame, node: ast.Yield) -> Value:
    frame.yields.append(frame.eval(node.value) if node.value else NONE)
    return UNKNOWN
