"""A scratch project, and the command line run inside it."""

import io
import json
import subprocess
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

from dpfix.cli import dispatch

PATCH_TOOLS = [("git", "apply", "--whitespace=nowarn"), ("patch", "-p1", "--silent")]


@dataclass
class Run:
    status: int
    raw: bytes
    err: str

    @property
    def out(self):
        return self.raw.decode()

    @property
    def findings(self):
        return json.loads(self.raw)["findings"]


class Workbench:
    def __init__(self, root: Path):
        self.root = root

    def write(self, name, content=""):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def read(self, name):
        return (self.root / name).read_bytes()

    def git(self, *arguments):
        subprocess.run(["git", *arguments], cwd=self.root, check=True, capture_output=True)

    def dpfix(self, *arguments, cwd=".", stdin=b""):
        out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
        with (
            chdir(self.root / cwd),
            mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin))),
            redirect_stdout(out),
            redirect_stderr(err),
            pytest.raises(SystemExit) as stop,
        ):
            dispatch([str(argument) for argument in arguments])
        return Run(stop.value.code, out.buffer.getvalue(), err.buffer.getvalue().decode())

    def findings(self, *arguments, **options):
        return self.dpfix("--output-format", "json", *arguments, **options).findings

    def codes(self, *arguments, **options):
        return [finding["code"] for finding in self.findings(*arguments, **options)]

    def paths(self, *arguments, **options):
        return [finding["path"] for finding in self.findings(*arguments, **options)]

    def fixed(self, name, content, *arguments, cwd="."):
        """The file after `--fix`, having checked that its patch and a second run agree."""
        path = self.write(name, content)
        patch = self.dpfix("--diff", path, *arguments, cwd=cwd)
        assert patch.status != 2, patch.err
        self.dpfix("--fix", path, *arguments, cwd=cwd)
        fixed = self.read(name)
        assert self.dpfix("--diff", path, *arguments, cwd=cwd).raw == b""
        for tool in PATCH_TOOLS:
            self.write(name, content)
            if patch.raw:
                subprocess.run(tool, input=patch.raw, cwd=self.root / cwd, check=True)
            assert self.read(name) == fixed, tool
        return fixed

    def fixed_together(self, files, *arguments):
        """As `fixed`, for several files: their contents after `--fix`, by name."""

        def restore():
            for name, content in files.items():
                self.write(name, content)

        def contents():
            return {name: self.read(name) for name in files}

        restore()
        patch = self.dpfix("--diff", *arguments)
        assert patch.status != 2, patch.err
        self.dpfix("--fix", *arguments)
        fixed = contents()
        assert self.dpfix("--diff", *arguments).raw == b""
        for tool in PATCH_TOOLS:
            restore()
            if patch.raw:
                subprocess.run(tool, input=patch.raw, cwd=self.root, check=True)
            assert contents() == fixed, tool
        return fixed


def notebook(*cells, indent=1, ensure_ascii=False, **metadata):
    """Notebook JSON as Jupyter writes it. A cell is its code, or its whole dictionary."""

    def code_cell(code):
        output = {"name": "stdout", "output_type": "stream", "text": ['pin(1) "source": [\n']}
        lines = [line + "\n" for line in code.split("\n")]
        lines[-1] = lines[-1][:-1]
        source = [line for line in lines if line]
        return {"cell_type": "code", "metadata": {}, "outputs": [output], "source": source}

    content = [code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
    document = {"cells": content, "metadata": metadata, "nbformat": 4, "nbformat_minor": 4}
    return (json.dumps(document, indent=indent, ensure_ascii=ensure_ascii) + "\n").encode()
