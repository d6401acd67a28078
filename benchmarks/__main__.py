"""Runs every speed comparison, and draws how many times faster than its peer each row is."""

import matplotlib.pyplot as plt

from benchmarks import kafka_latency, kafka_throughput, learners, search
from benchmarks.common import arguments, show
from benchmarks.kafka_bench import OURS

PLOT = "speed.png"


def kafka(data):
    rates = kafka_throughput.main(data)
    ours = rates.pop(OURS)
    kafka_latency.main(data)
    return {
        f"Kafka, against the {name} worker": ours["cpu"] / rate["cpu"]
        for name, rate in rates.items()
    }


PARTS = {"learners": learners.main, "kafka": kafka, "search": search.main}


def draw(ratios):
    figure, axes = plt.subplots(figsize=(9, 0.8 + 0.3 * len(ratios)), layout="constrained")
    colors = ["#2a7f62" if ratio >= 1 else "#b5452f" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colors)
    axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios.values()], padding=3)
    axes.set(xscale="log", xlim=(0.1, 100), xlabel="times faster than the peer, in CPU time")
    axes.set_xticks([0.1, 1, 10, 100], ["0.1", "1", "10", "100"])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    figure.savefig(PLOT, dpi=90)


if __name__ == "__main__":
    folder, parts = arguments(__doc__, PARTS)
    found = {row: ratio for part in parts for row, ratio in PARTS[part](folder).items()}
    show("Summary", ["", "times faster"], [[row, f"{ratio:.1f}"] for row, ratio in found.items()])
    draw(found)
