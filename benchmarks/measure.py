"""Checking and timing rows. The results are plain data, written as JSON after every row."""

import json
import os
from datetime import UTC, datetime
from functools import partial
from importlib import metadata
from unittest.mock import patch

import gpuconv

from .contenders import OURS, TUNED, Contender, contenders
from .pair import Pair
from .row import Arrays, random
from .workloads import TARGETS

_PACKAGES = ("numpy", "scipy", "torch", "cupy", "opencv", "dask", "nvidia-cudnn")
_THREAD_SETTINGS = ("OPENBLAS_", "OMP_", "MKL_")


def roofline(row, problem, ceilings):
    """The time of the row's bytes at the copy rate or its FLOPs at the GEMM rate, if longer."""
    name = {"bf16": "f16", "f32": "tf32" if row.fast else "f32"}.get(row.dtype, row.dtype)
    arithmetic = 0 if row.pooling else problem.flops / ceilings.get(name, ceilings["f32"])
    return max(problem.nbytes / ceilings["copy"], arithmetic)


class Trial:
    """One row's contenders, each bound to its own copies of the same data."""

    def __init__(self, machine, arrays, tolerance, copies=1, tune=False):
        self.machine, self.arrays, self.tolerance, self.copies = machine, arrays, tolerance, copies
        self.admitted, self.errors = {}, {}
        self.reference, self.tune = None, tune

    def placed(self, tensors=False):
        """The operands on the device."""
        place = self.machine.tensor if tensors else self.machine.place
        moved = [None if array is None else place(array) for array in self.arrays]
        return Arrays(*moved) if isinstance(self.arrays, Arrays) else moved

    def enter(self, contender, checked=True):
        """Admit a contender if it agrees with the first one admitted. Otherwise note why not."""
        try:
            first = contender.bind(self.placed(contender.tensors))
            with _algorithm_of(contender.name):
                result = first()
            if checked:
                self.check(result)
            rest = (contender.bind(self.placed(contender.tensors)) for _ in range(self.copies - 1))
            self.admitted[contender.name] = [first, *rest], contender.tensors
        except Exception as error:  # One broken contender must not cost the rest of the run.
            self.errors[contender.name] = f"{type(error).__name__}: {error}"

    def enter_all(self, ours, rivals, checked=True):
        """The rivals first, so that gpuconv is checked against one of them."""
        for rival in rivals:
            self.enter(rival, checked)
        if self.admitted:
            self.enter(ours)
            if self.tune:
                self.enter(ours._replace(name=TUNED))
        else:
            self.errors[OURS] = "no rival ran, so there is nothing to hold the result against"

    def check(self, result):
        """The first result is the reference for the others. NaNs must be in the same cells."""
        parts = [self.machine.comparable(part).squeeze() for part in _parts(result)]
        if self.reference is None:
            self.reference = parts
        for part, right in zip(parts, self.reference, strict=True):
            holes, errors, sizes = right != right, abs(part - right), abs(right)
            if holes.any():
                errors[holes & (part != part)] = sizes[holes] = 0
            error, allowed = float(errors.max()), self.tolerance * float(sizes.max())
            if not error <= allowed:
                raise ArithmeticError(f"the result is off by {error:.3g}; {allowed:.3g} is allowed")

    def times(self, rounds, repeated):
        """Seconds by contender, from its best block. Those in `repeated` take turns at blocks."""
        blocks = {name: [] for name in self.admitted}
        for turn in range(rounds):
            for name, (calls, tensors) in self.admitted.items():
                if turn == 0 or name in repeated:
                    block = self.machine.torch_block if tensors else self.machine.block
                    with _algorithm_of(name):
                        blocks[name].append(block(calls))
        return {name: min(times) for name, times in blocks.items()}


def _algorithm_of(contender):
    """The variable reaches through the adapters, which have no `algorithm` argument."""
    return patch.dict(os.environ, GPUCONV_ALGORITHM="tune" if contender == TUNED else "auto")


def _parts(result):
    return result if isinstance(result, tuple | list) else [result]


def measure(workload, machine, ceilings, *, rounds=2, candidates=False, tune=True):
    """One row's record."""
    category, row = workload
    machine.begin(row)
    if isinstance(row, Pair):
        found = _measure_pair(row, machine, rounds, tune)
    else:
        rivals = TARGETS[machine.device][category].rivals
        found = _measure_layer(row, machine, rounds, tune, rivals, ceilings, candidates)
    shape = "x".join(map(str, row.input_shape))
    unknown = {"algorithm": None, "roofline": None, "candidates": {}}
    return {"class": category, "row": row.name, "shape": shape, **unknown, **found}


def _outcome(trial, times, peers):
    timed = {peer.name: times[peer.name] for peer in peers if peer.name in times}
    return {
        "seconds": times.get(OURS),
        "tuned": times.get(TUNED),
        "peers": timed,
        "errors": trial.errors,
    }


def _measure_pair(pair, machine, rounds, tune):
    arrays = pair.arrays()
    copies = machine.copies(sum(array.nbytes for array in arrays))
    trial = Trial(machine, arrays, pair.tolerance, copies, tune)
    ours, *peers = pair.contenders(machine.device)
    if pair.reference:
        trial.check([machine.place(part) for part in _parts(pair.reference(*arrays))])
    trial.enter_all(ours, peers, checked=not pair.reference)
    return _outcome(trial, trial.times(rounds, repeated=trial.admitted), peers)


def _measure_layer(row, machine, rounds, tune, rival_names, ceilings, candidates):
    copies = 1 if row.family == "tiny" else machine.copies(row.problem.nbytes)
    trial = Trial(machine, row.arrays(random), row.tolerance, copies, tune)
    ours, *peers = contenders(row, machine.device)
    rivals = [peer for peer in peers if peer.name.startswith(rival_names)]
    trial.enter_all(ours, rivals)
    for peer in peers:
        if peer not in rivals:
            trial.enter(peer)
    repeated = {OURS, TUNED, *(rival.name for rival in rivals)}
    if row.function:
        return _outcome(trial, trial.times(rounds, repeated), peers)

    plan = row.plan(trial.placed(), device=machine.device)
    cheapest = {choice.algorithm: choice for choice in reversed(plan.choices)}
    choices = [cheapest[name] for name in plan.candidates if candidates and OURS in trial.admitted]
    for choice in choices:
        call = partial(row.call, device=machine.device, algorithm=choice.algorithm)
        trial.enter(Contender(choice.algorithm, call))
    times = trial.times(rounds, repeated)
    return {
        **_outcome(trial, times, peers),
        "algorithm": plan.algorithm,
        "roofline": roofline(row, row.problem, ceilings),
        "candidates": {
            choice.algorithm: {
                "seconds": times.get(choice.algorithm),
                "modelled": choice.seconds,
            }
            for choice in choices
        },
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
