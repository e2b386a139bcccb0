"""`python -m gpuconv info` and `check`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpuconv import __main__ as command_line
from gpuconv._cuda import algorithms
from tests.support.devices import GPU, SLOW_SIMULATOR, on, simulated_gpu


def without_a_gpu(*arguments, setting=""):
    return subprocess.run(
        [sys.executable, "-m", "gpuconv", *arguments],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "GPUCONV_DEVICE": setting},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("", "cpu, because there is no usable GPU: "),
        ("cpu", "with GPUCONV_DEVICE=cpu, cpu"),
        ("cuda", "with GPUCONV_DEVICE=cuda, none, because there is no usable GPU: "),
        ("gpu", "with GPUCONV_DEVICE=gpu, none, because the choices are auto, cuda, cpu"),
    ],
)
def test_info_says_why_the_gpu_is_not_used(setting, expected):
    done = without_a_gpu("info", setting=setting)
    assert done.returncode == 0
    assert f"device   {expected}" in done.stdout


def test_info_names_the_card(capsys, monkeypatch):
    monkeypatch.delenv("GPUCONV_DEVICE", raising=False)
    with simulated_gpu(arch="sm_80"):
        assert command_line.main(["info"]) == 0
    output = capsys.readouterr().out
    assert "A100, sm_80" in output
    assert "device   cuda" in output


def test_check_fails_without_a_gpu():
    done = without_a_gpu("check")
    assert done.returncode == 2
    assert "no usable GPU" in done.stderr


def test_a_missing_command_shows_the_usage():
    done = without_a_gpu()
    assert done.returncode == 2
    assert "{info,check}" in done.stderr


@on(SLOW_SIMULATOR, GPU)
def test_check_passes(device, capsys):
    assert command_line.main(["check"]) == 0, capsys.readouterr().out


@pytest.mark.slow
def test_check_reaches_every_algorithm(monkeypatch):
    reached = set()
    monkeypatch.setattr(command_line, "_fault", lambda _, algorithm, __: reached.add(algorithm))
    with simulated_gpu(arch="sm_90"):
        command_line.check()
    assert reached - {""} == set(algorithms.ALGORITHMS)


@pytest.mark.parametrize(
    ("old", "new", "symptom"),
    [
        ("p.epilogue(sum,", "p.epilogue(sum + 1,", "cells differ from the CPU's"),
        ("p.epilogue(sum,", "p.epilogue(undeclared,", "raised"),
    ],
)
def test_check_fails_on_a_planted_fault(old, new, symptom, capsys, monkeypatch):
    from tests.simulator import replacing

    cases = [case for case in command_line._cases() if case[0] == "reproducible"]
    monkeypatch.setattr(command_line, "_cases", lambda: cases)
    monkeypatch.setattr(command_line, "_filter_cases", list)
    with simulated_gpu(mutate=replacing("direct.cu", old, new)):
        assert command_line.main(["check"]) == 1
    assert symptom in capsys.readouterr().out
