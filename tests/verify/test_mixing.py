"""Each rule for mixing devices, on virtual GPUs and, where there is one, on real CUDA.

The expectations are read from torch's source, at the places that the comments name. `native/` is
aten/src/ATen/native/. A rule is an expression, or `statement; expression`.
"""

import json
from functools import cache
from importlib.metadata import version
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
half = gpu.half()
"""

HELPERS = """
def amp(compute, dtype=torch.float16):
    with torch.autocast("cuda", dtype):
        return compute()

def wrapped(layer=nn.Linear, **options):
    return nn.DataParallel(layer(4, 4).cuda(), **options)

class ReturnsCpu(nn.Linear):
    def forward(self, x):
        return super().forward(x).cpu()

def moved_after_a_step(optimizer, **options):
    model = nn.Linear(2, 2)
    optimizer = optimizer(model.parameters(), lr=0.1, **options)
    for device in ("cpu", "cuda"):
        model.to(device)(torch.ones(2, device=device)).sum().backward()
        optimizer.step()

def reloaded(value, library=torch, **options):
    file = io.BytesIO()
    library.save(value, file)
    return library.load(io.BytesIO(file.getvalue()), **options)

def in_a_fork(compute):
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    return next(iter(torch.utils.data.DataLoader([0], collate_fn=lambda _: compute(), **options)))
"""

FAILS, HALF, FLOAT = "fails", "torch.float16", "torch.float32"
BANNED = "amp(lambda: F.binary_cross_entropy(gpu, gpu))"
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
    "torch.stft(gpu[0], 4, window=cpu[0], return_complex=True)": FAILS,
    "torch.bucketize(gpu, cpu[0, :1])": FAILS,
    "nn.LSTM(4, 4).cuda()(gpu, (cpu[:1], cpu[:1]))": FAILS,
    # A 0-dim CPU tensor may be read by a pointwise operator that opts in: TensorIterator.cpp,
    # native/cuda/Lerp.cu and PointwiseOpsKernel.cu, and `device_check` in native_functions.yaml.
    "scalar ** gpu": "cuda:0",
    "torch.maximum(scalar, gpu)": "cuda:0",
    "torch.lerp(gpu, gpu, scalar)": "cuda:0",
    "torch.lerp(gpu, scalar, scalar)": FAILS,
    "torch.addcmul(gpu, gpu, scalar)": "cuda:0",
    "torch.addcmul(gpu, scalar, gpu)": FAILS,
    "torch.addcdiv(gpu, gpu, scalar)": FAILS,
    "torch.quantile(gpu, scalar / 4)": FAILS,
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
    # `where` moves 0-dim operands from any device: native/TensorCompare.cpp.
    "torch.where(gpu > 0, scalar, scalar)": "cuda:0",
    "torch.where(second > 0, second, gpu_scalar)": "cuda:1",
    "torch.where(mask, gpu, gpu)": FAILS,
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
    # masked_fill's exceptions: native/cuda/Indexing.cu.
    "second.masked_fill_(second > 0, gpu_scalar)": "cuda:1",
    "cpu.masked_fill_(mask, gpu_scalar)": FAILS,
    "gpu.masked_fill(mask[0, 0], 0)": FAILS,
    # Subscripts may be on the CPU. The index arguments of functions may not.
    "cpu[index[0].cuda()]": "cpu",
    "gpu.repeat_interleave(index, 0)": FAILS,
    "gpu.repeat_interleave(index[:1], 0)": FAILS,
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
    "second[:2] = gpu[:2]; second": "cuda:1",
    "gpu.bernoulli_(cpu)": "cuda:0",
    "cpu.data = gpu; cpu": "cuda:0",
    "cpu.grad = gpu": FAILS,
    # Writing moves the indices, but not the values: native/TensorAdvancedIndexingUtils.h.
    "gpu[index] = gpu.clone(); gpu": "cuda:0",
    "second[index.cuda()] = second.clone(); second": "cuda:1",
    "second[mask.cuda()] = 0; second": "cuda:1",
    "cpu[index.cuda()] = 1; cpu": "cpu",
    "cpu[mask.cuda()] = 0; cpu": "cpu",
    "cpu.index_put((index.cuda(),), scalar)": "cpu",
    "gpu[mask.cuda()] = cpu[0, :1]; gpu": "cuda:0",
    "gpu.index_put((mask.cuda(),), cpu[0, :1])": "cuda:0",
    "gpu[index.cuda()] = cpu": FAILS,
    "cpu[index.cuda()] += 1": FAILS,
    # Lists of tensors are judged position by position: test/test_foreach.py.
    "torch._foreach_add([gpu, second], [gpu, second])[1]": "cuda:1",
    "torch._foreach_mul([scalar, scalar], [cpu, gpu])[1]": "cuda:0",
    "torch._foreach_mul([gpu], scalar)[0]": "cuda:0",
    "torch._foreach_copy_([cpu], [gpu]); cpu": "cpu",
    "torch._foreach_add([gpu], [second])": FAILS,
    "torch._foreach_add_([scalar], [gpu_scalar])": FAILS,
    "moved_after_a_step(torch.optim.Adam)": FAILS,
    "moved_after_a_step(torch.optim.Adam, foreach=False)": FAILS,
    "moved_after_a_step(torch.optim.Adam, fused=True)": FAILS,
    "moved_after_a_step(torch.optim.SGD, momentum=0.9)": FAILS,
    # Autocast follows CUDA's lists: ATen/autocast_mode.h and ATen/cudnn/AutocastRNN.cpp.
    "amp(lambda: half @ gpu).dtype": HALF,
    "amp(lambda: gpu @ gpu, torch.bfloat16).dtype": "torch.bfloat16",
    "amp(lambda: torch.mv(half, gpu[0])).dtype": HALF,
    "amp(lambda: nn.LSTM(4, 4).cuda()(gpu))[0].dtype": HALF,
    "amp(lambda: nn.GRUCell(4, 4).cuda()(gpu)).dtype": HALF,
    "amp(lambda: nn.MultiheadAttention(4, 2).cuda()(gpu, half, half))[0].dtype": HALF,
    "amp(lambda: F.avg_pool3d(half.expand(1, 4, 4, 4), 2)).dtype": HALF,
    "amp(lambda: F.pad(half, (1, 1), 'reflect')).dtype": HALF,
    "amp(lambda: torch.dot(half[0], half[0])).dtype": HALF,
    "amp(lambda: half.softmax(1, torch.half)).dtype": HALF,
    "amp(lambda: half.softmax(1)).dtype": FLOAT,
    "amp(lambda: half.sum()).dtype": FLOAT,
    "amp(lambda: half**2).dtype": FLOAT,
    "amp(lambda: F.layer_norm(half, (4,))).dtype": FLOAT,
    "amp(lambda: F.cross_entropy(half, index.cuda())).dtype": FLOAT,
    "amp(lambda: torch.dot(half[0], gpu[0])).dtype": FLOAT,
    "amp(lambda: gpu.scatter_add(0, index[None].cuda(), half)).dtype": FLOAT,
    "amp(lambda: cpu @ cpu).dtype": FLOAT,
    "with torch.autocast('cpu'): product = gpu @ gpu; product.dtype": FLOAT,
    "amp(lambda: gpu.double() @ gpu.double()).dtype": "torch.float64",
    "gpu[index] = amp(lambda: half.softmax(1)); gpu": "cuda:0",
    "amp(lambda: second @ second)": "cuda:1",
    "amp(lambda: wrapped()(second))": "cuda:0",
    "amp(lambda: wrapped()(second), torch.bfloat16)": "cuda:0",
    "amp(lambda: gpu @ cpu)": FAILS,
    BANNED: FAILS,
    # DataParallel: torch/nn/parallel/.
    "wrapped(output_device=second.device)(cpu)": "cuda:1",
    "wrapped(ReturnsCpu)(second)": FAILS,
    "nn.DataParallel(nn.Linear(4, 4))(second)": FAILS,
    # Packed sequences keep their lengths on the CPU.
    "pack_padded_sequence(gpu, lengths).data": "cuda:0",
    "pack_padded_sequence(gpu, lengths).batch_sizes": "cpu",
    "pad_packed_sequence(pack_padded_sequence(gpu, lengths))[0]": "cuda:0",
    "pad_packed_sequence(pack_padded_sequence(gpu, lengths))[1]": "cpu",
    "nn.LSTM(1, 2).cuda()(pack_padded_sequence(gpu[..., None], lengths))[1][0]": "cuda:0",
    "pack_padded_sequence(gpu, lengths.cuda())": FAILS,
    "F.ctc_loss(gpu[:, None], index[None, :1], lengths[:1], lengths[3:])": "cuda:0",
    "torch._pad_packed_sequence(gpu, lengths[:1].cuda(), False, 0, 1)": FAILS,
    # ctc_loss moves its targets: native/LossCTC.cpp.
    "F.ctc_loss(cpu[:, None], index[None, :1].cuda(), lengths[:1].cuda(), lengths[3:])": "cpu",
    "F.ctc_loss(second[:, None], index[None, :1].cuda(), [4], [1])": "cuda:1",
    # Where new and converted tensors land.
    "torch.empty_like(cpu, pin_memory=True)": "cpu",
    "torch.from_dlpack(gpu)": "cuda:0",
    "torch.nested.nested_tensor([cpu, cpu[:2]], device='cuda')": "cuda:0",
    "torch.nested.nested_tensor([second, second[:2]])": "cuda:1",
    "cpu.to(numpy.int64(0))": "cuda:0",
    "with torch.cuda.device(second.device): moved = gpu.cuda(); moved": "cuda:1",
    "cpu.to(torch.get_device_module().__name__.split('.')[1])": "cuda:0",
    "copy.deepcopy(second)": "cuda:1",
    "reloaded(second)": "cuda:1",
    "reloaded(second, map_location='cpu')": "cpu",
    "reloaded(torch.jit.script(nn.Linear(1, 1)), torch.jit, map_location='cuda').bias": "cuda:0",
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
    "torch.FloatTensor(2, device='cuda')": FAILS,
    "cpu.new(2, device='cuda')": FAILS,
    "gpu.tensor_split(index[:1])[0]": "cuda:0",
    "gpu.tensor_split(index[:1].cuda())": FAILS,
    # A fork cannot use CUDA once its parent has: torch/cuda/__init__.py.
    "in_a_fork(lambda: cpu + 1)": "cpu",
    "in_a_fork(lambda: cpu.cuda().cpu())": FAILS,
    "in_a_fork(lambda: (gpu + 1).sum().item())": FAILS,
}

# These fail for another reason than a mix of devices.
NOT_MIXES = {
    BANNED,
    "cpu.to('cuda:99')",
    "gpu.pin_memory()",
    # torch's own checks. A run that allows mixing does not split the batch, and so avoids them.
    "wrapped(ReturnsCpu)(second)",
    "nn.DataParallel(nn.Linear(4, 4))(second)",
}
# Older versions of CUDA's kernels refuse these, and virtual GPUs do not.
SINCE_TORCH = {"torch.lerp(gpu, gpu, scalar)": (2, 6), "torch.addcmul(gpu, gpu, scalar)": (2, 7)}

SCRIPT = """
import copy, io, json, sys, warnings
import numpy, torch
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
        value = "runs" if rules[rule] == "fails" else eval(result or rule)
        results[rule] = str(getattr(value, "device", value))
    except (AssertionError, RuntimeError, TypeError) as error:
        words = ("device", "cuda", "cpu tensor", "unsafe to autocast")
        about_devices = any(word in str(error).lower() for word in words)
        results[rule] = "fails" if about_devices else repr(error)
with open(sys.argv[3], "w") as file:
    json.dump(results, file)
"""


@cache
def outcomes(kind, gpus, setup=""):
    with TemporaryDirectory() as folder:
        script, results = Path(folder, "rules.py"), Path(folder, "results.json")
        script.write_text(SCRIPT)
        args = [HELPERS + OPERANDS + setup, json.dumps(RULES), str(results)]
        report = forks.launch(Job(str(script), args, gpus, kind, "trial"))
        assert results.exists(), report.traceback  # The faults that it catches fail the report.
        return json.loads(results.read_text())


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("kind", ["virtual-cpu", "virtual-gpu", "real"])
def test_rule(kind, rule):
    gpus = 2 if "second" in rule else 1
    forks.require(kind, gpus)
    if kind == "real" and rule in SINCE_TORCH:
        if tuple(map(int, version("torch").split(".")[:2])) < SINCE_TORCH[rule]:
            pytest.skip("this torch's CUDA kernel takes no CPU scalar")
    assert outcomes(kind, gpus)[rule] == RULES[rule]


def test_every_mix_can_be_allowed():
    allow = "from dpfix.verify.virtual.machine import machine; machine.allow_mixing = True"
    results = outcomes("virtual-cpu", 2, allow)
    refused = {rule for rule, got in results.items() if got == FAILS or "Error" in got}
    assert refused == NOT_MIXES
