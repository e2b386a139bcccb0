"""The kernels' counts as tables. None of them is a time on a GPU."""

from collections import Counter

from rich.markup import escape

from . import sass
from .report import console, table

COMPILE_SECONDS = 2

_LEGEND = """\
role: what bounds the row's main launch, or a helper, or a standby for unusual data (listed once).
spill: bytes in the whole kernel.  occupancy: blocks and share of threads on a multiprocessor.
loop: instructions in the main loop (* if it is unrolled away) / in the kernel.
conflicts: extra wavefronts in the main loop (and in the kernel, for each 100 shared requests).
sectors: useful share of the bytes loaded / stored.  Both are from the simulator, on a few blocks.
"""


def _percent(share):
    return "-" if share is None else f"{share:.0%}"


def _mix(compiled):
    """Multiply-adds first, however few they are, and then the commonest."""
    mix = sorted(compiled.mix.most_common(), key=lambda item: item[0] not in sass.TENSOR | sass.FMA)
    return " ".join(f"{name} {count / len(compiled.loop):.0%}" for name, count in mix[:4])


def _traffic(finding):
    if not (traffic := finding.traffic):
        return "-", "-"
    shared = traffic.counts["shared load"] + traffic.counts["shared store"]
    in_loop = "?" if finding.loop_conflicts is None else finding.loop_conflicts
    return (
        f"{in_loop} ({100 * shared.conflicts / shared.requests:.0f})" if shared.requests else "-",
        "/".join(_percent(traffic.sector_use(access)) for access in ("load", "store")),
    )


def _misses(finding):
    slow = finding.compiled.seconds > COMPILE_SECONDS
    return [*finding.misses(), *[f"compiles in over {COMPILE_SECONDS} s"] * slow]


def _table(arch, findings):
    columns = "row", "algorithm", "kernel", "role", ">grid", ">regs", ">spill", ">shared"
    counts = ">occupancy", ">compile", ">loop", "mix", ">conflicts", ">sectors", "short of"
    rows = table(arch, *columns, *counts)
    for finding in findings:
        compiled, (blocks, occupancy) = finding.compiled, finding.occupancy
        faults = (f"[red]{escape(fault)}[/]" for fault in finding.faults())
        rows.add_row(
            finding.workload,
            finding.algorithm,
            finding.kernel.name,
            finding.role,
            f"{finding.blocks}x{finding.kernel['THREADS']}",
            str(compiled.registers),
            str(compiled.spilled_bytes),
            f"{finding.kernel['SHARED_BYTES'] / 1024:.0f}K",
            f"{blocks} {occupancy:4.0%}",
            f"{compiled.seconds:.1f} s",
            f"{len(compiled.loop)}{'' if compiled.rolled else '*'}/{compiled.length}",
            _mix(compiled),
            *_traffic(finding),
            ", ".join([*faults, *_misses(finding)]),
        )
    return rows


def _details(finding):
    """A kernel's constants, its main loop by opcode and by source line, and its memory accesses."""
    yield f"{finding.workload}, {finding.arch}, {finding.kernel.name}.cu"
    yield "  " + " ".join(f"{name}={value}" for name, value in finding.kernel.constants)
    lines = {}
    for step in finding.compiled.loop:
        place = " < ".join(f"{file}:{line}" for file, line in step.lines if file != "ptx.cuh")
        lines.setdefault(place, Counter())[step.mnemonic] += 1
    for place, steps in sorted(lines.items(), key=lambda item: -item[1].total()):
        listed = ", ".join(f"{count} {name}" for name, count in steps.most_common())
        yield f"  {steps.total():5}  {place}: {listed}"
    for site in finding.traffic.sites if finding.traffic else ():
        counts = site.counts
        cost = f"{counts.conflicts} conflicts"
        if counts.sectors:
            cost = f"{counts.bytes / counts.sectors / 32:.0%} of each request's sectors"
        yield f"  {site.access:<12} {' > '.join(site.calls)}: {counts.requests} requests, {cost}"


def _distinct(findings):
    """Every main launch, but each helper and standby only once."""
    first = {}
    for index, finding in enumerate(findings):
        first.setdefault(
            finding.kernel if finding.role in ("helper", "standby") else index, finding
        )
    return list(first.values())


def show(findings, details=False, listing=False):
    out, findings = console(), _distinct(findings)
    for finding in findings:
        if details or listing:
            print(*_details(finding), sep="\n")
        if listing:
            print(*(f"    {step}" for step in finding.compiled.loop), sep="\n")
    for arch in dict.fromkeys(finding.arch for finding in findings):
        out.print(_table(arch, [finding for finding in findings if finding.arch == arch]))
    print(_LEGEND)
    short = Counter(miss for finding in findings for miss in _misses(finding))
    faulty = sum(any(finding.faults()) for finding in findings)
    print(f"{len(findings)} launches of {len({f.kernel for f in findings})} kernels.")
    print(f"{faulty:5} with local memory in the main loop, or a warning from ptxas")
    for miss, count in short.most_common():
        print(f"{count:5} {miss}")
