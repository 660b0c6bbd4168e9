"""Shows by reading that all of a program's models treat each sample alone.

Only what is listed here counts, so a miss costs no more than a rehearsal when the program runs.
"""

import ast
import sys

from dpfix.analysis.domain.values import Module, Site, options
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class
from dpfix.analysis.queries.migration.code import Code


def _with_dims(*names: str) -> list[str]:
    return [f"{name}{dims}d" for name in names for dims in (1, 2, 3)]


_LAYERS = {
    *(
        "Module",
        "Sequential",
        "Linear",
        "Embedding",
        "Flatten",
        "Identity",
        "LayerNorm",
        "GroupNorm",
    ),
    *("ReLU", "ReLU6", "LeakyReLU", "PReLU", "ELU", "SELU", "GELU", "SiLU", "Mish", "Softplus"),
    *("Tanh", "Sigmoid", "Hardswish", "Softmax", "LogSoftmax", "Dropout", "Upsample"),
    *_with_dims("Conv", "ConvTranspose", "BatchNorm", "Dropout", "MaxPool", "AvgPool"),
    *_with_dims("AdaptiveAvgPool", "AdaptiveMaxPool"),
}
_FUNCTIONS = {
    *("relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "silu", "softplus", "tanh", "sigmoid"),
    *("dropout", "contiguous", "float"),
    *_with_dims("dropout", "max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool"),
}
_ALONG_A_DIM = ("softmax", "log_softmax", "flatten")
_UNUSUAL_OPTIONS = ("sparse", "max_norm", "scale_grad_by_freq", "return_indices")
_WITHOUT_MODELS = (
    *("torch.", "numpy.", "tqdm.", "matplotlib.", "sklearn.", "pandas.", "scipy.", "PIL."),
    *("torchvision.transforms.", "torchvision.datasets.", "torchvision.utils.", "yaml."),
)
_OTHER_MODELS = (
    *("torch.hub.", "torch.jit.", "torch.compile", "torch.export.", "torch.ao.", "torch.fx."),
    *("torch.autograd.grad", "torch.func.", "torch.utils.checkpoint.", "pickle.", "importlib."),
)
_SURGERY = ("_hook", "add_module", "register_module")


def has_only_plain_models(code: Code, model_calls: list[Site]) -> bool:
    """Whether each takes one tensor, and uses only operations that keep rows apart."""
    calls = (site.node for site in model_calls if isinstance(site.node, ast.Call))
    if not all(_takes_one_value(call) and not _is_a_method(code, call) for call in calls):
        return False
    used = {syntax.last_name(site.node) for site in code.sites}
    classes = (
        cls
        for file in code.files
        for cls in file.classes
        if cls.name in used or cls.node.decorator_list
    )
    return all(_is_plain_class(code, cls) for cls in classes) and all(
        _is_plain_use(code, site) for site in code.sites
    )


def _takes_one_value(call: ast.Call) -> bool:
    return len(call.args) == 1 and not call.keywords and not isinstance(call.args[0], ast.Starred)


def _is_a_method(code: Code, call: ast.Call) -> bool:
    name = syntax.last_name(call.func)
    return (
        any(name in cls.methods for file in code.files for cls in file.classes) or name == "forward"
    )


def _is_plain_use(code: Code, site: Site) -> bool:
    node, parent = site.node, code.parent(site.node)
    if not isinstance(node, ast.Name | ast.Attribute):
        return True
    is_replaced = syntax.last_name(node) == "forward" and isinstance(node.ctx, ast.Store)
    if is_replaced or syntax.last_name(node).endswith(_SURGERY):
        return False
    dotted = site.file.dotted(node)
    if not dotted or isinstance(parent, ast.Attribute) or not code.is_a_librarys(site.file, node):
        return True
    call = parent if isinstance(parent, ast.Call) and parent.func is node else None
    if dotted == "torch.load":
        return (
            call is not None and syntax.literal(syntax.keyword(call, "weights_only"), True) is True
        )
    if dotted.startswith("torch.nn"):
        return _is_plain_part(dotted.removeprefix("torch.nn."), call)
    is_harmless = (
        dotted.startswith(_WITHOUT_MODELS) or dotted.partition(".")[0] in sys.stdlib_module_names
    )
    return is_harmless and not dotted.startswith(_OTHER_MODELS)


def _is_plain_part(name: str, call: ast.Call | None) -> bool:
    if name.startswith(("functional.", "init.", "utils.clip_grad", "utils.rnn.")) or "Loss" in name:
        return True
    if name not in _LAYERS or (call and any(syntax.keyword(call, o) for o in _UNUSUAL_OPTIONS)):
        return False
    if name in ("Softmax", "LogSoftmax", "Flatten"):
        default = 1 if name == "Flatten" else None
        dim = call and syntax.argument(call, 0, "start_dim" if name == "Flatten" else "dim")
        return call is not None and syntax.literal(dim, default) == 1
    return name != "Embedding" or (call is not None and len(call.args) < 4)


def _is_plain_class(code: Code, cls: Class) -> bool:
    lineage = code.program.lineage(cls)
    if not lineage.is_module:
        return True
    forward = cls.methods.get("forward")
    if set(lineage.external) - {"torch.nn.Module"} or "__call__" in cls.methods or not forward:
        return False
    if len(forward.parameters) != 2 or forward.decorators or isinstance(forward.node, ast.Lambda):
        return False
    rows = {forward.parameter_names[1]}
    for statement in forward.node.body:
        value = getattr(statement, "value", None)
        if isinstance(statement, ast.Expr) and isinstance(value, ast.Constant):
            continue
        if not (
            isinstance(statement, ast.Assign | ast.Return) and _Rows(code, cls, rows).holds(value)
        ):
            return False
        targets = list(syntax.stores(statement))
        if not all(isinstance(target, ast.Name) for target in targets):
            return False
        rows.update(map(syntax.last_name, targets))
    return True


class _Rows:
    """Tells whether an expression in a forward has one row for each sample, made from it alone."""

    def __init__(self, code: Code, cls: Class, names: set[str]) -> None:
        self._code, self._cls, self._names = code, cls, names

    def holds(self, node: ast.AST | None) -> bool:
        if isinstance(node, ast.Name):
            return node.id in self._names
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):  # A skip connection.
            return self.holds(node.left) and self.holds(node.right)
        if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
            return False
        name, owner = node.func.attr, node.func.value
        if syntax.is_self(owner):
            return self._is_a_layer(name) and _takes_one_value(node) and self.holds(node.args[0])
        is_torchs = self._cls.file.dotted(owner) in ("torch", "torch.nn.functional")
        operands = [*[owner] * (not is_torchs), *node.args]
        first, rest = next(iter(operands), None), operands[1:]
        return self.holds(first) and self._keeps_rows(
            name, [*rest, *(k.value for k in node.keywords)]
        )

    def _is_a_layer(self, name: str) -> bool:
        attribute = self._code.program.attributes(self._cls).get(name)
        return attribute is not None and all(type(v) is Module for v in options(attribute.value))

    def _keeps_rows(self, name: str, settings: list[ast.expr | None]) -> bool:
        if name in ("view", "reshape") and len(settings) == 2 and settings[0] and settings[1]:
            measured, dim = syntax.size_query(settings[0])
            return self.holds(measured) and dim == 0 and ast.unparse(settings[1]) == "-1"
        if name in _ALONG_A_DIM:
            return [syntax.literal(setting) for setting in settings] == [1]
        used = {n.id for s in settings if s for n in ast.walk(s) if isinstance(n, ast.Name)}
        return name in _FUNCTIONS and used.isdisjoint(self._names)
