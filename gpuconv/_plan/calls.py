"""Preparing a call that runs on a GPU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gpuconv._core.call import Call
from gpuconv._core.problem import Choice
from gpuconv._cuda import algorithms, runtime, selfcheck
from gpuconv._cuda.runtime.program import Program

from . import resident, transfers
from .host import Step, host_step
from .plan import Plan

Choose = Callable[[Sequence[Choice]], Plan]
"""Picks from the candidates as the caller asked, or raises a ValueError."""


def _programs(call: Call, arrays: Sequence[Any], out: Any) -> dict[str, Program]:
    card = runtime.require().card()
    if all(map(runtime.is_device_array, (*arrays, *([] if out is None else [out])))):
        return resident.programs(call, arrays, out, card)
    return algorithms.dense_programs(call.problem, card)


def explain(call: Call, arrays: Sequence[Any], out: Any, choose: Choose) -> Plan:
    """The plan on the current device. A core that has not been checked yet is presumed to pass."""
    verdict = partial(selfcheck.verdict, runtime.require(), problem=call.problem, run=False)
    choices = algorithms.choices(_programs(call, arrays, out))
    return choose([choice for choice in choices if verdict(choice.algorithm) is not False])


def prepare(
    call: Call, arrays: Sequence[Any], out: Any, choose: Choose, forced: bool
) -> tuple[Step, bool]:
    """A step for arrays that are all on the current device or all on the host.

    Also says whether it may be kept: not if a better core could not be checked just now.
    """
    gpu, programs, lasting = runtime.require(), _programs(call, arrays, out), True
    choices = algorithms.choices(programs)
    algorithm = choose(choices).algorithm
    while not (verdict := selfcheck.verdict(gpu, algorithm, call.problem, run=True)):
        lasting &= verdict is not None
        choices = [choice for choice in choices if choice.algorithm != algorithm]
        try:
            algorithm = choose(choices).algorithm
        except ValueError as error:
            unchecked = (
                "cannot be checked during graph capture or on a full GPU; call it once before"
            )
            error.add_note(
                f"{algorithm!r} {'failed its check on this GPU' if lasting else unchecked}"
            )
            raise
    if runtime.is_device_array(arrays[0]):
        return resident.step(call, arrays, out, gpu, programs[algorithm]), lasting
    stream = partial(transfers.streamed, gpu, algorithm=algorithm, forced=forced)
    return host_step(call, arrays, out, stream), lasting
