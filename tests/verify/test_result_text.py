"""Printed lines and written files: which differences count, and which are noise."""

import pickle
import random
from dataclasses import replace

import pytest

from dpfix.verify.records import Sketch
from dpfix.verify.results import Results, TextLine, WrittenFile
from dpfix.verify.verdict.results.comparison import compare_results
from dpfix.verify.verdict.results.lines import Leeway

LEEWAY = Leeway(5e-4, 2, is_complete=True)


def lines(text):
    """A line that starts with # is set-up."""
    return [TextLine(line.lstrip("#"), line.startswith("#")) for line in text.split("\n")]


def printing(*ranks):
    return Results(printed=[lines(text) for text in ranks])


def leaving(files, setup=None):
    read = {
        name: WrittenFile(values=held) if isinstance(held, dict) else WrittenFile(lines(held))
        for name, held in files.items()
    }
    return Results(left={name: f"/p/{name}" for name in files}, files=read, setup=setup or {})


def difference(whole, split, again=None, leeway=LEEWAY):
    first = compare_results(whole, again or whole, split, leeway, "/p").first
    return first and first.text


@pytest.mark.parametrize(
    ("original", "again", "ranks"),
    [
        ("loss 0.69314718", None, "loss 0.69314724"),
        ("loss 0.6931", None, "loss 0.6932"),
        ("acc 0.5 in 0m 3s", "acc 0.5 in 61m 14s", "acc 0.5 in 1m 2s"),
        ("took 0.0, acc 0.5", "took 3671.3, acc 0.5", "took 0.4, acc 0.5"),
        ("Tot: 12ms | Acc 0.5", "Tot: 1h1m | Acc 0.5", "Tot: 1s20ms | Acc 0.5"),
        ("2031-01-02 09:30:00,1 INFO acc 0.5", None, "2031-01-03 10:31:07,88 INFO acc 0.5"),
        ("run calm-sky-a1f: acc 0.5", "run red-sea-77b: acc 0.5", "run old-oak-9: acc 0.5"),
        ("runs/09-33-01 acc 0.5", "runs/10-56-01 acc 0.5", "runs/09-34-20 acc 0.5"),
        ("\r 50%|#  | 1/2 [00:01<00:01, 1.5it/s, loss=3]", None, "\r1/2 [00:09<?, ?it/s]"),
        ("\r1/2 [00:01<00:01, 1.5it/s]acc 0.5", None, "acc 0.5"),
        ("[train.py:40] acc 0.5", None, "[train.py:44] acc 0.5"),
        ("tensor(0.5, device='cuda:0', grad_fn=<Mean>)", None, "tensor(0.5, grad_fn=<Gather>)"),
        ("wandb: rate ▁█▇", None, "wandb: rate ▁▂█"),
        ("acc 0.5", None, "rank 0 is connected\n[rank 0] acc 0.5"),
        ("done on 1 GPUs", None, "done on 2 GPUs"),
        ("#batch 8, 1 GPU\n#shuffled\nacc 0.5", None, "#batch 4, 2 GPU\n#sharded\nacc 0.5"),
        ("#25 batches", None, "#13 batches"),
    ],
)
def test_noise_is_no_difference(original, again, ranks):
    assert difference(printing(original), printing(ranks), again and printing(again)) is None


@pytest.mark.parametrize(
    ("original", "ranks", "expected"),
    [
        ("acc 0.5", "acc 0.4", 'prints "acc 0.4" in place of "acc 0.5"'),
        ("correct 1 of 9", "correct 2 of 9", "in place of"),
        ("9001/10000", "9002/10000", "in place of"),
        ("max 0.9 min 0.1", "max 0.8 min 0.1", "in place of"),
        ("loss 0.5", "loss nan", 'prints "loss nan" in place of "loss 0.5"'),
        ("sample 3: cat", "sample 3: dog", "in place of"),
        ("cat\ndog", "dog\ncat", "in place of"),
        ("loss 1\nacc 0.5", "loss 1", 'does not print "acc 0.5"'),
        ("best 0.5", "best 0.5\nbest 0.6", 'also prints "best 0.6"'),
        ("#mean of the data 0.31", "#mean of the data 0.27", "in place of"),
    ],
)
def test_a_result_that_differs_is_quoted(original, ranks, expected):
    assert expected in difference(printing(original), printing(ranks))


def test_a_time_in_a_line_does_not_excuse_its_other_numbers():
    runs = [printing(f"took {t}, acc {a}") for t, a in [(0.1, 0.5), (0.3, 0.25), (3671.4, 0.5)]]
    assert "acc 0.25" in difference(*runs)


def test_each_rank_may_print_for_its_own_samples():
    whole = printing("id 0: 0.5\nid 1: 0.7\nid 2: 0.9")
    assert difference(whole, printing("id 0: 0.5\nid 2: 0.9", "id 1: 0.7")) is None
    assert difference(whole, printing("id 0: 0.5\nid 2: 0.9", "id 0: 0.5"))


def test_runs_that_stop_apart_are_compared_as_far_as_both_go():
    short = Leeway(5e-4, 2, is_complete=False)
    assert difference(printing("a 1\na 2\nend"), printing("a 1"), leeway=short) is None
    assert difference(printing("a 1\na 2"), printing("a 7"), leeway=short)


@pytest.mark.parametrize(
    ("original", "ranks", "expected"),
    [
        ({"best.txt": ""}, {}, "does not leave best.txt"),
        ({}, {"rank1.log": ""}, "also leaves rank1.log"),
        ({"e1_0.50.txt": ""}, {"e1_0.25.txt": ""}, "leaves e1_0.25.txt in place of e1_0.50.txt"),
        ({"p.csv": "0,1\n1,0"}, {"p.csv": "0,1"}, 'leaves another p.csv: it lacks "1,0"'),
        ({"m.pt": {"fc.w": "1"}}, {"m.pt": {"module.fc.w": "1"}}, "fc.w is named module.fc.w"),
        (
            {"m.pt": {"best": Sketch((), [0.5])}},
            {"m.pt": {"best": Sketch((), [0.25])}},
            "leaves another m.pt: best is 0.25, not 0.5",
        ),
    ],
)
def test_a_file_that_differs_is_named(original, ranks, expected):
    assert expected in difference(leaving(original), leaving(ranks))


def test_each_rank_may_keep_a_log_of_its_own():
    whole = leaving({"rank0.log": "acc 0.5"})
    assert difference(whole, leaving({"rank0.log": "acc 0.5", "rank1.log": ""})) is None
    assert difference(whole, leaving({"rank0.log": "", "rank1.log": "acc 0.5"}))


def test_a_file_with_a_generated_name_is_still_compared():
    whole, again = leaving({"runs/a9f3/log": "acc 0.5"}), leaving({"runs/17bc/log": "acc 0.5"})
    assert difference(whole, leaving({"runs/e2e2/log": "acc 0.5"}), again) is None
    assert "acc 0.2" in difference(whole, leaving({"runs/e2e2/log": "acc 0.2"}), again)


def test_what_replaces_the_set_up_of_a_file_is_a_result():
    setup = {"status": b"busy"}
    assert difference(leaving({"status": "done"}, setup), leaving({"status": "busy"}, setup))
    assert difference(leaving({"status": "busy"}, setup), leaving({"status": ""}))


def test_saved_options_may_name_the_gpus():
    def saved(gpus, mode):
        return leaving({"m.pt": {"args.batch": Sketch((), [8 / gpus]), "distributed": mode}})

    assert difference(saved(1, "no"), saved(2, "yes")) is None


def compared(whole, split, again=None, leeway=LEEWAY):
    return compare_results(whole, again or whole, split, leeway, "/p")


def scalars(**held):
    values = {k: repr(v) if isinstance(v, str) else Sketch((), [v]) for k, v in held.items()}
    return leaving({"m.pt": values})


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def pickled(torch, tmp_path):
    from dpfix.verify.child.results.reading import read_file

    def run(value):
        (tmp_path / "m.pt").write_bytes(pickle.dumps(value))
        return Results(left={"m.pt": "/p/m.pt"}, files={"m.pt": read_file(str(tmp_path / "m.pt"))})

    return run


def nested(value, depth=50):
    return nested([value], depth - 1) if depth else value


@pytest.mark.parametrize(
    "hide", [nested, lambda word: ["a"] * 200_000 + [word], lambda word: bytes(100) + word.encode()]
)
def test_what_is_too_large_to_read_must_have_the_same_bytes(pickled, hide):
    whole = pickled(hide("cat"))
    assert compared(whole, pickled(hide("cat"))).is_clean
    found = compared(whole, pickled(hide("dog")))
    assert found.unreadable and not found.first


def test_a_time_does_not_excuse_what_is_cut_off(pickled):
    runs = [pickled([time, nested(word)]) for time, word in enumerate(["cat", "dog", "cat"])]
    assert compared(*runs).unreadable


def test_a_file_that_is_cut_off_elsewhere_lacks_nothing(pickled, monkeypatch):
    monkeypatch.setattr("dpfix.verify.child.results.flattening._MOST_LEAVES", 1)
    found = compared(pickled({"a": 1, "b": 2}), pickled({"b": 2, "a": 1}))
    assert found.unreadable and not found.first


def test_an_object_that_holds_itself_is_read_whole(pickled):
    def saved(score):
        error = KeyError(score)
        error.owner = error
        return pickled(error)

    assert compared(saved(0.5), saved(0.5000001)).is_clean


@pytest.mark.parametrize(
    "hold", [lambda n: bytearray([n]), lambda n: n * 1j, lambda n: {KeyError(): n, KeyError(): 0}]
)
def test_no_value_is_dropped(pickled, hold):
    assert difference(pickled(hold(1)), pickled(hold(2)))


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([scalars(acc=n, epoch=1) for n in (0.1, 0.2, 0.3)], "acc in m.pt"),
        ([leaving({"p.csv": f"7,{n}"}) for n in (1, 2, 3)], 'part of "7,1" in p.csv'),
        ([leaving({"p": f"it is a {w}"}) for w in "xyz"], 'part of "it is a x" in p'),
        ([leaving({f"acc{n}": ""}) for n in (1, 2, 3)], "the name of acc1"),
        ([printing(f"it is a {w}") for w in "xyz"], 'part of "it is a x"'),
        ([printing(f"#mean {n}") for n in (1, 5, 9)], 'part of "mean 1"'),
    ],
)
def test_what_the_original_does_not_repeat_is_named(runs, expected):
    found = compared(*runs)
    assert (found.first, found.varying) == (None, [expected])


NEW_KEYS = replace(LEEWAY, has_new_keys=True)
MOMENTS = [leaving({"m.pt": {"state.0.exp_avg": Sketch((1,), [n])}}) for n in (1, 2)]


@pytest.mark.parametrize(
    ("whole", "split", "leeway", "expected"),
    [
        (printing("#mean 0.31"), printing("#mean 0.27"), NEW_KEYS, '"mean 0.31"'),
        (printing("#processed 70"), printing("#processed 9"), LEEWAY, '"processed 70"'),
        (printing("#mean 0.31"), printing("#mean nan"), LEEWAY, '"mean 0.31"'),
        (scalars(a=1, best=2), scalars(a=1), NEW_KEYS, "best"),
        (scalars(a=1), scalars(a=1, best=2), LEEWAY, "best"),
        (scalars(**{"args.seen": 9}), scalars(**{"args.seen": 2}), LEEWAY, "args.seen"),
        (scalars(n_gpu=1), scalars(n_gpu=2), LEEWAY, "n_gpu"),
        (scalars(local_rank=-1), scalars(local_rank=0), LEEWAY, "local_rank"),
        (scalars(device="cuda"), scalars(device="cuda:0"), LEEWAY, "device"),
        (scalars(batch_per_gpu=8), scalars(batch_per_gpu=4), LEEWAY, "batch_per_gpu"),
        (*MOMENTS, LEEWAY, "state.*.exp_avg"),
        (scalars(a=1), scalars(a=2), replace(LEEWAY, is_complete=False), "m.pt"),
    ],
)
def test_a_difference_that_is_excused_is_named(whole, split, leeway, expected):
    found = compared(whole, split, leeway=leeway)
    assert found.first is None and expected in found.warnings[0]
    assert compared(whole, whole, leeway=replace(leeway, is_complete=True)).is_clean


@pytest.mark.parametrize(
    ("key", "old", "new"),
    [("correct_on_gpu", 8, 4), ("device_class", "cat", "dog"), ("median_rank", 3, 17)],
)
def test_a_result_may_have_a_name_like_a_setting(key, old, new):
    assert key in difference(scalars(**{key: old}), scalars(**{key: new}))


@pytest.mark.parametrize("length", [16, 5056])
def test_labels_are_no_random_state(pickled, torch, length):
    assert difference(*(pickled(torch.full([length], n, dtype=torch.uint8)) for n in (0, 1)))


def test_random_states_are_named(pickled, torch):
    numpy = pytest.importorskip("numpy")

    def saved(seed):
        states = {
            "a": torch.Generator().manual_seed(seed).get_state(),
            "b": random.Random(seed).getstate(),
            "c": numpy.random.RandomState(seed).get_state(),
            "d": numpy.random.default_rng(seed).bit_generator.state,
        }
        return pickled(states)

    found = compared(saved(0), saved(1))
    assert (found.first, found.warnings) == (
        None,
        ["not compared in m.pt, as random states: a, b, c, d"],
    )
