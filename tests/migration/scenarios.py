"""Runs as three ranks beside a whole helper. Each scenario is one test of `test_helper.py`."""

import copy
import io
import json
import os
import random
import sqlite3
import sys
import time
import traceback
from contextlib import redirect_stderr
from pathlib import Path

import multi_gpu
import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

multi_gpu.start()
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)


class Model(nn.Module):
    def __init__(self, forward=None, **layers):
        super().__init__()
        self.steps = forward or (lambda self, x: self.b(self.a(x).tanh()))
        for name, layer in {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4), **layers}.items():
            setattr(self, name, layer)

    def forward(self, *args, **kwargs):
        return self.steps(self, *args, **kwargs)


def rows(count=7, *shape):
    return torch.randn(count, *shape or (4,), device="cuda")


def backward(call, model):
    call(model)(rows()).square().sum().backward()


def same(model, train=backward, split=multi_gpu.try_split):
    """Holds gradients, state and result to an undivided run's. Gives the rows that `a` last saw."""
    outcomes, seen = [], []
    for call in (lambda function: function, split):
        own = copy.deepcopy(model).cuda()
        own.a.register_forward_pre_hook(lambda _, given: seen.append(given[0].shape))
        torch.manual_seed(1)
        result = train(call, own)
        gradients = [w.grad if w.grad is None else w.grad.to_dense() for w in own.parameters()]
        outcomes.append([result, gradients, own.state_dict(), torch.rand(1, device="cuda")])
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-5)
    return seen[-1][0]


def everyones(value):
    found = [None] * multi_gpu.WORLD_SIZE
    torch.distributed.all_gather_object(found, value)
    return found


@scenario
def a_plain_model_gets_its_share():
    assert everyones(same(Model(), split=multi_gpu.split)) == [3, 2, 2]


@scenario
def one_sample_is_no_batch():
    def train(call, model):
        return call(model)(torch.randn(4, device="cuda"))

    assert same(Model(), train, multi_gpu.split) == same(Model(), train) == 4


@scenario
def backward_passes_in_any_order():
    def train(call, model):
        first, second = call(model)(rows()), call(model)(rows())
        call(model)(rows())
        first.sum().backward(retain_graph=True)
        (first @ second.T).sum().backward()

    assert same(Model(), train) < 7


@scenario
def an_unused_weight_has_no_gradient():
    assert same(Model(unused=nn.Linear(2, 2))) < 7


@scenario
def weights_that_are_frozen_in_turn_or_moved_and_back():
    def train(call, model):
        for frozen in (model.a, model.b):
            frozen.requires_grad_(False)
            backward(call, model)
            frozen.requires_grad_(True)
        backward(call, model)
        backward(call, model.cpu().double().float().cuda())

    assert same(Model(), train) < 7


@scenario
def a_gradient_penalty():
    def train(call, model):
        x = rows().requires_grad_()
        (slope,) = multi_gpu.grad(call(model)(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
        return slope

    assert same(Model(lambda m, x: m.a(x).tanh()), train) < 7


@scenario
def the_gradient_of_a_weight_as_a_value():
    def train(call, model):
        loss = call(model)(rows()).square().sum()
        (slope,) = multi_gpu.grad(loss, model.b.weight, create_graph=True)
        (loss * slope.norm()).backward()

    assert same(Model(), train) < 7


@scenario
def checkpoints_of_both_kinds():
    for reentrant in (True, False):

        def forward(m, x, reentrant=reentrant):
            return checkpoint(m.b, m.a(x), use_reentrant=reentrant)

        assert same(Model(forward)) < 7


@scenario
def batch_norm_has_the_whole_batch():
    norm = nn.BatchNorm1d(4)
    assert same(Model(lambda m, x: m.norm(m.a(x)) * m.b(x), norm=norm), split=multi_gpu.split) < 7

    def forward(m, x):
        return checkpoint(lambda h: m.b(m.norm(h)), m.a(x), use_reentrant=False)

    assert same(Model(forward, norm=norm)) < 7


@scenario
def what_combines_samples_is_split_only_within():
    combinations = [
        lambda m, x: m.a(x).mean(),
        lambda m, x: m.b(m.a(x) - x.mean(0)),
        lambda m, x: m.a(x) / len(x),
        lambda m, x: m.a(x) + torch.arange(len(x), device=x.device)[:, None],
        lambda m, x: m.a(x) + torch.randn(x.shape).to(x.device),
        lambda m, x: m.a(x)[torch.tensor([6, 5, 4, 3, 2, 1, 0])],
    ]
    assert all(same(Model(forward)) < 7 for forward in combinations)


@scenario
def dropout_hides_no_mixing():
    def forward(m, x):
        return m.drop(m.a(x) + (x.roll(1, 0) if m.training else 0))

    assert same(Model(forward, drop=nn.Dropout())) < 7


@scenario
def a_head_that_starts_at_zero_hides_no_mixing():
    model = Model(lambda m, x: m.b(m.a(x) * x.std(0)))
    nn.init.zeros_(model.b.weight)
    same(model)


@scenario
def state_from_the_samples():
    def forward(m, x):
        m.centre.lerp_(x.mean(0), 0.5)
        return m.a(x)

    model = Model(forward)
    model.register_buffer("centre", torch.zeros(4))
    assert same(model) < 7


@scenario
def an_argument_that_is_changed():
    def forward(m, batch):
        batch["hidden"] = m.a(batch["x"])
        return m.b(batch["hidden"])

    def train(call, model):
        call(model)(batch := {"x": rows()})
        return batch

    assert same(Model(forward), train) < 7


@scenario
def a_hook_sees_all_rows():
    def train(call, model):
        kept = []
        model.b.register_forward_hook(lambda layer, given, result: kept.append(result))
        backward(call, model)
        return kept

    assert same(Model(), train) < 7


@scenario
def a_weight_outside_the_model():
    def train(call, model):
        scale = torch.ones(4, device="cuda", requires_grad=True)
        model.steps = lambda m, x: m.a(x) * scale
        backward(call, model)
        return scale.grad

    assert same(Model(), train) < 7


@scenario
def a_width_that_differs_only_in_a_later_batch():
    def train(call, model):
        for last in (4, 4, 2):
            lengths = torch.tensor([4, 4, 4, 4, 4, last, last], device="cuda")
            call(model)(rows(), lengths).sum().backward()

    assert same(Model(lambda m, x, lengths: m.a(x)[:, : lengths.max()]), train) < 7


@scenario
def time_major_with_state():
    def train(call, model):
        out, state = call(model)(rows(5, 7, 4), rows(1, 7, 4))
        (out.square().sum() + state.sum()).backward()
        return state

    def forward(m, x, state):
        assert m.rnn.hidden_size == 4
        return m.rnn(m.a(x), state)

    assert same(Model(forward, rnn=nn.GRU(4, 4)), train) == 5


@scenario
def sparse_gradients():
    def train(call, model):
        call(model)(torch.arange(7, device="cuda")).sum().backward()

    table = nn.Embedding(7, 4, sparse=True)
    assert same(Model(lambda m, x: m.a(m.table(x)), table=table), train) < 7


@scenario
def a_method_splits_its_layers():
    class Coder(Model):
        def loss(self, x):
            return self.a(x).square().mean()

    assert same(Coder(), lambda call, model: call(model.loss)(rows()).backward()) < 7


@scenario
def the_hook_that_transformers_adds_for_checkpointing():
    def make_inputs_require_grads(layer, given, result):
        result.requires_grad_(True)

    model = Model()
    model.a.register_forward_hook(make_inputs_require_grads)
    assert same(model) < 7


@scenario
def mixed_precision():
    def train(call, model):
        with torch.autocast("cuda", torch.bfloat16):
            return call(model)(rows()).detach()

    assert same(Model(), train) < 7


@scenario
def each_rank_has_its_own_noise_whatever_the_seed():
    model = nn.Sequential(nn.Linear(4, 64), nn.Dropout()).cuda()
    for split in (multi_gpu.split, multi_gpu.try_split):
        torch.manual_seed(0)
        masks = torch.cat([split(model)(rows(6)) == 0 for _ in range(2)])
        assert len(masks.unique(dim=0)) == 12
        assert len(set(everyones(torch.rand(1, device="cuda").item()))) == 1


@scenario
def the_ranks_start_alike():
    draws = random.random(), np.random.rand(), torch.rand(1).item(), hash("word")
    assert len(set(everyones(draws))) == 1


@scenario
def different_batches_stop_the_program():
    try:
        multi_gpu.split(Model().cuda())(rows() + multi_gpu.RANK)
    except SystemExit as error:
        assert "the ranks have different batches" in str(error)
    else:
        raise AssertionError("it went on")


@scenario
def an_effect_happens_once_and_gives_all_its_result_or_error():
    assert multi_gpu.on_main(os.system)("echo once >> shell.txt") == 0
    assert Path("shell.txt").read_text() == "once\n"
    multi_gpu.on_main(os.mkdir)("folder")
    try:
        multi_gpu.on_main(os.mkdir)("folder")
    except FileExistsError:
        return
    raise AssertionError("the error was lost")


@scenario
def an_open_file_is_real_and_is_read_only_once_written():
    with multi_gpu.opener(open)("list.json", "w") as file:
        time.sleep(0.3 * (multi_gpu.RANK == 0))
        json.dump([1], file)
    assert Path("list.json").read_text() == "[1]"
    with multi_gpu.opener(Path("list.json").open)("r+") as file:
        items = [*json.load(file), 2]
        file.seek(0)
        json.dump(items, file)
    assert Path("list.json").read_text() == "[1, 2]"


@scenario
def a_database_gets_each_row_once():
    for total in (1, 2):
        with multi_gpu.opener(sqlite3.connect, "r+")("log.db") as database:
            database.execute("create table if not exists log (epoch)")
            database.execute("insert into log values (1)")
            assert len(database.execute("select * from log").fetchall()) == total


@scenario
def a_missed_write_stops_the_other_ranks():
    try:
        Path("missed.txt").write_text("once")
    except RuntimeError as error:
        assert multi_gpu.RANK and "every rank would write missed.txt" in str(error)
    else:
        assert multi_gpu.RANK == 0
    with redirect_stderr(io.StringIO()) as said, open("missed.log", "a"):
        assert ("every rank writes missed.log" in said.getvalue()) == bool(multi_gpu.RANK)


@scenario
def a_dashboard_is_rank_0s():
    class Board:
        def __init__(self):
            self.folder, self.points = f"run-{os.getpid()}", []

        def add(self, point):
            self.points.append(point)

    board = multi_gpu.main_only(Board)()
    board.add(1)
    assert len(set(everyones(board.folder))) == 1
    assert everyones(isinstance(board, Board)) == [True, False, False]


@scenario
def unseeded_batches_are_rank_0s():
    def collate(samples):
        return np.random.default_rng().random()

    loader = multi_gpu.same_batches(torch.utils.data.DataLoader(range(4), 2, collate_fn=collate))
    batches = tuple(loader)
    assert len(batches) == len(loader) == 2 and len(set(everyones(batches))) == 1


failures = {}
for function in SCENARIOS:
    try:
        function()
        failure = ""
    except Exception:
        failure = traceback.format_exc()
    failures[function.__name__] = next(filter(None, everyones(failure)), "")
json.dump(failures, sys.stdout)
