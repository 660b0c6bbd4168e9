import pytest

from tests.workbench import notebook


@pytest.mark.parametrize(
    "code",
    [
        "pin(1)  # dpfix: ignore[DPF901]",
        "pin(1)  #dpfix:ignore[DPF912, DPF901] on purpose",
        "pin(1)  # dpfix: ignore",
        "pin(1)  # noqa: DPF901",
        "pin(1)  # type: ignore  # NOQA:E501,DPF901",
        "pin(  # noqa: DPF901\n  1,\n)",
        "pin(\n  1,  # noqa: DPF901\n)",
        "pin(\n  1,\n)  # noqa: DPF901",
        "print pin('#')  # noqa: DPF901",
    ],
)
def test_silenced_and_not_fixed(toy, code):
    toy.write("a.py", code)
    toy.write("a.ipynb", notebook(code))
    assert toy.dpfix("--diff").status == toy.dpfix("--fix").status == 0
    assert toy.read("a.py") == code.encode()


@pytest.mark.parametrize(
    "code",
    [
        "pin(1)  # noqa",
        "pin(1)  # noqa: E501",
        "pin(1)  # noqa: DPF9011",
        "pin(1)  # dpfix: ignore[DPF912]",
        "pin(1)  # dpfix: ignore DPF912",
        "pin(1)  # dpfix: ignore[]",
        "pin('# noqa: DPF901')",
        "# noqa: DPF901\npin(1)\n# noqa: DPF901",
    ],
)
def test_not_silenced(toy, code):
    toy.write("a.py", code)
    assert toy.codes() == ["DPF901"]
