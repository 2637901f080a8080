"""Draws step time against peak memory, from the results of `offload-activations`.

python -m benchmarks --card h100 --json h100.json offload-activations
python -m benchmarks.curve docs/activations.svg h100.json [more.json ...]
"""

import json
import sys
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure


def main(picture: str, *files: str) -> None:
    rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(5.5 * len(files), 4), layout="constrained")
    for axes, file in zip(figure.subplots(1, len(files), squeeze=False)[0], files, strict=True):
        result = json.loads(Path(file).read_text())["benchmarks"]["offload-activations"]
        points = {name: (each["peak_mib"], each["ms"]) for name, each in result["figures"].items()}
        ours = [points.pop(name) for name in list(points) if name.startswith(("stock", "fxpasses"))]
        axes.plot(*zip(*ours, strict=True), marker="o", label="fxpasses, from stock down to a budget of 0")
        for (name, point), marker in zip(points.items(), "sD^vP", strict=False):
            axes.plot(*point, marker, label=name)
        axes.set(title=result["gpu"], xlabel="peak memory, MiB", ylabel="step, ms", xlim=0, ylim=0)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
