"""Each rule for mixing devices, on virtual GPUs and, where there is one, on real CUDA."""

import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from dpfix.verify.protocol import Job
from tests.verify import forks

pytestmark = forks.needs_torch

OPERANDS = """
cpu, gpu = torch.rand(4, 4), torch.rand(4, 4, device="cuda:0")
scalar, gpu_scalar = torch.tensor(2.0), torch.tensor(2.0, device="cuda:0")
index, mask, lengths = torch.tensor([1, 0, 1, 3]), cpu > 0.5, torch.tensor([4, 3, 2, 1])
second = gpu.to(torch.cuda.device_count() - 1)
"""

FAILS = "fails"
RULES = {
    # Operands share a device.
    "gpu + gpu": "cuda:0",
    "cpu + cpu": "cpu",
    "second @ second": "cuda:1",
    "gpu + cpu": FAILS,
    "gpu + second": FAILS,
    "gpu @ cpu": FAILS,
    "gpu + torch.ones(1)": FAILS,
    "torch.cat([gpu, cpu])": FAILS,
    "torch.cat([torch.Tensor([]), gpu])": FAILS,
    "torch.stack([gpu_scalar, scalar])": FAILS,
    "torch.meshgrid(gpu[0], cpu[0])": FAILS,
    "torch.equal(gpu, cpu)": FAILS,
    "torch.add(gpu, gpu, out=cpu)": FAILS,
    "torch.einsum('ij,jk', gpu, cpu)": FAILS,
    "F.linear(gpu, gpu, cpu[0])": FAILS,
    "F.conv1d(gpu, cpu[..., None])": FAILS,
    "F.layer_norm(gpu, (4,), cpu[0])": FAILS,
    "F.cross_entropy(gpu, index)": FAILS,
    "nn.GRU(4, 4).cuda()(gpu, cpu[:1])": FAILS,
    "with torch.inference_mode(): F.linear(gpu, cpu)": FAILS,
    # A 0-dim CPU tensor may be read by a pointwise operator.
    "gpu * scalar": "cuda:0",
    "scalar - second": "cuda:1",
    "gpu > scalar": "cuda:0",
    "torch.max(gpu, scalar)": "cuda:0",
    "torch.where(gpu > 0, gpu, scalar)": "cuda:0",
    "gpu.mul_(scalar)": "cuda:0",
    "scalar.add_(gpu_scalar)": FAILS,
    "cpu * gpu_scalar": FAILS,
    "second * gpu_scalar": FAILS,
    "gpu.clamp(min=scalar)": FAILS,
    "F.mse_loss(gpu, scalar)": FAILS,
    # A tensor that stands for a number, or lends its shape, may be anywhere.
    "gpu.view(scalar.long(), -1)": "cuda:0",
    "cpu.view(gpu_scalar.long(), -1)": "cpu",
    "cpu.repeat(gpu_scalar.long(), 1)": "cpu",
    "cpu[: gpu_scalar.long()]": "cpu",
    "F.pad(gpu, [index[:1], index[:1]])": "cuda:0",
    "torch.zeros(gpu_scalar.long())": "cpu",
    "torch.arange(gpu_scalar)": "cpu",
    "cpu[0].expand_as(gpu)": "cpu",
    "gpu.view_as(cpu)": "cuda:0",
    "cpu.fill_(gpu_scalar)": "cpu",
    "gpu.masked_fill(mask.cuda(), scalar)": "cuda:0",
    # Subscripts may be on the CPU. The index arguments of functions may not.
    "gpu[index]": "cuda:0",
    "second[mask]": "cuda:1",
    "gpu[[0, 1], index[:2].cuda()]": "cuda:0",
    "cpu[index.cuda()]": FAILS,
    "second[index.cuda()]": FAILS,
    "gpu.index_select(0, index)": FAILS,
    "gpu.gather(0, index[None])": FAILS,
    "gpu.scatter(0, index[None], 1.0)": FAILS,
    "gpu.masked_fill(mask, 0)": FAILS,
    "F.embedding(index, gpu)": FAILS,
    # Copies cross devices. Assignment through an index tensor is no copy.
    "cpu.copy_(gpu)": "cpu",
    "gpu[:2] = cpu[:2]; gpu": "cuda:0",
    "cpu[0] = second[0]; cpu": "cpu",
    "gpu[mask] = scalar; gpu": "cuda:0",
    "gpu[index] = cpu": FAILS,
    "cpu.data = gpu; cpu": "cuda:0",
    "cpu.grad = gpu": FAILS,
    # Packed sequences keep their lengths on the CPU.
    "pack_padded_sequence(gpu, lengths).data": "cuda:0",
    "pack_padded_sequence(gpu, lengths).batch_sizes": "cpu",
    "pad_packed_sequence(pack_padded_sequence(gpu, lengths))[0]": "cuda:0",
    "pad_packed_sequence(pack_padded_sequence(gpu, lengths))[1]": "cpu",
    "nn.LSTM(1, 2).cuda()(pack_padded_sequence(gpu[..., None], lengths))[1][0]": "cuda:0",
    "pack_padded_sequence(gpu, lengths.cuda())": FAILS,
    "F.ctc_loss(gpu[:, None], index[None, :1], lengths[:1], lengths[3:])": "cuda:0",
    # Where new and converted tensors land.
    "torch.zeros_like(second)": "cuda:1",
    "torch.zeros_like(gpu, device='cpu')": "cpu",
    "second.new_zeros(2)": "cuda:1",
    "second.new(2, 2)": "cuda:1",
    "second.new_tensor([1.0])": "cuda:1",
    "second.new_tensor(cpu)": "cuda:1",
    "cpu.new_tensor(gpu)": "cpu",
    "torch.tensor(gpu)": "cuda:0",
    "torch.tensor([gpu_scalar])": "cpu",
    "torch.as_tensor(cpu, device='cuda'); cpu": "cpu",
    "torch.as_tensor(cpu.numpy(), device=0)": "cuda:0",
    "torch.normal(gpu, 1.0)": "cuda:0",
    "torch.cuda.LongTensor([1])": "cuda:0",
    "nn.Parameter(second)": "cuda:1",
    "gpu.to_sparse().t()": "cuda:0",
    "cpu.to(0)": "cuda:0",
    "cpu.to(second)": "cuda:1",
    "cpu.type_as(second)": "cuda:1",
    "second.to(torch.long)": "cuda:1",
    "second.cuda()": "cuda:0",
    "gpu.type(torch.FloatTensor)": "cpu",
    "cpu.type('torch.cuda.LongTensor')": "cuda:0",
    "second.type(torch.cuda.LongTensor)": "cuda:1",
    "cpu.to('cuda:99')": FAILS,
    # What needs the CPU.
    "gpu.numpy()": FAILS,
    "gpu * cpu.numpy()": FAILS,
    "gpu.pin_memory()": FAILS,
    "torch.rand(2, device='cuda', generator=torch.Generator())": FAILS,
    "torch.rand(2, device='cuda', generator=torch.Generator('cuda'))": "cuda:0",
    "torch.FloatTensor(gpu)": FAILS,
    "gpu.new(cpu)": FAILS,
}

SCRIPT = """
import json, sys, warnings
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

warnings.simplefilter("ignore")
operands, rules, results = sys.argv[1], json.loads(sys.argv[2]), {}
for rule in rules:
    exec(operands)
    statement, _, result = rule.partition("; ")
    try:
        if rules[rule] == "fails" or result:
            exec(statement)
        results[rule] = "runs" if rules[rule] == "fails" else str(eval(result or rule).device)
    except (RuntimeError, TypeError) as error:
        about_devices = any(word in str(error).lower() for word in ("device", "cuda"))
        results[rule] = "fails" if about_devices else repr(error)
with open(sys.argv[3], "w") as file:
    json.dump(results, file)
"""


@cache
def outcomes(kind, gpus):
    with TemporaryDirectory() as folder:
        script, results = Path(folder, "rules.py"), Path(folder, "results.json")
        script.write_text(SCRIPT)
        args = [OPERANDS, json.dumps(RULES), str(results)]
        report = forks.launch(Job(str(script), args, gpus, kind, "trial"))
        assert report.status == "passed", report.traceback
        return json.loads(results.read_text())


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("kind", ["virtual-cpu", "virtual-gpu", "real"])
def test_rule(kind, rule):
    gpus = 2 if "second" in rule else 1
    forks.require(kind, gpus)
    assert outcomes(kind, gpus)[rule] == RULES[rule]
