"""Where the value graph says that the argument of `use(...)` comes from."""

import ast

import pytest

from dpfix.analysis.domain.values import Site
from dpfix.analysis.graph.value_graph import ValueGraph


def graph_and_site(reveal, source):
    program, file = reveal.load(source)
    (use,) = file.mentions("use")
    return ValueGraph(program), Site(file, use.call.args[0], file.enclosing(use.parents))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("x = 1\nx = 2\nuse(x)\nx = 3", ["2"]),
        ("x = 1\nif a:\n    x = 2\nuse(x)", ["1", "2"]),
        ("x = 1\nif a:\n    x = 2\nelse:\n    x = 3\nuse(x)", ["2", "3"]),
        ("x = 1\nif a:\n    x = 2\nelse:\n    use(x)", ["1"]),
        ("x = 1\nfor i in a:\n    use(x)\n    x = 2", ["1", "2"]),
        ("x = 1\nfor i in a:\n    x = 2\n    use(x)\n    x = 3", ["2"]),
        ("x = 1\nwhile use(x):\n    x = 2", ["1", "2"]),
        ("x = 1\nx = use(x)", ["1"]),
        ("x, y = 1, 2\nuse(y)", ["2"]),
        ("x, y = pair\nuse(y)", ["PART pair"]),
        ("x = 1\nx += 2\nuse(x)", ["1", "PART 2"]),
        ("with a() as x:\n    use(x)", ["PART a()"]),
        ("x = 1\nfor x in a:\n    use(x)", ["MEMBER a"]),
        ("x = 1\n[use(x) for x in a]", ["MEMBER a"]),
        ("x = 1\n[x for x in a]\nuse(x)", ["1"]),
        ("x = 1\ndef f():\n    x = 2\nuse(x)", ["1"]),
        ("x = 1\ndef f():\n    global x\n    x = 2\nuse(x)", ["1", "2"]),
        ("def f():\n    use(x)\nx = 1\nx = 2", ["1", "2"]),
        ("x = 0\ndef f():\n    x = 1\n    def g():\n        use(x)", ["1"]),
        ("x = 1\nclass A:\n    x = 2\nuse(x)", ["1"]),
    ],
)
def test_the_assignments_that_reach_a_name(reveal, source, expected):
    graph, site = graph_and_site(reveal, source)
    edges = graph.sources(site).edges
    found = [f"{e.link.name} {ast.unparse(e.source.node)}".removeprefix("SAME ") for e in edges]
    assert found == expected


def test_a_value_is_followed_through_names_and_imports(reveal):
    (reveal.root / "settings.py").write_text("first = 7\ngpu = first\n")
    graph, site = graph_and_site(reveal, "from settings import gpu as number\nx = number\nuse(x)")
    assert [ast.unparse(origin.node) for origin in graph.origins(site)] == ["7"]


def test_a_parameter_with_no_known_caller_is_open(reveal):
    graph, site = graph_and_site(reveal, "x = 1\ndef f(x):\n    use(x)")
    assert (graph.sources(site).edges, graph.sources(site).is_open) == ([], True)
