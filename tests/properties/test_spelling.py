"""Comments, docstrings, log strings and names change no finding and no fix."""

import ast
import builtins
import random
import re
from pathlib import Path

import pytest

from tests.properties import outcomes

CORPUS = Path(__file__).parents[2] / "corpus"
CASES = sorted(CORPUS.glob("*/*.py"))
PAIRS = sorted((CORPUS / "pairs").iterdir())

TALK = [
    "model.cuda() and net.to(device), then model.half()",
    "self.children() and self.buffers() with DistributedDataParallel",
    "loss.backward(); torch.save(model.state_dict()) without 'module.'",
    "torch.jit.script, weight_norm(layer), no_grad, requires_grad = False",
    "nn.DataParallel(model).module.module, torch.set_default_device('cuda')",
    "setattr(model, name, x); self.mask = torch.ones(1); hasattr, AttributeError",
]
MISLEADING = ["model", "device", "batch_size", "use_gpu", "lengths", "args", "prob", "plain"]
DERIVED = re.compile(r"\b_\w+_(?=(?:names|settings|count)\b)")  # names that fixes derive
# Here no use within forward shows what its argument, or an option, is. So its name counts.
UNKNOWN_VALUES = {
    "device_ids_reversed": "args",
    "masked_pool": "lengths",
    "numbers_that_look_like_tensors": "window_size",
    "rl_state_built_in_agent": "obs",
    "save_on_cpu_then_continue": "x",
    "timestep_first_argument": "t",
}
# An `if` that a fix would empty stays if it has a comment.
KEEPS_A_COMMENT = "wrapped_twice"


def name(case):
    return f"{case.parent.name}/{case.name}"


def with_talk(code, choose):
    """The same code with a docstring in each definition, and a message after some statements."""
    tree = ast.parse(code)
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            node.body.insert(0, ast.Expr(ast.Constant(choose(TALK))))
        if isinstance(node, ast.FunctionDef) and choose([True, False]):
            node.body.insert(1, ast.parse(f"print({choose(TALK)!r})").body[0])
    lines = ast.unparse(tree).split("\n")
    return "".join(f"{line}  # {choose(TALK)}\n" if line else "\n" for line in lines)


def without_talk(code):
    tree = ast.parse(code)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            node.body = [s for s in node.body if not is_talk(s)]
    return ast.unparse(tree)


def is_talk(statement):
    constants = (getattr(node, "value", None) for node in ast.walk(statement))
    return isinstance(statement, ast.Expr) and any(constant in TALK for constant in constants)


def own_names(tree):
    """The variables, arguments and attributes that can be renamed without changing the program."""
    own, fixed = set(), {"self", "_", *dir(builtins)}
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            own.add(node.arg)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            own.add(node.id)
        elif isinstance(node, ast.Attribute):
            is_own = isinstance(node.value, ast.Name) and node.value.id == "self"
            if not is_own or node.attr in ("weight", "bias", "forward", "training"):
                fixed.add(node.attr)
            elif isinstance(node.ctx, ast.Store):
                own.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            fixed.update(re.findall(r"\w+", node.value))
        elif isinstance(node, ast.ImportFrom):
            fixed.update(node.module.split("."))
        elif isinstance(node, ast.keyword | ast.alias | ast.FunctionDef | ast.ClassDef):
            fixed.update(getattr(node, field, None) for field in ("arg", "name", "asname"))
    return sorted(word for word in own - fixed if not word.startswith("__"))


def renamed(code, names):
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), code)


def outcome(workbench, code):
    found, fixed = outcomes.outcome(workbench, code)
    return found, ast.unparse(ast.parse(fixed))


@pytest.mark.parametrize("case", CASES, ids=name)
def test_talk_and_names_change_nothing(workbench, case):
    tree = ast.parse(case.read_text("utf-8"))
    code = ast.unparse(tree)
    expected_found, expected = outcome(workbench, code)

    found, fixed = outcome(workbench, with_talk(code, random.Random(name(case)).choice))
    assert found == expected_found
    assert (without_talk(fixed) == expected) != (case.stem == KEEPS_A_COMMENT)

    choose = random.Random(name(case)).choice
    names = {
        old: f"v{chr(97 + n // 26)}{chr(97 + n % 26)}_{choose(MISLEADING)}"
        for n, old in enumerate(own_names(tree))
    }
    names.pop(UNKNOWN_VALUES.get(case.stem), None)
    found, fixed = outcome(workbench, renamed(code, names))
    original = {new: old for old, new in names.items()}
    assert found == expected_found
    assert DERIVED.sub("_", renamed(fixed, original)) == DERIVED.sub("_", expected)


@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: pair.name)
def test_twins_get_the_same_findings(workbench, pair):
    first, second = (outcome(workbench, case.read_text()) for case in sorted(pair.glob("*.py")))
    assert first[0] == second[0]
    assert first[1].count("register_buffer") == second[1].count("register_buffer")
    assert bool(first[0]) != pair.name.startswith(("05", "07"))
