"""Checking and timing rows. The results are plain data, written as JSON after every row."""

import json
import os
from datetime import UTC, datetime
from functools import partial
from importlib import metadata
from math import isfinite
from statistics import median

import gpuconv

from .contenders import OURS, Contender, contenders
from .row import random
from .workloads import TARGETS

_PACKAGES = ("numpy", "scipy", "torch", "cupy", "opencv", "dask", "nvidia-cudnn")
_THREAD_SETTINGS = ("OPENBLAS_", "OMP_", "MKL_")


def tolerance(row):
    """Of the largest output: loose enough for any order of summation, too tight for a lost tap."""
    rounded = {"f64": 1e-11, "f16": 5e-3, "bf16": 3e-2}
    return rounded.get(row.dtype, 5e-3 if row.fast else 2e-4)


def roofline(row, problem, ceilings):
    """The time of the row's bytes at the copy rate or its FLOPs at the GEMM rate, if longer."""
    name = {"bf16": "f16", "f32": "tf32" if row.fast else "f32"}.get(row.dtype, row.dtype)
    arithmetic = 0 if row.pooling else problem.flops / ceilings.get(name, ceilings["f32"])
    return max(problem.nbytes / ceilings["copy"], arithmetic)


class Trial:
    """One row's contenders, each bound to its own copies of the same data."""

    def __init__(self, row, machine, nbytes):
        self.row, self.machine = row, machine
        self.arrays = row.arrays(random)
        self.copies = 1 if row.family == "tiny" else machine.copies(nbytes)
        self.calls, self.errors = {}, {}
        self.reference = None

    def enter(self, contender):
        """Admit a contender if it agrees with the first one admitted. Otherwise note why not."""
        place = self.machine.tensor if contender.tensors else self.machine.place
        try:
            first = contender.bind(self.arrays.map(place))
            self._check(self.machine.comparable(first()))
            rest = (contender.bind(self.arrays.map(place)) for _ in range(self.copies - 1))
            self.calls[contender.name] = [first, *rest]
        except Exception as error:  # One broken contender must not cost the rest of the run.
            self.errors[contender.name] = f"{type(error).__name__}: {error}"

    def _check(self, result):
        if self.reference is None:
            self.reference = result
        error = float(abs(result.squeeze() - self.reference.squeeze()).max())
        allowed = tolerance(self.row) * float(abs(self.reference).max())
        if not error <= allowed:
            raise ArithmeticError(f"the result is off by {error:.3g}; {allowed:.3g} is allowed")

    def times(self, rounds, repeated):
        """Median seconds by contender. Those in `repeated` take turns, so that drift hits all."""
        samples = {name: [] for name in self.calls}
        for turn in range(rounds):
            for name, calls in self.calls.items():
                if turn == 0 or name in repeated:
                    samples[name] += self.machine.samples(calls)
        return {name: median(times) for name, times in samples.items()}


def measure(workload, machine, ceilings, *, rounds=2, candidates=False):
    """One row's record."""
    category, row = workload
    problem, target = row.problem, TARGETS[machine.device][category]
    machine.begin(row)
    trial = Trial(row, machine, problem.nbytes)
    ours, *peers = contenders(row, machine.device)
    rivals = [peer for peer in peers if peer.name.startswith(target.rivals)]
    for rival in rivals:
        trial.enter(rival)
    if trial.calls:
        trial.enter(ours)
    else:
        trial.errors[OURS] = "no rival ran, so there is nothing to check the result against"
    for peer in peers:
        if peer not in rivals:
            trial.enter(peer)

    plan = row.plan(trial.arrays.map(machine.place), device=machine.device)
    choices = plan.choices if candidates and not row.function and OURS in trial.calls else ()
    for choice in choices:
        call = partial(row.call, device=machine.device, algorithm=choice.algorithm)
        trial.enter(Contender(choice.algorithm, call))

    times = trial.times(rounds, repeated={OURS, *(rival.name for rival in rivals)})
    return {
        "class": category,
        "row": row.name,
        "shape": "x".join(map(str, row.input_shape)),
        "algorithm": None if row.function else plan.algorithm,
        "seconds": times.get(OURS),
        "roofline": None if row.function else roofline(row, problem, ceilings),
        "peers": {peer.name: times[peer.name] for peer in peers if peer.name in times},
        "candidates": {
            choice.algorithm: {
                "seconds": times.get(choice.algorithm),
                "modelled": choice.seconds if isfinite(choice.seconds) else None,
            }
            for choice in choices
        },
        "errors": trial.errors,
    }


def _setting(machine):
    installed = {d.name.lower(): d.version for d in metadata.distributions()}
    return {
        "device": machine.device,
        "hardware": machine.describe(),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {
            "gpuconv": gpuconv.__version__,
            **{name: v for name, v in sorted(installed.items()) if name.startswith(_PACKAGES)},
        },
        "environment": {k: v for k, v in os.environ.items() if k.startswith(_THREAD_SETTINGS)},
        "ceilings": machine.ceilings(),
    }


def run(workloads, machine, path, **options):
    """Measure each workload in turn. `path` always holds a whole document of the rows so far."""
    results = {**_setting(machine), "rows": []}
    path.parent.mkdir(parents=True, exist_ok=True)
    for workload in workloads:
        results["rows"].append(measure(workload, machine, results["ceilings"], **options))
        draft = path.with_suffix(".part")
        draft.write_text(json.dumps(results, indent=1) + "\n")
        draft.replace(path)
    return results
