"""Python 2 and newer syntax are fixed in place, and not ported."""

import sys
from pathlib import Path

import pytest

from dpfix.source.errors import SourceError
from dpfix.source.files import SourceFile

HEAD = "from lib import moved\n"


@pytest.mark.parametrize(
    "code",
    [
        "print 'é', pin(x)",
        'print"%d" % pin(x),',
        "if x: print pin(x); print\nprint >>log, pin(x)",
        "print \\\n  pin(x)",
        "print [pin(x) for x in y]\nf = print if x else None",
        "exec 'print x' in pin(x)",
        "y = pin(x.cuda(async=True))\nasync def f():\n    async with a: pass",
        "try: pin(x)\nexcept (A, B), error: raise A, 'no, %s' % pin(x), trace",
        "try: pin(x)\nexcept A, B: pass",
        "y = `pin(x)` + `1`",
        "y = pin(x) <> 10L + 0xFFl + 0755 + 1e-05 + 0.05 + 00",
        'ur"""doc"""\ny = ur"\\d" + pin(x)',
        "path = 'C:\\Users\\new\\\\u'; pin(x)",
        "def step(x, (h, (c, d)), size=(1, 2)): return pin(h)",
        "f = sorted(y, key=lambda (k, v): (pin(v), k))",
        "class A:\n    def f(self):\n\ty = pin(x)\n        return pin(\n\ty)",
        "type Pair[T] = tuple[T, T]\nclass A[T: (int, str)](B):\n  def f[U](self): pin(x)",
        "print 'it''s # pin(1)', pin(x)  # don't `",
    ],
)
def test_fixed_in_place(toy, code):
    expected = HEAD + code.replace("pin(", "moved(").replace("# moved(1)", "# pin(1)")
    assert toy.fixed("model.py", HEAD + code) == expected.encode()


def test_modern_code_is_not_masked():
    source = SourceFile(Path("a.py"), "print('\\d')\ntype = 1\n")
    assert source.parsable == source.text


def test_a_real_error_is_reported_past_the_python_2():
    with pytest.raises(SourceError, match="syntax error at line 3: "):
        SourceFile(Path("a.py"), "print 1\n\ndef f(:\n")


@pytest.mark.parametrize(
    ("code", "version"), [('y = f"{d["key"]}"', (3, 12)), ('y = t"{x}"', (3, 14))]
)
def test_newer_syntax_is_read_or_names_its_python(toy, code, version):
    toy.write("model.py", code)
    run = toy.dpfix()
    if sys.version_info >= version:
        assert run.status == 0
    else:
        assert run.status == 2
        assert "run dpfix with Python {}.{} or later".format(*version) in run.err
