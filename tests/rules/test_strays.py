"""DPF103 and DPF301: which tensors are at fault, and which rung of the ladder mends them."""

import pytest

from tests.rules.snippets import added, codes, model, safeties

FC = "self.fc = nn.Linear(4, 4)\n"


@pytest.mark.parametrize(
    ("made", "mended"),
    [
        ("torch.zeros(4)", "torch.zeros(4, device=x.device)"),
        ("Variable(torch.eye(4))", "Variable(torch.eye(4, device=x.device))"),
        ("torch.randn(4)", "torch.randn(4).to(x.device)"),
        ("torch.zeros(4).normal_()", "torch.zeros(4).normal_().to(x.device)"),
        (
            "torch.from_numpy(np.ones(4)).float()",
            "torch.from_numpy(np.ones(4)).float().to(x.device)",
        ),
        ("torch.Tensor([1, 2])", "torch.Tensor([1, 2]).to(x.device)"),
        ("x.type(torch.FloatTensor)", "x.float()"),
        ("torch.bernoulli(torch.ones(4) / 2)", "torch.bernoulli(torch.ones(4) / 2).to(x.device)"),
        ("(torch.arange(4) * torch.ones(4))", "(torch.arange(4) * torch.ones(4)).to(x.device)"),
        ("torch.tensor(i for i in [1])", "torch.tensor((i for i in [1]), device=x.device)"),
    ],
)
def test_ways_to_make_a_cpu_tensor(workbench, made, mended):
    assert added(workbench, model(f"return self.fc(x) + {made}")) == [
        f"return self.fc(x) + {mended}"
    ]


@pytest.mark.parametrize(
    "forward",
    [
        "return self.fc(x) * torch.tensor(2.0)",
        "return self.fc(x) * torch.ones(3)[1]",
        "return self.fc(x) * torch.ones(3).sum()",
        "return self.fc(x)[torch.randperm(4)]",
        "return self.fc(x).view_as(torch.ones(2, 4))",
        "y = self.fc(x)\ny[:2] = torch.ones(4)\nreturn y",
        "return self.fc(x).copy_(torch.ones(4))",
        "return self.fc(x) + x.new_zeros(4) + torch.zeros_like(x)",
        "m = torch.ones(4)\nif x.is_cuda:\n    m = m.to(x.device)\nreturn self.fc(x) * m",
        "return self.fc(x) * float(torch.rand(1))",
    ],
)
def test_legal_mixes_are_not_reported(workbench, forward):
    assert codes(workbench, model(forward)) == []


def test_a_new_argument_keeps_the_layout_and_comments(workbench):
    forward = "h = torch.zeros(\n    2,  # rows\n    4,  # columns\n)\nreturn self.fc(x) + h"
    fixed = workbench.fixed("model.py", model(forward)).decode()
    assert "    4,  # columns\n            device=x.device,\n        )\n" in fixed


def test_a_tensor_that_numpy_also_reads_is_moved_only_where_it_meets(workbench):
    source = model("m = torch.ones(4)\ntotal = m.numpy().sum()\nreturn self.fc(x) * m")
    assert added(workbench, source) == ["return self.fc(x) * m.to(x.device)"]


def test_it_follows_an_argument_that_callers_may_keep_on_the_cpu(workbench):
    forward = "last = torch.stack((lengths, torch.arange(2)))\nreturn self.fc(x)[last]"
    assert added(workbench, model(forward, args="x, lengths")) == [
        "last = torch.stack((lengths, torch.arange(2, device=lengths.device)))"
    ]


def test_a_helper_with_other_callers_is_not_changed(workbench):
    helper = "def ramp(like):\n    return torch.arange(like.size(1))"
    source = model(
        "return self.fc(x) + ramp(x)", before=helper, after="ramp(torch.ones(1, 4).cuda()).numpy()"
    )
    assert added(workbench, source) == ["return self.fc(x) + ramp(x).to(x.device)"]


def test_a_value_made_late_in_a_loop_is_used_on_the_next_round(workbench):
    forward = "h = x\nfor step in range(3):\n    y = self.fc(h)\n    h = torch.ones(4)\nreturn y"
    assert codes(workbench, model(forward)) == ["DPF103"]


def test_a_childs_result_that_the_parent_moves_is_left_alone(workbench):
    child = (
        "class Mask(nn.Module):\n    def forward(self, x):\n        return torch.ones(x.size(1))"
    )
    source = model("return x * self.mask(x).to(x.device)", "self.mask = Mask()", before=child)
    assert codes(workbench, source) == []


def test_a_result_that_a_script_reads_on_the_cpu_is_not_safely_moved(workbench):
    forward = "out = torch.zeros(2, 4)\nout[:] = self.fc(x)\nreturn out"
    script = "net = Net().cuda()\nnet(torch.ones(2, 4).cuda()).detach().numpy()"
    assert safeties(workbench, model(forward, after=script)) == ["unsafe"]


def test_both_passes_of_an_autograd_function(workbench):
    function = """
        class Shake(torch.autograd.Function):
            @staticmethod
            def forward(ctx, y):
                return y * torch.rand(4)

            @staticmethod
            def backward(ctx, grad):
                return grad * torch.ones(4)
    """
    assert added(workbench, model("return Shake.apply(self.fc(x))", before=function)) == [
        "return y * torch.rand(4).to(y.device)",
        "return grad * torch.ones(4, device=grad.device)",
    ]


def test_an_attribute_that_is_assigned_twice_is_registered_once(workbench):
    source = model("return self.fc(x) * self.w", FC + "self.w = torch.ones(4)\nself.w = self.w / 2")
    assert added(workbench, source) == [
        'self.register_buffer("w", torch.ones(4), persistent=False)'
    ]


@pytest.mark.parametrize(
    ("init", "after"),
    [
        ("self.w = torch.ones(4, requires_grad=True)", ""),
        ("self.w = torch.ones(4)\nself.all = [self.w]", ""),
        ("self.w = torch.ones(4)", "Net().half()"),
        ("self.w = torch.ones(4)", "Net().w.numpy()"),
        ("self.w = torch.ones(4)", "net = Net()\nnet.w = 0.5 * torch.ones(4)"),
        ("self.w = torch.ones(4)\nself.fc.cuda()", ""),
    ],
)
def test_what_cannot_be_a_buffer_is_moved_where_it_is_used(workbench, init, after):
    source = model("return self.fc(x) * self.w", FC + init, after=after)
    assert added(workbench, source) == ["return self.fc(x) * self.w.to(x.device)"]


def test_old_torch_gets_no_buffer(workbench):
    workbench.write("pyproject.toml", '[tool.dpfix]\ntorch-version = "1.4"\n')
    source = model("return self.fc(x) * self.w", FC + "self.w = torch.ones(4)")
    assert added(workbench, source) == ["return self.fc(x) * self.w.to(x.device)"]


def test_an_attribute_that_may_be_a_number_is_tested_first(workbench):
    source = model("return self.fc(x) * self.w", FC + "self.w = torch.ones(4) if rest else 1.0")
    assert added(workbench, source) == [
        "w = self.w",
        "if torch.is_tensor(w):",
        "w = w.to(x.device)",
        "return self.fc(x) * w",
    ]


def test_a_stored_pair_of_states_is_moved_member_by_member(workbench):
    init = "self.rnn = nn.LSTM(4, 4)\nself.h = (torch.zeros(1, 2, 4), torch.zeros(1, 2, 4))"
    assert added(workbench, model("return self.rnn(x.float(), self.h)[0]", init)) == [
        "return self.rnn(x.float(), tuple(t.to(x.device) for t in self.h))[0]"
    ]


def test_a_fix_that_would_hide_a_lost_update_is_unsafe(workbench):
    source = model("self.w = self.w + self.fc(x).mean(0)\nreturn x", FC + "self.w = torch.ones(4)")
    assert safeties(workbench, source) == ["unsafe"]


def test_an_attribute_changed_in_place_is_never_replaced_by_a_copy(workbench):
    source = model("self.w.add_(self.fc(x).mean(0))\nreturn x", FC + "self.w = torch.ones(4)")
    assert safeties(workbench, source) == [None]


def test_a_placeholder_that_forward_rebuilds_is_no_fault(workbench):
    forward = """
        if self.grid.shape[0] != x.size(1):
            self.grid = torch.ones(x.size(1), device=x.device)
        return self.fc(x) * self.grid
    """
    assert codes(workbench, model(forward, FC + "self.grid = torch.zeros(1)")) == []


def test_an_image_transform_may_return_cpu_tensors(workbench):
    forward = (
        "if isinstance(x, Image.Image):\n    x = to_tensor(x)\nreturn x.view(-1), torch.ones(4)"
    )
    assert codes(workbench, model(forward, "", before="from PIL import Image")) == []
    assert codes(workbench, model("return x.view(-1), torch.ones(4)", "")) == ["DPF103"]


def test_a_returned_constant_follows_an_input_of_unknown_kind(workbench):
    assert added(workbench, model("return torch.tensor(1.0)", "")) == [
        "return torch.tensor(1.0, device=x.device if torch.is_tensor(x) else None)"
    ]
    given_words = model("return torch.tensor(1.0)", "", after="Net()(['a', 'b'])")
    assert safeties(workbench, given_words) == ["unsafe"]


@pytest.mark.parametrize(("given", "safety"), [("torch.ones(4)", "safe"), ("load()", "unsafe")])
def test_a_later_argument_is_a_tensor_only_if_every_caller_shows_it(workbench, given, safety):
    after = f"Net().cuda()(None, {given})"
    source = model("return other * torch.ones(4)", "", args="x, other", after=after)
    assert safeties(workbench, source) == [safety]


def test_an_rpc_import_hides_no_fault_of_an_ordinary_module(workbench):
    source = model("return self.fc(x) + torch.ones(4)", before="import torch.distributed.rpc")
    assert codes(workbench, source) == ["DPF103"]


def test_numpy_functions_get_a_cpu_copy_of_a_tensor(workbench):
    forward = "y = self.fc(x).detach()\nreturn y * np.median(y) * np.max(sizes) * np.ndim(y)"
    assert added(workbench, model(forward, args="x, sizes")) == [
        "return y * np.median(y.cpu()) * np.max(sizes) * np.ndim(y)"
    ]


def test_a_script_that_reads_one_constructor_argument_back_does_not_hide_it(workbench):
    source = model(
        "return self.body(x) + self.shift",
        "self.body, self.shift = body, shift",
        after="net = Net(nn.Linear(4, 4), torch.ones(4))\nnet.shift.squeeze()",
    ).replace("*rest, **options", "body, shift")
    assert codes(workbench, source) == ["DPF301"]


def test_a_sequential_that_only_groups_inherited_layers_is_no_new_layer(workbench):
    source = model("return nn.Sequential(self.conv1, self.act)(x)", before="import torchvision")
    assert codes(workbench, source.replace("(nn.Module)", "(torchvision.models.ResNet)")) == []
    fresh = model("return nn.Sequential(self.fc, nn.Linear(4, 4))(x)")
    assert codes(workbench, fresh) == ["DPF103"]


def test_a_legacy_type_from_a_chosen_package_is_no_cpu_tensor(workbench):
    init = FC + "self.lib = torch.cuda if options['gpu'] else torch"
    assert codes(workbench, model("return self.fc(x) + self.lib.FloatTensor(4)", init)) == [
        "DPF102"
    ]


def test_a_stored_distribution_is_rebuilt_where_it_meets_another(workbench):
    source = model(
        "return kl_divergence(Normal(self.fc(x), 1.0), self.prior)",
        FC + "self.prior = Normal(torch.zeros(4), torch.ones(4))",
        before="from torch.distributions import Normal, kl_divergence",
    )
    prior = "Normal(loc=self.prior.loc.to(x.device), scale=self.prior.scale.to(x.device))"
    assert added(workbench, source) == [f"return kl_divergence(Normal(self.fc(x), 1.0), {prior})"]


def test_a_helper_for_tensors_and_arrays_is_left_alone(workbench):
    helpers = """
        def copied(v):
            return v.clone() if isinstance(v, torch.Tensor) else np.copy(v)

        def as_tensor(v):
            return torch.from_numpy(v) if isinstance(v, np.ndarray) else v
    """
    assert codes(workbench, model("return x + as_tensor(copied(self.fc(x)))", before=helpers)) == []
    inline = "y = self.fc(x)\nreturn y.clone() if torch.is_tensor(y) else np.copy(y)"
    assert codes(workbench, model(inline)) == []


def test_a_member_of_a_dict_anchors_what_it_is_joined_with(workbench):
    source = model("return torch.cat([x['pose'], torch.zeros(4, 6)], 1)", "")
    assert added(workbench, source) == [
        "return torch.cat([x['pose'], torch.zeros(4, 6).to(x['pose'].device)], 1)"
    ]


def test_the_start_of_a_method_chain_anchors_what_the_chain_meets(workbench):
    forward = "if x is None:\n    x = torch.ones(4)\nreturn torch.cat([x.float(), torch.zeros(4)])"
    assert "torch.zeros(4).to(x.device)" in added(workbench, model(forward, ""))[-1]


def test_an_annotation_proves_nothing_that_the_code_goes_on_to_test(workbench):
    generate = """
        def generate(self, ids: torch.LongTensor):
            if isinstance(ids, list):
                ids = torch.LongTensor(ids)
            return self.fc(ids)
    """
    source = model("return self.fc(x)", methods=generate)
    assert not any("ids.device" in line for line in added(workbench, source))


def test_a_buffer_that_setattr_registers_is_no_stray(workbench):
    init = "for name in options:\n    setattr(self, f'{name}_scale', nn.Buffer(torch.ones(4)))"
    source = model("return x.relu() * getattr(self, f'{kind}_scale')", init, args="x, kind")
    assert codes(workbench, source) == []


def test_the_number_of_samples_to_draw_may_be_on_any_device(workbench):
    forward = "return self.fc(x)[torch.multinomial(torch.ones(4), (x > 0).sum())]"
    assert codes(workbench, model(forward)) == []


def test_an_annotated_argument_that_is_only_looped_over_may_be_a_list(workbench):
    forward = "return [self.fc(x) + torch.ones(4) for x in xs]"
    lines = added(workbench, model(forward, args="xs: torch.Tensor"))
    assert lines
    assert not any("xs.device" in line for line in lines)


def test_a_moved_parameter_that_is_made_a_parameter_again_is_fine(workbench):
    move = "def place(self, device):\n    self.w = nn.Parameter(self.w.to(device).to(torch.half))"
    source = model("return x * self.w", "self.w = nn.Parameter(torch.ones(4))", methods=move)
    assert codes(workbench, source) == []


MASK = """
def mask_for(lengths):
    mask = torch.arange(4) < 2
    if {}:
        mask = mask.to(lengths.device)
    return mask
"""


@pytest.mark.parametrize("test", ["torch.is_tensor(lengths)", "isinstance(lengths, torch.Tensor)"])
def test_a_list_is_known_to_be_no_tensor(workbench, test):
    forward = "both = mask_for({}) & torch.ones(4).bool()\nreturn self.fc(x) * both.to(x.device)"
    helper = MASK.format(test)
    assert codes(workbench, model(forward.format("x.tolist()"), before=helper)) == []
    assert codes(workbench, model(forward.format("x.long()"), before=helper)) == ["DPF103"]


@pytest.mark.parametrize(
    ("fetch", "expected"),
    [
        ("if y.is_cuda:\n    y = y.cpu()", []),
        ("y = y.cpu() if y.is_cuda else y", []),
        ("if not y.is_cuda:\n    y = y.cpu()", ["DPF103"]),
        ("if y.dim() > 1:\n    y = y.cpu()", ["DPF103"]),
    ],
)
def test_a_tensor_that_is_fetched_from_a_gpu_is_on_the_cpu(workbench, fetch, expected):
    use = "hot = torch.zeros(2, 4).scatter_(1, y, 1)\nreturn self.fc(x) + hot.to(x.device)"
    assert codes(workbench, model(f"y = y.view(-1, 1)\n{fetch}\n{use}", args="x, y")) == expected


def test_a_shape_as_a_tensor_is_on_the_cpu(workbench):
    forward = """
    rows, width = torch.onnx.operators.shape_as_tensor(x)
    shape = torch.cat((rows.view(1), torch.LongTensor([-1])))
    flat = self.fc(x).view(rows, width)
    return torch.onnx.operators.reshape_from_tensor_shape(flat, shape)
    """
    assert codes(workbench, model(forward)) == []
    scaled = "return self.fc(x) / torch.onnx.operators.shape_as_tensor(x)"
    assert codes(workbench, model(scaled)) == ["DPF103"]
