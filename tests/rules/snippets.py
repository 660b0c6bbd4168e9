"""Builds small models around the few lines that a test is about."""

from textwrap import dedent, indent

HEADER = """\
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable

"""


def model(forward, init="self.fc = nn.Linear(4, 4)", *, args="x", methods="", before="", after=""):
    def block(text, depth):
        return indent(dedent(text).strip("\n"), "    " * depth) + "\n" if text else ""

    return (
        f"{HEADER}{block(before, 0)}\n\nclass Net(nn.Module):\n"
        f"    def __init__(self, *rest, **options):\n        super().__init__()\n{block(init, 2)}\n"
        f"{block(methods, 1)}\n    def forward(self, {args}):\n{block(forward, 2)}\n\n"
        f"{block(after, 0)}"
    )


def added(workbench, source, *flags):
    """The lines that `--fix` writes, without their indentation."""
    fixed = workbench.fixed("model.py", source, *flags).decode()
    known = set(source.splitlines())
    return [line.strip() for line in fixed.splitlines() if line not in known]


def codes(workbench, source, *flags):
    workbench.write("model.py", source)
    return workbench.codes(*flags)


def safeties(workbench, source):
    workbench.write("model.py", source)
    return [finding["fix"] and finding["fix"]["safety"] for finding in workbench.findings()]
