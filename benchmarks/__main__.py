"""Time gpuconv beside its peers, and inspect its kernels.

    python -m benchmarks [PATTERN ...]             time rows (the same as `run`)
    python -m benchmarks list [PATTERN ...]        name them
    python -m benchmarks table FILE                show a run's results again
    python -m benchmarks chart FILE                draw them
    python -m benchmarks kernels [PATTERN ...]     count what the GPU kernels do; needs no GPU

A pattern is a regular expression, searched for in `class/row`: `^pooling/`, `resnet.*:last`.
"""

import argparse
import json
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from gpuconv._cuda import runtime
from gpuconv._cuda.model import REFERENCE_CARDS

from . import machines, measure, report, workloads
from .contenders import OURS, TUNED


def tracked(items):
    """The items, under a progress bar that names the current one."""
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=len(items))
        for item in items:
            progress.update(task, description=f"{item!s:<56.56}")
            yield item
            progress.advance(task)


def _selected(device, patterns, select=workloads.select):
    return select(device, patterns) or sys.exit(
        f"no row matches; `python -m benchmarks list --device {device}` names them"
    )


def _device(args):
    return args.device or ("cuda" if runtime.optional() else "cpu")


def run(args):
    device = _device(args)
    selected = workloads.interleaved(_selected(device, args.patterns))
    machine = machines.Gpu() if device == "cuda" else machines.Cpu()
    machine.prepare([row for _, row in workloads.layers(device, args.patterns)], args.candidates)
    path = args.json or Path(f"results/{device}.json")
    options = {"rounds": args.rounds, "candidates": args.candidates, "tune": args.tune}
    results = measure.run(tracked(selected), machine, path, **options)
    report.show(results)
    print(f"Saved {path}")
    return any({OURS, TUNED, *row["candidates"]} & row["errors"].keys() for row in results["rows"])


def list_rows(args):
    for workload in _selected(_device(args), args.patterns):
        print(f"{workload!s:<64} {workload.row.input_shape}")


def table(args):
    report.show(json.loads(args.file.read_text()))


def chart(args):
    from .chart import draw

    path = args.output or args.file.with_suffix(".png")
    draw(json.loads(args.file.read_text()), path)
    print(f"Saved {path}")


def kernels(args):
    from . import kernel_report
    from .kernels import attempt

    layers = _selected("cuda", args.patterns, workloads.layers)
    jobs = [(workload, arch) for arch in args.arch for workload in layers]
    options = args.algorithm, not (args.static or args.check)
    pool = ProcessPoolExecutor(args.jobs, get_context("spawn"))
    try:
        futures = {f"{arch} {w}": pool.submit(attempt, w, arch, *options) for w, arch in jobs}
        outcomes = {job: futures[job].result() for job in tracked(futures)}
    finally:
        pool.shutdown(cancel_futures=True)
    findings = [finding for found, _ in outcomes.values() for finding in found]
    errors = [f"FAILED {job}: {error}" for job, (_, error) in outcomes.items() if error]
    if findings:
        kernel_report.show(findings, args.details, args.sass)
    if errors or not findings:
        sys.exit("\n".join(errors) or f"algorithm {args.algorithm!r} can run none of these rows")
    return args.check and any(any(finding.faults()) for finding in findings)


def pattern(text):
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def main(argv):
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)

    def command(name, function):
        subparser = commands.add_parser(name)
        subparser.set_defaults(function=function)
        return subparser.add_argument

    running, listing = command("run", run), command("list", list_rows)
    counting = command("kernels", kernels)
    for option in (running, listing, counting):
        option("patterns", nargs="*", type=pattern, metavar="PATTERN")
    for option in (running, listing):
        option("--device", choices=("cpu", "cuda"), help="default: the GPU, if there is one")
    running("--json", type=Path, help="where to write; default: results/DEVICE.json")
    running("--candidates", action="store_true", help="time every algorithm beside its model")
    running("--no-tune", dest="tune", action="store_false", help='time "auto" and not "tune" too')
    running("--rounds", type=int, choices=range(1, 10), default=2, help="turns for each rival")
    counting("--arch", nargs="+", choices=REFERENCE_CARDS, default=["sm_80", "sm_90", "sm_120"])
    counting("--algorithm", default="auto", help="look at this one instead of the chosen one")
    counting("--static", action="store_true", help="compile only: no bank conflicts or sectors")
    counting(
        "--check", action="store_true", help="fail on local memory in a main loop or a warning"
    )
    counting("--details", action="store_true", help="break the counts down by source line")
    counting("--sass", action="store_true", help="also list each main loop")
    counting("--jobs", type=int, help="processes; default: one for each core")
    command("table", table)("file", type=Path)
    charting = command("chart", chart)
    charting("file", type=Path)
    charting("--output", type=Path, help="default: FILE, as .png")

    named = argv and argv[0] in (*commands.choices, "-h", "--help")
    args = parser.parse_args(argv if named else ["run", *argv])
    try:
        return int(bool(args.function(args)))
    except (runtime.NoGpuError, FileNotFoundError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
