"""Results held against their targets, as tables."""

from statistics import geometric_mean
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

from .workloads import GOAL, ROOFLINE_SHARE, TARGETS


class Score(NamedTuple):
    """A ratio is the rival's time over ours, so below 1 is a loss."""

    ratio: float
    target: float | None

    @property
    def verdict(self):
        if self.target is None:
            return ""
        return "[green]met[/]" if self.ratio >= self.target else "[red]missed[/]"

    def cells(self):
        ratio = f"[red]{self.ratio:.2f}x[/]" if self.ratio < 1 else f"{self.ratio:.2f}x"
        return ratio, "" if self.target is None else f"{self.target:.2f}x", self.verdict


def rival(record, device):
    """The name and time of the fastest peer that the row's class is held against."""
    rivals = TARGETS[device][record["class"]].rivals
    peers = [peer for peer in record["peers"].items() if peer[0].startswith(rivals)]
    return min(peers, key=lambda peer: peer[1])


def score(record, device):
    target, (_, theirs) = TARGETS[device][record["class"]], rival(record, device)
    wanted = theirs / target.seconds if target.seconds else target.ratio
    if device == "cuda" and target.ratio and record["roofline"]:
        wanted = min(wanted, theirs * ROOFLINE_SHARE / record["roofline"])
    return Score(theirs / record["seconds"], wanted)


def tuned(records, device):
    """The geometric mean of the ratios under ``"tune"``, as a cell. Blank if a row has none."""
    if not all(record.get("tuned") for record in records):
        return ""
    return f"{geometric_mean(rival(r, device)[1] / r['tuned'] for r in records):.2f}x"


def by_class(results):
    """The timed rows of each class that has any, in the order of the targets."""
    timed = [record for record in results["rows"] if record["seconds"]]
    classes = {c: [r for r in timed if r["class"] == c] for c in TARGETS[results["device"]]}
    return {name: records for name, records in classes.items() if records}


def class_score(records, device):
    ratios, targets = zip(*(score(record, device) for record in records), strict=True)
    return Score(geometric_mean(ratios), geometric_mean(targets) if all(targets) else None)


def overall(results):
    """The geometric mean of the classes that count toward the goal, and which they are.

    A run that lacks one of them is not held against the goal.
    """
    device, classes = results["device"], by_class(results)
    counting = [
        name for name, target in TARGETS[device].items() if target.ratio and target.headline
    ]
    present = [name for name in counting if name in classes]
    ratios = [class_score(classes[name], device).ratio for name in present]
    goal = GOAL[device] if present == counting else None
    return (Score(geometric_mean(ratios), goal) if ratios else None), present


def duration(seconds):
    if seconds is None:
        return "-"
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def table(title, *columns):
    """Columns whose names start with ``>`` are aligned to the right."""
    result = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        justify = "right" if column.startswith(">") else "left"
        result.add_column(column.removeprefix(">"), justify=justify, overflow="fold")
    return result


def console():
    """A console that does not fold a table on its way to a file."""
    return Console() if Console().is_terminal else Console(width=300)


def _rows(results):
    device = results["device"]
    columns = "row", "input", "algorithm", ">gpuconv", ">roofline", "rival", ">time"
    rows = table("Rows", *columns, ">ratio", ">target", "", ">tuned", "other peers")
    for name, records in by_class(results).items():
        for record in records:
            ours, (peer, theirs) = record["seconds"], rival(record, device)
            others = (f"{k} {v / ours:.2f}x" for k, v in record["peers"].items() if k != peer)
            rows.add_row(
                f"{name}/{record['row']}",
                record["shape"],
                record["algorithm"],
                duration(ours),
                record["roofline"] and f"{record['roofline'] / ours:.0%}",
                peer,
                duration(theirs),
                *score(record, device).cells(),
                tuned([record], device),
                ", ".join(others),
            )
        rows.add_section()
    return rows


def _candidates(results):
    columns = "row", "algorithm", ">measured", ">modelled", ">measured / modelled", ""
    rows = table("Candidates", *columns)
    for record in results["rows"]:
        timed = {name: c for name, c in record["candidates"].items() if c["seconds"]}
        for name, candidate in timed.items():
            seconds, modelled = candidate["seconds"], candidate["modelled"]
            behind = seconds / min(other["seconds"] for other in timed.values())
            chosen = "chosen" if behind == 1 else f"[red]chosen, {behind:.2f}x the fastest[/]"
            rows.add_row(
                f"{record['class']}/{record['row']}",
                name,
                duration(seconds),
                duration(modelled),
                f"{seconds / modelled:.2f}" if modelled else "-",
                chosen if name == record["algorithm"] else "",
            )
        rows.add_section()
    return rows


def _classes(results):
    device = results["device"]
    rows = table("Classes", "class", ">rows", ">worst", ">geometric mean", ">target", "", ">tuned")
    for name, records in by_class(results).items():
        worst = min(score(record, device).ratio for record in records)
        cells = class_score(records, device).cells()
        rows.add_row(name, str(len(records)), f"{worst:.2f}x", *cells, tuned(records, device))
    mean, counted = overall(results)
    if len(counted) > 1:
        rows.add_section()
        rows.add_row(f"{len(counted)} classes with a target", "", "", *mean.cells())
    return rows


def show(results):
    out = console()
    rates = dict(results["ceilings"])
    out.print(f"{results['hardware']}, {results['date']}. A ratio is a peer's time over ours.")
    out.print(
        f"Ceilings: copy {rates.pop('copy') / 1e9:,.0f} GB/s; GEMM",
        ", ".join(f"{name} {rate / 1e9:,.0f}" for name, rate in rates.items()),
        "GFLOP/s.\n",
    )
    out.print(_rows(results))
    if any(record["candidates"] for record in results["rows"]):
        out.print(_candidates(results))
    out.print(_classes(results))
    for record in results["rows"]:
        for name, error in record["errors"].items():
            out.print(f"FAILED {record['class']}/{record['row']}, {name}: {error}", markup=False)
