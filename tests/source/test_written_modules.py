"""A `%%writefile` cell is checked and fixed as a module of its own."""

import json
from pathlib import Path

import pytest

from tests.batch.repo import BROKEN, FIXED, HEADER, model
from tests.toy_rules import SPANNING
from tests.workbench import notebook

IMPORT = "from lib import moved"
IMPORTS_ITS_DEVICE = "import torch\nimport torch.nn as nn\nfrom config import device\n"
TRAINS = """\
import torch

model = torch.nn.Linear(4, 2).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
data = torch.utils.data.TensorDataset(torch.randn(8, 4), torch.randn(8, 2))
for x, y in torch.utils.data.DataLoader(data, batch_size=4):
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(x.cuda()), y.cuda())
    loss.backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    "header",
    [
        "%%writefile train.py",
        "%%file src/train.py",
        '#@title Model\n%%writefile "/content/my net.py"',
        "%%writefile -a ../train.py",
        "%%writefile $script",
    ],
)
def test_a_written_model_is_fixed(workbench, header):
    before, after = (notebook(f"{header}\n{code}", "!python train.py") for code in (BROKEN, FIXED))
    assert workbench.fixed("a.ipynb", before) == after


@pytest.mark.parametrize("layout", [{}, {"indent": None}])
def test_each_module_gets_its_own_import(toy, layout):
    def cells(code):
        written = (f"%%writefile {name}\n{code}" for name in ("a.py", "b.py", "a.py"))
        return notebook(*written, code, "%%writefile a.sh\npin(1) <<<", **layout)

    assert toy.fixed("a.ipynb", cells("pin(1)\nx")) == cells(f"{IMPORT}\nmoved(1)\nx")
    assert "No findings in 1 file." in toy.dpfix().err


def test_appended_cells_are_one_module(workbench):
    def cells(device):
        start, forward = model(device=device).split("\n\n    def forward")
        return notebook(
            f"%%writefile n.py\n{HEADER}{start}", f"%%writefile -a n.py\n    def forward{forward}"
        )

    assert workbench.fixed("a.ipynb", cells("device")) == cells("x.device")


@pytest.mark.parametrize("user", ["", "%%writefile net.py\n"])
def test_a_written_module_is_imported_before_its_stale_copy_on_disk(workbench, user):
    workbench.write("config.py", "device = None")
    workbench.write(
        "a.ipynb", notebook(f"%%writefile config.py\n{HEADER}", user + IMPORTS_ITS_DEVICE + model())
    )
    (finding,) = workbench.findings()
    assert (finding["path"], finding["cell"]) == ("a.ipynb", 2)
    assert (finding["related"][0]["path"], finding["related"][0]["cell"]) == ("a.ipynb", 1)


@pytest.mark.parametrize("layout", [{}, {"indent": None}])
def test_what_remains_is_placed_in_the_fixed_notebook(toy, layout):
    code = "pin(1)\nmanual()"
    toy.write("a.ipynb", notebook(code, f"%%writefile b.py\n{code}", code, **layout))
    remaining = toy.findings("--fix")
    assert len(remaining) == 3
    assert remaining == toy.findings()


def test_a_written_module_that_does_not_parse_is_reported(toy):
    toy.write("a.ipynb", notebook("manual()", "%%writefile b.py\nimport torch\ndef f(:"))
    run = toy.dpfix("--output-format", "json")
    assert (run.status, len(run.findings)) == (2, 1)
    assert "(cell 2, line 3)" in json.loads(run.out)["skipped"][0]["reason"]


def test_standard_input_is_fixed_too(toy):
    before, after = (notebook(code, f"%%writefile b.py\n{code}") for code in ("x\ndrop()", "x"))
    assert toy.dpfix("--fix", "--stdin-filename", "a.ipynb", stdin=before).raw == after


def test_a_baseline_still_knows_a_notebook_that_gains_such_a_cell(toy):
    toy.write("a.ipynb", notebook("manual()"))
    toy.dpfix("--write-baseline", "known.json")
    toy.write("a.ipynb", notebook("manual()", "%%writefile b.py\nmanual()"))
    assert [finding["cell"] for finding in toy.findings("--baseline", "known.json")] == [2]
    toy.dpfix("--write-baseline", "known.json")
    assert toy.findings("--baseline", "known.json") == []


def test_a_migration_that_adds_a_file_is_left_to_a_person(workbench):
    stored = notebook(f"%%writefile train.py\n{TRAINS}")
    workbench.write("a.ipynb", stored)
    run = workbench.dpfix("--to", "ddp", "--fix", "--output-format", "concise")
    assert (run.status, workbench.read("a.ipynb")) == (1, stored)
    assert "Save the `%%writefile` cell as a file" in run.out


def test_a_fix_may_span_written_modules(workbench):
    case = Path(__file__).parents[2] / "corpus/fix-unsafe/seq2seq_in_two_files"
    files = {path.name: path.read_bytes() for path in sorted(case.glob("*.py"))}

    def cells(modules):
        return notebook(*(f"%%writefile {name}\n{code.decode()}" for name, code in modules.items()))

    workbench.write("alone/pyproject.toml")
    fixed = workbench.fixed("alone/a.ipynb", cells(files), "--unsafe-fixes")
    assert fixed == cells(workbench.fixed_together(files, "--unsafe-fixes", *files)) != cells(files)


def test_the_edits_that_remain_fit_the_fixed_notebook(workbench, use_rules):
    use_rules(SPANNING)
    unsafe = '%%writefile a.py\npin(1)\nshare("b.py", safety="unsafe")'
    workbench.write("a.ipynb", notebook("pin(1)\nx", unsafe, "%%writefile b.py\npin(1)\nold"))
    (remaining,) = workbench.findings("--fix")
    assert [remaining] == workbench.findings()
    assert [edit["path"] for edit in remaining["fix"]["cross_file_edits"]] == ["a.ipynb"] * 2
