"""Events for the steps of a computation that are no calls to a library, such as `a + b`."""

import ast

from dpfix.analysis.domain.events import Arguments, Event, Operand
from dpfix.analysis.domain.values import UNKNOWN, Tensor
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.project.syntax import Located

OPERATORS: dict[type[ast.operator], str] = {
    ast.Add: "operator.add",
    ast.Sub: "operator.sub",
    ast.Mult: "operator.mul",
    ast.Div: "operator.div",
    ast.MatMult: "operator.matmul",
}
"""Each ends in the name of torch's function of the same meaning."""
OTHER_OPERATOR = "operator.other"
COMPARISON = "operator.compare"
INDEX = "operator.index"
ROW = "operator.row"
"""What a loop over a tensor gives."""
FORWARD_CALL = "forward call"
"""One of the project's modules was called, and its summary served."""

_NO_CALL = ast.Call(ast.Name(""), [], [])


def record(
    frame: Frame, name: str, node: Located, operands: list[Operand], result: Tensor
) -> Tensor:
    event = Event(name, frame.site(node), UNKNOWN, Arguments(_NO_CALL, operands, {}), result=result)
    frame.run.facts.add(event)
    result.step = event
    return result
