"""Results as a picture: a bar for each class and a dot for each row, either side of parity."""

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from .report import by_class, class_score, overall, rival, score

WIN, LOSS = "#4c9fd6", "#e8833a"


def draw(results, path):
    device, classes = results["device"], by_class(results)
    figure = Figure(figsize=(9, 2 + 0.34 * len(classes)), layout="constrained")
    axes = figure.subplots()
    labels, means, spread = [], [], [2]
    for place, (name, records) in enumerate(classes.items()):
        mean = class_score(records, device)
        ratios = [score(record, device).ratio for record in records]
        axes.barh(place, mean.ratio - 1, 0.7, left=1, color=WIN if mean.ratio >= 1 else LOSS)
        axes.plot(ratios, [place] * len(ratios), "k.", markersize=4, label="one row")
        rivals = sorted({rival(record, device)[0].split(".")[0] for record in records})
        labels.append(f"{name} (vs {', '.join(rivals)})")
        means.append(f"{mean.ratio:.2f}x")
        spread += ratios

    # A factor of two is as long to the left as to the right.
    reach = 1.2 * max(max(spread), 1 / min(spread))
    axes.set_xscale("log", base=2)
    axes.set_xlim(1 / reach, reach)
    axes.xaxis.set_major_formatter(
        FuncFormatter(lambda x, _: f"{x:g}" if x >= 1 else f"1/{1 / x:g}")
    )
    axes.xaxis.set_minor_locator(NullLocator())
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("← gpuconv is slower      peer's time / gpuconv's      gpuconv is faster →")
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.secondary_yaxis("right").set_ticks(range(len(means)), means)
    marks = {line.get_label(): line for line in axes.get_legend_handles_labels()[0]}
    figure.legend(marks.values(), marks, loc="outside lower right", ncols=2, frameon=False)
    mean, counted = overall(results)
    summary = f"\n{mean.ratio:.2f}x over the {len(counted)} main classes" if mean else ""
    axes.set_title(f"gpuconv on {results['hardware']}{summary}")
    figure.savefig(path, dpi=120)
