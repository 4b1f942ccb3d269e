"""A chart as an SVG data address. No user's free text goes into one."""

import io
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager

from matplotlib.axes import Axes
from matplotlib.figure import Figure

_MAX_LEGEND_ENTRIES = 10


class Charts(dict[str, str]):
    """By caption."""

    @contextmanager
    def add(self, caption: str, size: tuple[float, float] = (6.4, 2.7)) -> Iterator[Axes]:
        figure, svg = Figure(figsize=size, layout="constrained"), io.BytesIO()
        yield (axes := figure.subplots())
        axes.spines[["top", "right"]].set_visible(False)
        if 1 < len(axes.get_legend_handles_labels()[1]) <= _MAX_LEGEND_ENTRIES:
            figure.legend(loc="outside right upper", frameon=False)
        figure.savefig(svg, format="svg")
        self[caption] = f"data:image/svg+xml;base64,{b64encode(svg.getvalue()).decode()}"


def say(axes: Axes, text: str) -> None:
    axes.text(0.5, 0.5, text, ha="center", transform=axes.transAxes, color="dimgrey")
