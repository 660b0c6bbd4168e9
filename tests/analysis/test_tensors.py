"""Where a tensor is, and which of its dims is the batch."""

import pytest

from dpfix.analysis.domain.values import Place


@pytest.mark.parametrize(
    ("expression", "place"),
    [
        ("x", Place.INPUT),
        ("self.fc(x)", Place.MODEL),
        ("self.fc.weight", Place.MODEL),
        ("torch.ones(4)", Place.CPU),
        ("torch.ones(4, device=x.device)", Place.INPUT),
        ("torch.ones(4).type_as(self.fc.weight)", Place.MODEL),
        ("torch.zeros_like(self.fc(x))", Place.MODEL),
        ("self.fc(x).cpu()", Place.CPU),
    ],
)
def test_place(reveal, expression, place):
    assert reveal.in_forward(f"reveal({expression})").place is place


@pytest.mark.parametrize(
    ("expression", "dim"),
    [
        ("self.fc(x).relu() * 2", 0),
        ("x.transpose(0, 1)", 1),
        ("x.transpose(0, 1).transpose(1, 0)", 0),
        ("x.transpose(-1, -2)", 0),
        ("x.permute(1, 2, 0)", 2),
        ("x.unsqueeze(0)", 1),
        ("x.unsqueeze(0).squeeze(0)", 0),
        ("x[None, :]", 1),
        ("x.transpose(0, 1).mean(0)", 0),
        ("x.view(3, x.size(0), -1)", 1),
        ("torch.stack([x, x])", 1),
        ("torch.cat([x, x], dim=1)", 0),
        ("x.flatten(1)", 0),
        ("x.flatten()", None),
        ("x.sum(0)", None),
    ],
)
def test_batch_dim(reveal, expression, dim):
    axis = reveal.in_forward(f"reveal({expression})").axis
    assert (axis and axis.dim) == dim


def test_the_lesser_of_a_size_and_anything_is_a_number(reveal):
    forward = "reveal(torch.tensor(min(x.size(1), elsewhere.limit())))"
    assert reveal.in_forward(forward).rank == 0


def test_only_operands_are_proved_tensors(reveal):
    forward = "F.conv2d(x, self.fc.weight, None, 1, 0, 1, groups); reveal(groups)"
    assert not reveal.in_forward(forward, args="x, groups").subject.is_tensor_somewhere()


def test_a_method_comes_before_a_layer_of_its_name(reveal):
    methods = "def fc(self, x):\n    return torch.ones(4)"
    assert reveal.in_forward("reveal(self.fc(x))", methods=methods).place is Place.CPU


def test_a_name_does_not_override_what_callers_pass(reveal):
    source = """
        class Scaled(nn.Module):
            def __init__(self, hidden_size):
                super().__init__()
                self.size = hidden_size
        reveal(Scaled(torch.ones(3)).size)
    """
    assert reveal.in_script(source).place is Place.CPU


@pytest.mark.parametrize(("grid", "meets"), [("grid.cpu()", False), ("torch.ones(2)", True)])
def test_an_unknown_layer_may_want_what_was_sent_to_the_cpu(reveal, grid, meets):
    forward = f"self.tower(x.relu(), reveal({grid}))"
    (origin,) = reveal.in_forward(forward, args="x, grid").origins
    assert bool(origin.meetings) == meets
