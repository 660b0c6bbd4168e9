"""Forward paths that combine different samples: DPF508."""

import pytest

from tests.rules.snippets import HEADER, codes, model

INIT = """
import torchvision
self.fc = nn.Linear(4, 4)
self.backbone = torchvision.models.resnet18()
self.centres = nn.Parameter(torch.randn(options["count"], 4))
self.norm = nn.BatchNorm1d(4)
"""


def wrapped(forward, wrap="nn.DataParallel(Net().cuda())"):
    return model(forward, INIT, args="x, y", after=wrap)


@pytest.mark.parametrize(
    "forward",
    [
        "return self.fc(x) @ self.fc(y).T",
        "z = F.normalize(self.fc(x), dim=1)\nreturn torch.mm(z, z.t().contiguous()) / 0.1",
        "a, b = self.fc(x), self.fc(y)\nreturn 2.0 * a.matmul(b.transpose(0, 1))",
        "return torch.einsum('id,jd->ij', self.fc(x), self.fc(y))",
        "return F.cosine_similarity(self.fc(x).unsqueeze(1), self.fc(y).unsqueeze(0), dim=-1)",
        "z = self.fc(x)\nreturn (z[:, None] - z[None, :]).norm(dim=-1)",
        "return torch.cdist(self.fc(x), self.fc(y))",
        "a = self.backbone(x)\nb = self.backbone(y)\nreturn a @ (b / b.norm(dim=1)).t()",
        "z = torch.cat([self.fc(x), self.fc(y)])\nreturn z @ z.T",
        "h = self.fc(x)\nreturn h - h.mean(0)",
        "h = self.fc(x)\nreturn h / torch.sqrt(h.var(dim=(0, 2), keepdim=True) + 1e-5)",
        "return self.fc(x / x.std())",
        "return self.fc(x).max(1)[0] @ self.fc(y).max(1)[0].permute(1, 0)",
        "s = x.view(4, -1, 1, 4, 4).var(0).mean([2]).repeat(4, 1)\nreturn torch.cat([x, s], 1)",
        "s = x.std(dim=0).mean().expand(x.size(0), 1)\nreturn self.fc(torch.cat([x, s], 1))",
        "h = self.fc(x)\nreturn 0.7 * h + 0.3 * h.roll(1, 0)",
        "h = self.fc(x)\nreturn 0.7 * h + 0.3 * h[torch.randperm(x.size(0))]",
    ],
)
def test_is_reported_only_for_a_wrapped_model(workbench, forward):
    assert codes(workbench, wrapped(forward)) == ["DPF508"]
    assert codes(workbench, wrapped(forward, "Net().cuda()")) == []


@pytest.mark.parametrize(
    "forward",
    [
        "return self.fc(x) @ self.centres.t()",
        "return self.fc(x) @ self.backbone(self.centres).t()",
        "return self.fc(x) @ self.fc(y).transpose(-2, -1)",
        "return self.fc(x) @ self.fc(y).transpose(1, 2)",
        "return torch.einsum('bid,bjd->bij', self.fc(x), self.fc(y))",
        "return F.cosine_similarity(self.fc(x), self.fc(y))",
        "return torch.stack([x[i] @ y[i].t() for i in range(len(x))])",
        "return torch.stack([a @ b.t() for a, b in zip(x, y)])",
        "return torch.stack([a - a.mean(0) for a in x])",
        "return (x.unsqueeze(1) - y.unsqueeze(2)).abs()",
        "return self.norm(self.fc(x))",
        "h = self.fc(x)\nreturn (h - h.mean(-1, keepdim=True)) / h.std(1, keepdim=True)",
        "h = torch.stack([self.fc(x), self.fc(y)])\nreturn (h - h.mean(0)).sum(0)",
        "h = self.fc(x)\nreturn h.sum(1) + h.abs().mean()",
        "w = self.centres\nreturn F.linear(x, w - w.mean(0))",
        "h = self.fc(x)\nreturn h + h.roll(1, dims=1) + h.flip(-1)",
    ],
)
def test_work_within_a_sample_is_quiet(workbench, forward):
    assert "DPF508" not in codes(workbench, wrapped(forward))


@pytest.mark.parametrize(("given", "expected"), [("self.fc(x)", ["DPF508"]), ("self.centres", [])])
def test_a_child_in_another_file_is_judged_by_what_it_is_given(workbench, given, expected):
    child = "class Centre(nn.Module):\n    def forward(self, h):\n        return h - h.mean(0)\n"
    workbench.write("layers.py", HEADER + child)
    init = INIT + "self.centre = Centre()"
    source = model(
        f"return self.centre({given})",
        init,
        before="from layers import Centre",
        after="nn.DataParallel(Net().cuda())",
    )
    assert codes(workbench, source) == expected
