"""Make ten minutes on a GPU count: tests, compute-sanitizer, then benchmarks.

    python scripts/on_gpu.py FOLDER

It runs from a bare checkout and needs no network: only CuPy, cuda-bindings, PyTorch, SciPy, pytest,
hypothesis, ml-dtypes, threadpoolctl, rich, matplotlib and scikit-image. Each step has a time limit
and writes to FOLDER as it goes, so whatever finished is kept. Start with FOLDER/summary.txt.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PYTHON = sys.executable
SHARDS = min(16, os.cpu_count())
HUGE = "tests/api/test_huge_arrays.py"

# Without CuPy's pool, each array is its own allocation, and memcheck sees an overrun of it.
UNPOOLED_CHECK = (
    "import sys, cupy; from gpuconv.__main__ import check; "
    "cupy.cuda.set_allocator(None); sys.exit(check())"
)


class Step(NamedTuple):
    name: str
    until: float
    """The share of the whole time by which it must end. Time that it leaves goes to the next."""
    commands: dict[str, list]
    """These run at the same time, and add to one log."""


def steps(folder):
    results = folder / "benchmarks.json"
    pytest = [PYTHON, "-m", "pytest", "-v", "--tb=short"]
    # A test module that needs a package which this machine lacks must not stop the others.
    pytest += ["--continue-on-collection-errors", "-p", "no:cacheprovider", "-p", "scripts.shard"]
    shared = [*pytest, "-m", "gpu", "tests", f"--ignore={HUGE}"]
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
    benchmarks = [PYTHON, "-m", "benchmarks"]
    return [
        Step("check", 0.15, {name: [PYTHON, "-m", "gpuconv", name] for name in ("info", "check")}),
        Step("tests", 0.32, {f"{i}": [*shared, f"--shard={i}/{SHARDS}"] for i in range(SHARDS)}),
        # These take most of the card's memory, so beside any other they would be skipped.
        Step("tests", 0.4, {"huge": [*pytest, "-m", "gpu", HUGE]}),
        Step(
            "sanitizer",
            0.52,
            {
                tool: [*sanitizer, f"--tool={tool}", PYTHON, "-c", UNPOOLED_CHECK]
                for tool in ("memcheck", "racecheck", "synccheck")
            },
        ),
        Step(
            "benchmarks",
            0.97,
            {"run": [*benchmarks, "run", "--device=cuda", "--candidates", f"--json={results}"]},
        ),
        Step("report", 1, {name: [*benchmarks, name, results] for name in ("table", "chart")}),
    ]


def run_command(label, command, log, deadline):
    """Copy a command's output to the log line by line, and say how it ended."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    path = f"{os.environ['PATH']}{os.pathsep}{toolkit}"
    limit = f"{max(0.1, deadline - time.monotonic()):.1f}"
    with subprocess.Popen(
        ["timeout", "--signal=KILL", limit, *command],  # It ends the command's children too.
        cwd=ROOT,
        env={**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        skipped = 0
        for line in process.stdout:
            log.write(f"{label} | {line}")
            skipped += bool(re.search(r"::\S.* SKIPPED", line))
    if process.returncode == -signal.SIGKILL and time.monotonic() >= deadline - 0.1:
        return "out of time"
    if process.returncode:
        return f"FAILED with status {process.returncode}"
    return f"INCOMPLETE: {skipped} skipped, and so not run" if skipped else "passed"


def run(chosen, folder, seconds):
    """Run the steps in order, whatever fails, and return whether all passed."""
    folder.mkdir(parents=True, exist_ok=True)
    for step in chosen:
        (folder / f"{step.name}.txt").write_text("")
    start, outcomes = time.monotonic(), []
    with (folder / "summary.txt").open("w", buffering=1) as summary:
        for step in chosen:
            deadline = start + seconds * step.until
            with (
                (folder / f"{step.name}.txt").open("a", buffering=1) as log,
                ThreadPoolExecutor(len(step.commands)) as pool,
            ):
                running = {
                    label: pool.submit(run_command, label, command, log, deadline)
                    for label, command in step.commands.items()
                }
                for label, future in running.items():
                    outcomes.append(future.result())
                    line = f"{time.monotonic() - start:4.0f} s  {step.name} {label}: {outcomes[-1]}"
                    print(line, flush=True)
                    print(line, file=summary)
    return all(outcome == "passed" for outcome in outcomes)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=580, help="for all the steps together")
    names = list(dict.fromkeys(step.name for step in steps(Path())))
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="STEP")
    args = parser.parse_args()
    folder = args.folder.resolve()
    chosen = [step for step in steps(folder) if step.name in args.only]
    return 0 if run(chosen, folder, args.seconds / chosen[-1].until) else 1


if __name__ == "__main__":
    sys.exit(main())
