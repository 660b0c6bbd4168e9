"""Programs that must pass alike on virtual and on real GPUs. Each asserts what it expects."""

from importlib.metadata import version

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
    "TorchScript under autocast": """
        model = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).cuda())
        for _ in range(4):  # The later calls run an optimized graph.
            with torch.autocast("cuda"):
                out = model(torch.ones(2, 2, 4, device=0, requires_grad=True))
            out.sum().backward()
            assert out.dtype == torch.half
    """,
    "function transforms": """
        assert torch.vmap(lambda row: row * row.new_ones(2))(torch.ones(3, 2).cuda(1)).is_cuda
    """,
    "queries and streams": """
        assert torch.cuda.device_count() == 2
        assert torch.cuda.get_device_name(1) and torch.cuda.max_memory_allocated() >= 0
        side = torch.cuda.Stream(1)
        with torch.cuda.stream(side):
            x = torch.ones(1).cuda()
        torch.cuda.current_stream().wait_stream(side)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        assert x.get_device() == 1 and torch.cuda.current_device() == 0
    """,
    "the current stream and events": """
        side, default = torch.cuda.Stream(), torch.cuda.default_stream()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        with torch.cuda.stream(side):
            assert torch.cuda.current_stream() == side != default
            torch.ones(1).cuda().record_stream(default)
        assert torch.cuda.current_stream() == default
        default.wait_event(side.record_event())
        end.record()
        end.synchronize()
        assert start.elapsed_time(end) >= 0 and isinstance(side, torch.Stream)
        torch.Event("cuda:0").record()
    """,
    "memory calls": """
        torch.ones(1).cuda(1)
        torch.cuda.reset_peak_memory_stats(1)
        torch.cuda.set_per_process_memory_fraction(0.5, 1)
        assert "device ID 1" in torch.cuda.memory_summary(1)
        stats = torch.cuda.memory_stats("cuda:1")
        assert stats["num_ooms"] == 0 and stats["reserved_bytes.all.peak"] >= 0
        free, total = torch.cuda.mem_get_info(1)
        assert 0 < free <= total and isinstance(torch.cuda.memory_snapshot(), list)
        assert torch.cuda.memory_allocated(1) <= torch.cuda.memory_reserved(1)
    """,
    "profiling calls": """
        with torch.cuda.profiler.profile(), torch.cuda.nvtx.range("step"):
            torch.cuda.nvtx.range_push("forward")
            torch.cuda.nvtx.mark("here")
            torch.cuda.nvtx.range_pop()
            torch.cuda.nvtx.range_end(torch.cuda.nvtx.range_start("any thread"))
        with torch.autograd.profiler.emit_nvtx():
            x = torch.ones(2, 2).cuda()
        kinds = torch.profiler.ProfilerActivity
        with torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA]) as profile:
            x @ x
        assert "aten::mm" in profile.key_averages().table(sort_by="cuda_time_total")
        torch.cuda.set_sync_debug_mode("warn")
        assert torch.cuda.get_sync_debug_mode() == 1
    """,
    "torch.accelerator": """
        from torch import accelerator
        assert accelerator.device_count() == 2 and accelerator.current_accelerator().type == "cuda"
        with torch.Stream("cuda:1") as side:
            assert accelerator.current_stream() == side and accelerator.current_device_index() == 1
            side.record_event(torch.Event()).synchronize()
        assert torch.ones(1).to(accelerator.current_accelerator()).get_device() == 0
        accelerator.synchronize()
        accelerator.empty_cache()
        accelerator.reset_peak_memory_stats()
        assert accelerator.max_memory_allocated() >= 0 and accelerator.get_memory_info()[1] > 0
    """,
    "a fork that comes first may use a GPU": """
        from torch.utils.data import DataLoader
        move = lambda rows: torch.tensor(rows).cuda().cpu()
        assert list(DataLoader([3], num_workers=1, collate_fn=move)) == [3]
    """,
    "gradients under autocast": """
        net = nn.Sequential(nn.Conv1d(2, 2, 1), nn.LayerNorm(3), nn.LSTM(3, 3, batch_first=True))
        model, x, grads = nn.DataParallel(net).cuda(), torch.randn(4, 2, 3), []
        for enabled in (False, True):
            with torch.autocast("cuda", enabled=enabled):
                loss = model(x)[0].pow(2).sum()
            grads.append(torch.autograd.grad(loss, net[1].weight)[0])
        assert grads[1].dtype == torch.float32 and not torch.equal(*grads)
        assert torch.allclose(*grads, atol=0.02)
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
    if name == "torch.accelerator" and tuple(map(int, version("torch").split(".")[:2])) < (2, 10):
        pytest.skip("this torch lacks torch.accelerator, or its memory calls")
    report = trial(PROGRAMS[name], kind)
    assert report.status == "passed", report.traceback


@on_every_kind
@pytest.mark.parametrize("name", FAULTS)
def test_fails(trial, kind, name):
    report = trial(FAULTS[name], kind)
    assert report.status == "failed"
    assert "cpu" in report.traceback.rpartition("Error:")[2].lower()
