"""Preparing a call that runs on a GPU."""

from collections.abc import Callable, Sequence
from typing import Any

from ..call import Call
from ..host import Step, host_step
from ..plan import Plan
from ..problem import Choice
from . import algorithms, resident, runtime, selfcheck, transfers


def prepare(
    call: Call,
    arrays: Sequence[Any],
    out: Any,
    index: int | None,
    on_device: bool,
    plan: Callable[[Sequence[Choice]], Plan],
    explaining: bool,
) -> tuple[Step, bool]:
    """A step for GPU `index`, or the current one, and whether it may be kept for later calls.

    `on_device` says whether all the arrays are there already; otherwise all are on the host.
    """
    gpu, problem = runtime.require(), call.problem
    with gpu.on_device(gpu.current_device() if index is None else index):
        if on_device:
            programs = resident.programs(call, arrays, out, gpu.card())
        else:
            programs = algorithms.dense_programs(problem, gpu.card())
        choices = algorithms.choices(programs)
        if explaining:
            known = (
                c
                for c in choices
                if selfcheck.verdict(gpu, c.algorithm, problem, False) is not False
            )
            answer = plan(list(known))
            return lambda *_: answer, False

        lasting = True
        algorithm = plan(choices).algorithm
        while not (verdict := selfcheck.verdict(gpu, algorithm, problem, run=True)):
            # No verdict means a graph is being captured: the choice is made afresh afterwards.
            lasting &= verdict is not None
            choices = [choice for choice in choices if choice.algorithm != algorithm]
            try:
                algorithm = plan(choices).algorithm
            except ValueError as error:
                error.add_note(
                    f"{algorithm!r} failed its check against 'direct' on this GPU"
                    if lasting
                    else f"{algorithm!r} must be called once before a graph is captured"
                )
                raise
        if on_device:
            return resident.step(call, arrays, out, gpu, programs[algorithm]), lasting
        return host_step(
            call, arrays, out, lambda p: transfers.streamed(gpu, p, algorithm)
        ), lasting
