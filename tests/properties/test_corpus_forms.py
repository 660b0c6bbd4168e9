"""How a corpus case is saved or laid out changes neither findings nor fixes."""

import ast
import io
import json
import random
import tokenize
from pathlib import Path

import pytest

from tests.workbench import notebook

CORPUS = Path(__file__).parents[2] / "corpus"
CASES = sorted(CORPUS.glob("*/*.py"))
FAULTY = [case for case in CASES if case.parent.name != "keep"]


def name(case):
    return f"{case.parent.name}/{case.name}"


def loosen(code, choose, fillers):
    """The same code with `fillers` scattered inside its brackets."""
    lines = code.split("\n")
    tokens = list(tokenize.generate_tokens(io.StringIO(code).readline))
    for token in reversed(tokens):
        line, column = token.end
        in_f_string = 'f"' in token.line or "f'" in token.line
        if token.type == tokenize.OP and token.string in "([{" and not in_f_string:
            filler = choose(fillers)
            lines[line - 1] = lines[line - 1][:column] + filler + lines[line - 1][column:]
    return "\n".join(lines)


def save(code, choose):
    """The code as some editor might store it."""
    encoding = choose(["utf-8", "utf-8-sig", "gbk"])
    lines = ([f"# coding: {encoding}"] if encoding == "gbk" else []) + code.rstrip().split("\n")
    ends = choose([["\n"], ["\r\n"], ["\n", "\r\n"]])
    text = "".join(line + choose(ends) for line in lines)
    return choose([text, text.rstrip()]).encode(encoding)


def as_cells(code, choose):
    lines = code.split("\n")
    cuts = [node.end_lineno for node in ast.parse(code).body if choose([True, False])]
    spans = zip([0, *cuts], [*cuts, len(lines)], strict=True)
    return ["\n".join(lines[start:end]).strip("\n") for start, end in spans]


def meaning(code):
    return ast.dump(ast.parse(code))


def outcome(workbench, path, content):
    """What is found, and the fixed file. `fixed` checks git, patch and a second run as well."""
    workbench.write(path, content)
    found = sorted(
        (f["code"], f["fix"]["safety"] if f["fix"] else "") for f in workbench.findings()
    )
    fixed = workbench.fixed(path, content, "--unsafe-fixes")
    (workbench.root / path).unlink()
    return found, fixed


@pytest.mark.parametrize("case", CASES, ids=name)
def test_layout_and_encoding_change_nothing(workbench, case):
    choose = random.Random(name(case)).choice
    code = case.read_text("utf-8")
    found, fixed = outcome(workbench, "case.py", code)
    layout = choose([code, ast.unparse(ast.parse(code))])
    variant = save("# é网\n" + loosen(layout, choose, ["", " ", "\n", "\n\t"]), choose)
    found_in_variant, fixed_variant = outcome(workbench, "case.py", variant)
    assert found_in_variant == found
    assert meaning(fixed_variant) == meaning(fixed)


@pytest.mark.parametrize("case", FAULTY, ids=name)
def test_comments_survive_and_hide_nothing(workbench, case):
    code = case.read_text("utf-8")
    variant = loosen(code, random.Random(name(case)).choice, ["", "  # é网\n"])
    found, _ = outcome(workbench, "case.py", code)
    found_in_variant, fixed_variant = outcome(workbench, "case.py", variant)
    assert found_in_variant == found
    assert fixed_variant.decode().count("# é网") == variant.count("# é网")


@pytest.mark.parametrize("case", FAULTY, ids=name)
def test_a_python_2_notebook_gets_the_same_fixes(workbench, case):
    choose = random.Random(name(case)).choice
    code = case.read_text("utf-8")
    found, fixed = outcome(workbench, "case.py", code)
    cells = ["%matplotlib inline\nprint 'start'", *as_cells(code, choose)]
    found_in_notebook, fixed_notebook = outcome(workbench, "case.ipynb", notebook(*cells))
    fixed_cells = ["".join(cell["source"]) for cell in json.loads(fixed_notebook)["cells"]]
    assert found_in_notebook == found
    assert meaning("\n".join(fixed_cells[1:])) == meaning(fixed)


def test_other_targets_and_processes_change_nothing(workbench):
    arguments = ["--output-format", "json", "--isolated"]
    together = workbench.dpfix(*arguments, "-j", "2", ".", cwd=CORPUS).findings
    files = sorted(str(path.relative_to(CORPUS)) for path in CORPUS.rglob("*.py"))
    sample = [path for path in files if path.count("/") > 1] + random.Random(0).sample(files, 10)
    assert together
    for path in sample:
        alone = workbench.dpfix(*arguments, path, cwd=CORPUS).findings
        expected = [finding for finding in together if finding["path"] == path]
        # A fix that needs another file becomes advice when that file is no target.
        for own, other in zip(alone, expected, strict=True):
            if "cross_file_edits" in (other["fix"] or {}):
                own.update(fix=other["fix"], message=other["message"])
        assert alone == expected
