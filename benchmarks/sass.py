"""What ptxas made of a kernel: its resources, and the instructions of its main loop."""

import gzip
import json
import re
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from cuda.pathfinder import find_nvidia_binary_utility

from gpuconv._cuda.runtime import compiler

TENSOR = {"HMMA", "DMMA", "HGMMA"}
FMA = {"FFMA", "DFMA"}
_OTHER_ARITHMETIC = {"FADD", "DADD", "FMUL", "DMUL", "FMNMX", "FSETP", "DSETP", "HMNMX2", "VIMNMX"}
_MEMORY = {"LDG", "LDS", "LDGSTS", "STG", "STS"}

_CACHE_FILE = "listing.json.gz"
_LABEL = re.compile(r"^(\S+):$")
_SOURCE = re.compile(r'File "(?:[^"]*/)?([^"/]+)", line (\d+)')
_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)([^;]*);")
_TARGET = re.compile(r"`\((\S+)\)")


class Instruction(NamedTuple):
    mnemonic: str
    """With its modifiers, as in ``LDS.128``."""
    operands: str
    lines: tuple[tuple[str, int], ...]
    """The file and line that it came from, and then each call that was inlined to reach it."""

    def __str__(self):
        return f"{self.mnemonic} {self.operands}"

    @property
    def opcode(self):
        return self.mnemonic.partition(".")[0]

    @property
    def divides(self):
        """There is no divide instruction: a division takes a reciprocal, or calls a routine."""
        calls = self.opcode == "CALL" and "`(.L_" not in self.operands  # Else it is a jump.
        return calls or self.mnemonic.startswith("MUFU.RCP")


def parse(listing):
    """The instructions of nvdisasm's listing, and the range of each loop among them."""
    instructions, labels, ends, lines, used = [], {}, {}, (), False
    for text in listing.splitlines():
        if label := _LABEL.match(text):
            labels[label[1]] = len(instructions)
        elif places := _SOURCE.findall(text):
            found = [(file, int(line)) for file, line in places]
            lines, used = tuple(dict.fromkeys(found if used else [*lines, *found])), False
        elif match := _INSTRUCTION.search(text):
            instructions.append(Instruction(match[1], match[2].strip(), lines))
            used, target = True, _TARGET.search(match[2])
            if instructions[-1].opcode == "BRA" and target and target[1] in labels:
                ends[labels[target[1]]] = len(instructions)
    return instructions, [range(start, end) for start, end in ends.items() if end > start + 1]


def main_loop(instructions, loops, pooling=False):
    """The loop that does most of the kernel's own kind of work, and whether there is one.

    Work belongs to the innermost loop around it. Where straight-line code outside every loop holds
    more, the loop was unrolled away, and the stretch from its first to its last such instruction,
    with the loads that lead up to it, stands in.
    """
    present = {instruction.opcode for instruction in instructions}
    # An average's only multiply-adds are those of its final division.
    kinds = (_OTHER_ARITHMETIC,) if pooling else (TENSOR, FMA, _OTHER_ARITHMETIC)
    kind = next((k for k in kinds if k & present), _MEMORY)
    work = {}
    for index, instruction in enumerate(instructions):
        if instruction.opcode in kind:
            around = min((loop for loop in loops if index in loop), key=len, default=None)
            work.setdefault(around, []).append(index)
    loop, indices = max(work.items(), key=lambda item: len(item[1]), default=(None, [0]))
    if loop is not None:
        return instructions[loop.start : loop.stop], True
    barriers = [i for i in range(indices[0]) if instructions[i].opcode == "BAR"]
    return instructions[barriers[-1] + 1 if barriers else indices[0] : indices[-1] + 1], False


class Compiled(NamedTuple):
    seconds: float
    registers: int
    spilled_bytes: int
    warnings: list[str]
    length: int
    loop: list[Instruction]
    rolled: bool

    @property
    def mix(self):
        return Counter(instruction.opcode for instruction in self.loop)

    def count(self, opcodes):
        """How many of the main loop's instructions are of these kinds."""
        return sum(instruction.opcode in opcodes for instruction in self.loop)


def warnings(log):
    """ptxas reports a serialised `wgmma`, or a fence or wait that it added, as mere information."""
    return [line.strip() for line in log.splitlines() if re.search(r"(?i)warning|C75\d\d", line)]


def disassemble(cubin):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        nvdisasm = find_nvidia_binary_utility("nvdisasm") or "nvdisasm"
        command = [nvdisasm, "--print-code", "--print-line-info-inline", path]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _build(kernel):
    """The compile time, log and listing, kept in gpuconv's cache until a source changes."""
    if found := compiler.stored(kernel, _CACHE_FILE):
        return json.loads(gzip.decompress(found[0][1]))
    start = time.thread_time()  # Unlike the wall clock, this does not count other jobs' turns.
    cubin, log = compiler.compile_kernel(kernel)
    built = time.thread_time() - start, log, disassemble(cubin)
    compiler.store(kernel, _CACHE_FILE, gzip.compress(json.dumps(built).encode(), compresslevel=1))
    return built


def inspect(kernel):
    seconds, log, listing = _build(kernel)
    instructions, loops = parse(listing)
    registers, spilled = (
        sum(map(int, re.findall(pattern, log)))
        for pattern in (r"Used (\d+) registers", r"(\d+) bytes spill stores")
    )
    length = sum(instruction.opcode != "NOP" for instruction in instructions)
    pooling = dict(kernel.constants).get("OP", "Op::convolve") != "Op::convolve"
    loop, rolled = main_loop(instructions, loops, pooling)
    loop = [step for step in loop if step.opcode != "NOP"]  # They only wait for a slow unit.
    return Compiled(seconds, registers, spilled, warnings(log), length, loop, rolled)
