"""The benchmarks' own logic. Clocks are stand-ins: nothing here depends on a real time."""

import json
import os
import sys
from dataclasses import replace
from itertools import chain, repeat
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import machines, measure, report, workloads
from benchmarks.__main__ import main
from benchmarks.contenders import Contender, contenders
from benchmarks.pair import Noise, Pair, stand_in
from benchmarks.row import Row, random
from tests.support.devices import simulated_gpu

SMALL_FILTER = workloads.Workload("filter", workloads.image("small", (20, 24), 3))


class StoppedCpu(machines.Cpu):
    """Everything takes a millisecond."""

    pause_seconds = 0
    block_seconds = 1e-9

    def elapsed(self, work):
        work()
        return 1e-3

    def ceilings(self):
        return super().ceilings(side=8)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_class_has_rows_and_every_row_a_name_and_a_rival(device):
    selected = workloads.select(device)
    assert {workload.category for workload in selected} == set(workloads.TARGETS[device])
    assert len(set(map(str, selected))) == len(selected)
    for category, row in workloads.layers(device):
        rivals = workloads.TARGETS[device][category].rivals
        assert any(peer.name.startswith(rivals) for peer in contenders(row, device)), row.name
        assert row.problem.products == row.products or row.pooling
        assert row.problem.channels_last == row.last


def test_no_row_is_left_out_of_both_devices():
    selected = [*workloads.layers("cuda"), *workloads.layers("cpu", ["^adapter-dask/"])]
    assert len(selected) == len(workloads.ROWS)


def test_a_run_that_is_cut_short_has_seen_every_class():
    classes, ordered = workloads.TARGETS["cuda"], workloads.interleaved(workloads.select("cuda"))
    assert [workload.category for workload in ordered[: len(classes)]] == list(classes)
    assert set(ordered) == set(workloads.select("cuda"))


@pytest.mark.parametrize("arguments", [["no-such-row"], ["("], ["table", "missing.json"]])
def test_bad_arguments_end_with_a_message(arguments):
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    assert stopped.value.code


def small(row):
    """The same kind of layer with little work."""
    if row.family == "long-sum":
        return replace(row, size=(1000,), taps=969)
    groups = min(row.groups, 3)
    channels, filters = (min(n // row.groups, 5) * groups for n in (row.channels, row.filters))
    size = tuple(min(size, row.taps + 5) for size in row.size)
    changes = {"channels": channels, "filters": filters, "groups": groups, "size": size}
    return replace(row, batch=min(row.batch, 2), **changes)


@pytest.mark.slow
@pytest.mark.parametrize("row", workloads.ROWS, ids=lambda row: f"{row.family}/{row.name}")
def test_every_peer_computes_what_gpuconv_does(row):
    pytest.importorskip("torch")
    pytest.importorskip("cv2")
    row = small(row)
    trial = measure.Trial(StoppedCpu(), row.arrays(random), row.tolerance)
    for contender in contenders(row, "cpu"):
        trial.enter(contender)
    assert not trial.errors


@pytest.mark.parametrize("spoil", [lambda y: y * 1.001, lambda y: y * np.nan, lambda y: y[..., 1:]])
def test_a_wrong_result_is_reported_and_never_timed(spoil):
    row = SMALL_FILTER.row
    trial = measure.Trial(StoppedCpu(), row.arrays(random), row.tolerance)
    trial.enter(Contender("right", row.call))
    trial.enter(Contender("wrong", lambda arrays: lambda: spoil(row.call(arrays)())))
    assert list(trial.errors) == ["wrong"]
    assert list(trial.times(rounds=1, repeated=())) == ["right"]


def measured(pair):
    return measure.measure(workloads.Workload("any", pair), StoppedCpu(), ceilings=None)


def test_a_stand_in_is_timed_beside_scipy():
    pair = stand_in("row", "ndimage.correlate1d", [Noise((9, 8), "u2")], [1, 2], axis=0)
    found = measured(pair)
    assert (found["seconds"], found["peers"], found["shape"]) == (
        1e-3,
        {"scipy.ndimage": 1e-3},
        "9x8",
    )
    assert [c.name for c in pair.contenders("cuda")] == ["gpuconv", "cupyx.scipy.ndimage"]


def test_gpuconv_is_timed_both_as_it_comes_and_tuned():
    class Cpu(StoppedCpu):
        def block(self, calls):
            return {"auto": 3, "tune": 2}[os.environ["GPUCONV_ALGORITHM"]]

    pair = Pair("row", [Noise((5,))], np.copy, {"peer": np.copy})
    found = measure.measure(workloads.Workload("lopsided-filters", pair), Cpu(), ceilings=None)
    assert (found["seconds"], found["tuned"], report.tuned([found], "cpu")) == (3, 2, "1.50x")


def holed(x):
    return np.where(x > 100, np.nan, x)


@pytest.mark.parametrize(
    ("ours", "peer", "reference", "right"),
    [
        (holed, holed, None, True),
        (np.copy, holed, None, False),
        (lambda x: (x, x + 1), lambda x: (x, x), None, False),
        (holed, np.copy, holed, True),
        (np.copy, np.copy, holed, False),
    ],
)
def test_a_pair_is_timed_only_if_it_is_right(ours, peer, reference, right):
    found = measured(Pair("row", [Noise((50,), "u1")], ours, {"peer": peer}, reference=reference))
    assert (found["seconds"], list(found["errors"])[:1]) == (
        (1e-3, []) if right else (None, ["gpuconv"])
    )


@pytest.mark.parametrize(("stalled_blocks", "seconds"), [(0, 1), (2, 1), (99, 2)])
def test_pytorchs_stalled_threads_are_no_win(monkeypatch, stalled_blocks, seconds):
    threads, together = [2], chain([20] * stalled_blocks, repeat(1))
    torch = SimpleNamespace(get_num_threads=lambda: threads[-1], set_num_threads=threads.append)
    monkeypatch.setitem(sys.modules, "torch", torch)
    machine = StoppedCpu()
    machine.block = lambda calls: 2 if threads[-1] == 1 else next(together)
    assert (machine.torch_block([]), threads[-1]) == (seconds, 2)


def test_results_are_saved_as_they_come_and_can_be_shown_again(tmp_path, capsys):
    path = tmp_path / "new" / "cpu.json"

    def interrupted():
        yield SMALL_FILTER
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        measure.run(interrupted(), StoppedCpu(), path, candidates=True)
    (record,) = json.loads(path.read_text())["rows"]
    assert record["seconds"] == record["peers"]["scipy.ndimage"] == 1e-3
    assert record["candidates"][record["algorithm"]]["modelled"] > 0
    assert "direct" in record["candidates"]

    assert main(["table", str(path)]) == main(["chart", str(path)]) == 0
    assert "filter/small" in capsys.readouterr().out
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def record(category, seconds, roofline=1e-9, **peers):
    return {"class": category, "seconds": seconds, "roofline": roofline, "peers": peers}


def test_a_row_is_held_against_its_fastest_rival_only():
    peers = {"scipy.signal.fftconvolve": 6, "scipy.signal.oaconvolve": 4, "opencv": 1}
    assert report.score(record("large-fast", 2, **peers), "cpu") == (2, 1.5)


def test_a_gpu_row_is_asked_for_no_more_than_its_roofline_allows():
    assert report.score(record("depthwise", 5, roofline=1, torch=10), "cuda") == (2, 3)
    assert report.score(record("depthwise", 5, roofline=4.25, torch=10), "cuda") == (2, 2)


def test_the_overall_figure_weighs_classes_equally_and_counts_losses():
    rows = [
        *[record("pooling", 1, torch=16)] * 3,
        record("depthwise", 2, torch=1),
        record("depthwise", 8, torch=1),
        record("adapter-ndimage", 1, scipy=100),
    ]
    mean, classes = report.overall({"device": "cpu", "rows": rows})
    assert (mean.ratio, classes) == (pytest.approx(2), ["depthwise", "pooling"])
    assert mean.target is None  # Two classes say nothing of the goal.


@pytest.mark.slow
def test_the_gpu_side_runs_on_the_simulator(tmp_path, monkeypatch):
    """With PyTorch on the CPU as the rival, and events that always say a millisecond."""
    pytest.importorskip("torch")

    class Rehearsal(machines.Gpu):
        tensor_device = "cpu"
        block_seconds = 1e-9

        def from_tensor(self, tensor):
            return self.place(tensor.numpy())

        def copies(self, nbytes):
            return 2

        def ceilings(self):
            return super().ceilings(side=8)

    rows = [
        Row("dense", "layer", 8, 8, (6, 6), 3, batch=2, dtype="bf16", last=True),
        small(workloads.pool("max", 4, (8, 8), 2, 2, gradient="dx")),
    ]
    with simulated_gpu() as gpu:
        event = SimpleNamespace(record=lambda: None, synchronize=lambda: None)
        monkeypatch.setattr(gpu.cupy.cuda, "Event", lambda: event, raising=False)
        monkeypatch.setattr(gpu.cupy.cuda, "get_elapsed_time", lambda *_: 1.0, raising=False)
        machine = Rehearsal()
        machine.prepare(rows, candidates=True)
        chosen = map(workloads.Workload, ("dense-tensor-last", "pooling"), rows)
        results = measure.run(chosen, machine, tmp_path / "cuda.json", candidates=True)
    for result in results["rows"]:
        assert not result["errors"]
        assert result["seconds"] == 1e-3
        assert len(result["candidates"]) > 1


@pytest.mark.gpu
def test_the_gpu_side_runs(tmp_path):
    pytest.importorskip("torch")
    path = tmp_path / "cuda.json"
    assert main(["tiny-conv", "small-image", "--device=cuda", f"--json={path}"]) == 0
    for result in json.loads(path.read_text())["rows"]:
        assert not result["errors"]
        assert result["peers"]
