"""For people, one cause is shown once, and each note says where its edit lands."""

from tests.rules.snippets import model

FORWARD = """
    y = self.fc(x) + torch.ones(4).to(self.device)
    return y + torch.zeros(4).to(self.device)
"""
STORED = model(FORWARD, "self.fc = nn.Linear(4, 4)\nself.device = torch.device('cuda:0')")


def line_of(source, code):
    return source[: source.index(code)].count("\n") + 1


def test_the_other_places_of_a_cause_stand_under_the_first(workbench):
    workbench.write("model.py", STORED)
    out = workbench.dpfix().out
    assert out.count("DPF101") == 1
    assert f"model.py:{line_of(STORED, 'return y')}:20: same cause: return y + torch.zeros" in out
    assert workbench.codes() == ["DPF101", "DPF101"]


def test_one_note_lists_the_lines_of_a_cause(workbench):
    workbench.write("model.py", STORED)
    first = line_of(STORED, "y = ")
    note = f"DPF101 fix: Use `x.device`. It edits lines {first}, {first + 1}.\n"
    assert note in workbench.dpfix("--diff").err


def test_a_note_names_an_edit_that_is_not_at_its_finding(workbench):
    init = "self.fc = nn.Linear(4, 4)\nself.gain = torch.ones(4, requires_grad=True)"
    source = model("return self.fc(x) * self.gain", init)
    workbench.write("model.py", source)
    assert f"It edits line {line_of(source, 'return self')}.\n" in workbench.dpfix("--diff").err


def test_a_note_says_when_it_is_only_for_portability(workbench):
    workbench.write("model.py", model("return self.fc(x) + torch.ones(4).cuda()"))
    assert "Only for portability.\n" in workbench.dpfix("--diff").err


def test_a_project_with_no_wrapper_is_told_what_that_leaves_unchecked(workbench):
    script = "net = Net().cuda()\nprint(net.fc)\nnet(torch.ones(2, 4).cuda()).backward()"
    workbench.write("model.py", model("return self.fc(x).mean()", after=script))
    run = workbench.dpfix()
    assert (run.status, "Nothing here is wrapped" in run.err) == (0, True)
    assert workbench.codes("--assume-wrapped") == ["DPF403", "DPF505"]
    assert "Nothing here is wrapped" not in workbench.dpfix("--assume-wrapped").err
    workbench.write("train.py", "import model, torch\ntorch.nn.DataParallel(model.Net().cuda())")
    assert "Nothing here is wrapped" not in workbench.dpfix("model.py").err
