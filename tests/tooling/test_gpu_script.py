"""The script that runs everything on a GPU keeps going, and keeps what it has, whatever fails."""

import subprocess
import sys
from pathlib import Path

from scripts import on_gpu
from scripts.on_gpu import Step


def python(code):
    return [sys.executable, "-c", code]


def test_a_failed_or_missing_command_does_not_stop_the_rest(tmp_path):
    steps = [
        Step("first", 1, {"a": python("print('lost'); exit(3)"), "b": ["no-such-program"]}),
        Step("second", 1, {"c": python("print('found')")}),
    ]
    assert not on_gpu.run(steps, tmp_path, seconds=600)
    outcomes = [
        line.split(" s  ")[1] for line in (tmp_path / "summary.txt").read_text().splitlines()
    ]
    assert outcomes == [
        "first a: FAILED with status 3",
        "first b: FAILED with status 127",
        "second c: passed",
    ]
    assert "a | lost" in (tmp_path / "first.txt").read_text()
    assert (tmp_path / "second.txt").read_text() == "c | found\n"


def test_a_skipped_test_counts_as_not_run(tmp_path):
    tests = tmp_path / "test_two.py"
    tests.write_text(
        "import pytest\ndef test_a(): pytest.skip('full')\ndef test_b(): assert True\n"
    )
    steps = [Step("tests", 1, {"a": [sys.executable, "-m", "pytest", "-v", tests]})]
    assert not on_gpu.run(steps, tmp_path, seconds=600)
    assert "1 skipped, and so not run" in (tmp_path / "summary.txt").read_text()


def test_the_huge_arrays_have_the_card_to_themselves():
    steps = [step.commands.values() for step in on_gpu.steps(Path()) if step.name == "tests"]
    shards, (alone,) = steps
    assert (on_gpu.ROOT / on_gpu.HUGE).exists() and on_gpu.HUGE in alone
    assert all(f"--ignore={on_gpu.HUGE}" in command for command in shards)


def test_a_command_that_hangs_is_ended(tmp_path):
    steps = [Step("stuck", 0, {"a": python("import signal; signal.pause()")})]
    assert not on_gpu.run(steps, tmp_path, seconds=600)
    assert "stuck a: out of time" in (tmp_path / "summary.txt").read_text()


def test_the_steps_share_the_time_and_write_at_most_eight_files():
    steps = on_gpu.steps(Path("results"))
    deadlines = [step.until for step in steps]
    assert deadlines == sorted(deadlines) and deadlines[-1] == 1
    assert (
        len({*(step.name for step in steps), "summary.txt", "benchmarks.json", "benchmarks.png"})
        <= 8
    )


def test_shards_run_each_selected_test_once(tmp_path):
    tests = tmp_path / "test_five.py"
    tests.write_text("".join(f"def test_{name}(): print('ran {name}')\n" for name in "abcde"))
    pytest = [
        sys.executable,
        "-m",
        "pytest",
        "-s",
        "-p",
        "scripts.shard",
        "-k",
        "not test_b",
        tests,
    ]
    outputs = [
        subprocess.check_output([*pytest, f"--shard={index}/2"], cwd=on_gpu.ROOT, text=True)
        for index in (0, 1)
    ]
    ran = [[name for name in "abcde" if f"ran {name}" in output] for output in outputs]
    assert ran == [["a", "d"], ["c", "e"]]
