"""Draws the speed-ups, and how time and memory grow."""

from tools.benchmarks.checks import UNCHECKED
from tools.benchmarks.growth import Point
from tools.benchmarks.models import READING
from tools.benchmarks.timing import OURS, Row


def _ratios_to_peers(rows: list[Row]) -> dict[str, float]:
    shown = [row for row in rows if OURS in row.samples and not row.work.startswith("overhead of")]
    return {
        f"{row.work} / {peer}": ratio
        for row in shown
        for peer, ratio in row.ratios().items()
        if peer not in (READING, UNCHECKED)
    }


def plot(path: str, by_transport: dict[str, list[Row]], growth: dict[str, list[Point]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 6.5), layout="constrained")
    axes = figure.subplot_mosaic([["ratios", "time"], ["ratios", "memory"]], width_ratios=[3, 2])
    height = 0.8 / len(by_transport)
    bars = {transport: _ratios_to_peers(rows) for transport, rows in by_transport.items()}
    labels = list(dict.fromkeys(label for ratios in bars.values() for label in ratios))
    for index, (transport, ratios) in enumerate(bars.items()):
        places = [labels.index(label) + index * height for label in ratios]
        axes["ratios"].barh(places, [ratio - 1 for ratio in ratios.values()], height, left=1, label=transport)
    axes["ratios"].set_yticks([at + 0.4 - height / 2 for at in range(len(labels))], labels, fontsize=7)
    axes["ratios"].set(xscale="log", xlabel="peer's time over ours")
    axes["ratios"].axvline(1, color="black", linewidth=0.8)
    axes["ratios"].invert_yaxis()
    axes["ratios"].legend(loc="lower right")
    for work, points in growth.items():
        factors = [point.rows / points[0].rows for point in points]
        axes["time"].loglog(factors, [1e3 * point.seconds for point in points], "o-", label=work)
        axes["memory"].loglog(factors, [point.peak_bytes / 2**20 for point in points], "o-")
    axes["time"].set(ylabel="ms")
    axes["memory"].set(ylabel="peak MiB a rank", xlabel="size, as a multiple of the benchmark's")
    if growth:
        axes["time"].legend(fontsize=7)
    figure.savefig(path, dpi=90)
