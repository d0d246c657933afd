"""Draws the results of the Large and Many workloads."""

import matplotlib

matplotlib.use("Agg")
from matplotlib import pyplot

MEASURES = {
    "pause": "Training paused",
    "durable": "Until durable",
    "restore": "Restore, cold cache",
}
WORKLOADS = {"Large": "Large: 1.49 GB", "Many": "Many: 10,002 tensors"}
COLOURS = {"Shardkeep": "#1f6feb", "Hardware limit": "#24292f"}


def draw(results, path):
    heights = [len(contenders) + 1 for contenders in results.values()]
    figure, axes = pyplot.subplots(
        len(results),
        len(MEASURES),
        figsize=(10, 0.36 * sum(heights) + 0.6),
        sharey="row",
        squeeze=False,
        height_ratios=heights,
        layout="constrained",
    )
    for row, (workload, contenders) in zip(axes, results.items(), strict=True):
        for plot, (measure, title) in zip(row, MEASURES.items(), strict=True):
            seconds = [figures[measure] for figures in contenders.values()]
            colours = [COLOURS.get(name, "#afb8c1") for name in contenders]
            notes = [
                f"{f[measure]:.2f} s"
                + (", no fsync" if measure == "durable" and not f["syncs"] else "")
                for f in contenders.values()
            ]
            plot.bar_label(plot.barh(list(contenders), seconds, color=colours), notes, padding=3)
            plot.set(title=title, xticks=[], xlim=(0, 1.55 * max(seconds)))
            plot.spines[["top", "right", "bottom"]].set_visible(False)
        row[0].set_ylabel(WORKLOADS[workload], fontweight="bold")
        row[0].invert_yaxis()
    figure.savefig(path, dpi=110)
