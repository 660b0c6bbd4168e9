"""Programs that must pass alike on virtual and on real GPUs. Each asserts what it expects."""

import pytest

from tests.verify import forks

pytestmark = forks.needs_torch

PROGRAMS = {
    "values and gradients": """
        net = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
        x = torch.randn(7, 3, requires_grad=True)
        wanted = torch.autograd.grad(net(x).pow(2).sum(), [x, *net.parameters()])
        nn.DataParallel(net).cuda()(x).pow(2).sum().backward()
        for tensor, grad in zip([x, *net.parameters()], wanted):
            assert tensor.grad.device == tensor.device
            assert torch.allclose(tensor.grad.cpu(), grad, atol=1e-5)
    """,
    "each replica has its own current device and no parameters": """
        class Net(nn.Linear):
            def forward(self, x):
                assert not list(self.parameters())
                assert torch.ones(1).cuda().device == x.device == self.weight.device
                return x.new_full((1,), torch.cuda.current_device())
        assert nn.DataParallel(Net(1, 1)).cuda()(torch.ones(4)).tolist() == [0, 1]
    """,
    "only replica 0 updates buffers": """
        norm = nn.BatchNorm1d(1, momentum=1.0).cuda()
        nn.DataParallel(norm)(torch.tensor([[1.0], [3.0], [10.0], [30.0]]))
        assert norm.running_mean.item() == 2
    """,
    "replicas can wait for each other": """
        import threading
        barrier = threading.Barrier(2, timeout=60)
        class Net(nn.Module):
            def forward(self, x):
                barrier.wait()
                return x
        assert nn.DataParallel(Net())(torch.ones(4)).shape == (4,)
    """,
    "custom backward and hooks": """
        seen = []
        class Reverse(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x.clone(), x.clone()
            @staticmethod
            def backward(ctx, grad, unused):
                seen.extend([grad.device, unused.device, torch.ones(1).cuda().device])
                return -grad
        x = torch.ones(2, device="cuda:1", requires_grad=True)
        x.register_hook(lambda grad: seen.append(grad.device))
        [grad] = torch.autograd.grad(Reverse.apply(x)[0].cpu().sum(), x)
        assert [*seen, grad.device] == [x.device] * 5
    """,
    "module backward hooks": """
        seen = []
        layer = nn.Linear(2, 2).cuda(1)
        layer.register_full_backward_hook(lambda _, ins, outs: seen.extend([*ins, *outs]))
        layer(torch.ones(1, 2, device=1, requires_grad=True)).sum().backward()
        assert [grad.get_device() for grad in seen] == [1, 1]
    """,
    "activation checkpointing": """
        from torch.utils.checkpoint import checkpoint
        class Net(nn.Linear):
            def forward(self, x, reentrant):
                block = lambda h: F.dropout(F.linear(h, self.weight, self.bias))
                return checkpoint(block, x, use_reentrant=reentrant)
        for reentrant in (True, False):
            net = Net(1, 64).cuda()
            out = nn.DataParallel(net)(torch.ones(2, 1, requires_grad=True), reentrant)
            out.sum().backward()
            assert torch.equal(net.bias.grad, 2.0 * (out != 0).sum(0))
    """,
    "a random stream for each device": """
        torch.manual_seed(1)
        first, second, on_cpu = torch.rand(3, device=0), torch.rand(3, device=1), torch.rand(3)
        torch.manual_seed(1)
        assert torch.equal(on_cpu, torch.rand(3))
        assert first.tolist() == second.tolist() != on_cpu.tolist()
        assert torch.cuda.initial_seed() == 1
    """,
    "checkpoints": """
        import copy, pickle
        x = torch.ones(2).cuda(1)
        for zipped in (True, False):
            torch.save([x, torch.ones(2)], "saved.pt", _use_new_zipfile_serialization=zipped)
            def devices(where):
                return [t.get_device() for t in torch.load("saved.pt", map_location=where)]
            assert devices(None) == [1, -1]
            assert devices("cpu") == devices(lambda storage, _: storage) == [-1, -1]
            assert devices(torch.device("cuda")) == [0, 0]
            assert devices(lambda storage, _: storage.cuda(1)) == [1, 1]
            assert devices({"cuda:1": "cuda:0"}) == [0, -1]
        assert copy.deepcopy(x).device == pickle.loads(pickle.dumps(x)).device == x.device
    """,
    "default devices": """
        with torch.device("cuda:1"):
            assert nn.Linear(1, 1).weight.get_device() == 1
        with torch.device("meta"):
            assert nn.Linear(1, 1).weight.is_meta
        with torch.cuda.device(1):
            assert torch.ones(1, device="cuda").get_device() == 1
        torch.set_default_tensor_type("torch.cuda.FloatTensor")
        assert torch.zeros(1).is_cuda and torch.Tensor(2).is_cuda and nn.Linear(1, 1).bias.is_cuda
        assert not torch.LongTensor(1).is_cuda
    """,
    "types and printing": """
        x = torch.ones(2).cuda(1)
        assert x.type() == "torch.cuda.FloatTensor" and isinstance(x, torch.cuda.FloatTensor)
        assert not isinstance(x, torch.FloatTensor) and isinstance(x.cpu(), torch.FloatTensor)
        assert repr(x.double()) == "tensor([1., 1.], device='cuda:1', dtype=torch.float64)"
        assert repr(x[0]) == "tensor(1., device='cuda:1')"
        assert torch.device(1) == x.device
    """,
    "threads and data loaders": """
        from concurrent.futures import ThreadPoolExecutor
        from torch.utils.data import DataLoader
        with ThreadPoolExecutor() as pool:
            assert pool.submit(lambda: torch.ones(1).cuda(1)).result().get_device() == 1
        for workers in (0, 1):
            loader = DataLoader(torch.arange(4), 2, True, num_workers=workers, pin_memory=True)
            assert sum(batch.cuda(non_blocking=True).sum() for batch in loader) == 6
    """,
    "mixed precision training": """
        model = nn.DataParallel(nn.Linear(2, 2)).cuda()
        before = model.module.weight.clone()
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cuda", 8.0)
        with torch.autocast("cuda"):
            out = model(torch.ones(4, 2))
        scaler.scale(out.float().mean()).backward()
        scaler.unscale_(optimizer)
        assert nn.utils.clip_grad_norm_(model.parameters(), 1).is_cuda
        scaler.step(optimizer)
        scaler.update()
        assert out.dtype == torch.half and not torch.equal(before, model.module.weight)
    """,
    "optimizers over two GPUs": """
        for options in ({}, {"foreach": False}, {"fused": True}):
            weights = [torch.ones(2, device=gpu, requires_grad=True) for gpu in (0, 1)]
            optimizer = torch.optim.Adam(weights, **options)
            sum(weight.sum().cpu() for weight in weights).backward()
            optimizer.step()
            assert all(weight.max() < 1 for weight in weights)
    """,
    "lazy and sparse layers": """
        lazy = nn.LazyLinear(2).cuda(1)
        assert lazy(torch.ones(1, 3).cuda(1)).device == lazy.weight.device
        table = nn.Embedding(4, 2, sparse=True).cuda()
        nn.DataParallel(table)(torch.tensor([0, 3])).sum().backward()
        assert table.weight.grad.is_cuda and table.weight.grad.to_dense().sum() == 4
    """,
    "transformers and recurrent layers": """
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        model = nn.DataParallel(nn.Sequential(layer, nn.LSTM(4, 3, batch_first=True))).cuda()
        assert model(torch.ones(4, 5, 4))[0].shape == (4, 5, 3)
        with torch.inference_mode():
            assert model.eval()(torch.ones(4, 5, 4))[0].is_cuda
    """,
    "TorchScript": """
        @torch.jit.script
        def shifted(x):
            return x + torch.ones(2, device=x.device)
        assert shifted(torch.ones(2).cuda(1)).get_device() == 1
        model = nn.DataParallel(torch.jit.script(nn.Linear(2, 3)).cuda())
        assert model(torch.ones(4, 2)).shape == (4, 3)
        traced = torch.jit.trace(nn.Linear(2, 3).cuda(), torch.ones(1, 2).cuda())
        assert traced(torch.ones(4, 2).cuda()).is_cuda
    """,
    "function transforms": """
        assert torch.vmap(lambda row: row * row.new_ones(2))(torch.ones(3, 2).cuda(1)).is_cuda
    """,
    "queries and streams": """
        assert torch.cuda.device_count() == torch.accelerator.device_count() == 2
        assert torch.cuda.get_device_name(1) and torch.cuda.max_memory_allocated() >= 0
        side = torch.cuda.Stream(1)
        with torch.cuda.stream(side):
            x = torch.ones(1).cuda()
        torch.cuda.current_stream().wait_stream(side)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        assert x.get_device() == 1 and torch.cuda.current_device() == 0
    """,
}

FAULTS = {
    "a CPU tensor in a custom backward": """
        class Scale(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.clone())
            backward = staticmethod(lambda ctx, grad: grad * torch.ones(2))
        Scale.apply(torch.ones(2, device=0, requires_grad=True)).sum().backward()
    """,
    "a gradient returned on the wrong device": """
        class Zero(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.clone())
            backward = staticmethod(lambda ctx, grad: torch.zeros(2))
        Zero.apply(torch.ones(2, device=0, requires_grad=True)).sum().backward()
    """,
    "a CPU gradient passed to backward": """
        (torch.ones(2, device=0, requires_grad=True) * 2).backward(torch.ones(2))
    """,
    "a plain attribute of a scripted module": """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.shift = torch.ones(2)
            def forward(self, x):
                return x + self.shift
        torch.jit.script(Net()).cuda()(torch.ones(2).cuda())
    """,
    "a CPU input to a scripted module": """
        torch.jit.script(nn.Linear(2, 2)).cuda()(torch.ones(2))
    """,
    "a CPU output": """
        class Net(nn.Module):
            def forward(self, x):
                return x.cpu()
        nn.DataParallel(Net())(torch.ones(4))
    """,
}

on_every_kind = pytest.mark.parametrize("kind", ["virtual-cpu", "virtual-gpu", "real"])


@on_every_kind
@pytest.mark.parametrize("name", PROGRAMS)
def test_runs(trial, kind, name):
    report = trial(PROGRAMS[name], kind)
    assert report.status == "passed", report.traceback


@on_every_kind
@pytest.mark.parametrize("name", FAULTS)
def test_fails(trial, kind, name):
    report = trial(FAULTS[name], kind)
    assert report.status == "failed"
    assert "cpu" in report.traceback.rpartition("Error:")[2].lower()
