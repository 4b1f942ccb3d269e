"""ROC curves, reliability diagrams, and AUC against ε."""

from collections.abc import Iterable, Mapping

from matplotlib.axes import Axes

from oncofed_common.evidence.drawing import Charts
from oncofed_common.evidence.intervals import Figure, Interval
from oncofed_common.evidence.report import Section

_SIZE = (5.6, 3.6)


def section_charts(section: Section) -> Charts:
    charts, rows = Charts(), [row for row in section.rows if row.evaluation.roc]
    if not (section.is_drawn and rows):
        return charts
    with charts.add("ROC", _SIZE) as axes:
        _square(axes, "1 - specificity", "sensitivity")
        for row in rows:
            (line,) = axes.plot(*zip(*row.evaluation.roc, strict=True), label=row.name)
            found, cleared = (row.evaluation.figures[n] for n in ("sensitivity", "specificity"))
            if isinstance(found, Interval) and isinstance(cleared, Interval):
                axes.plot(1 - cleared.value, found.value, "o", color=line.get_color())
    with charts.add("Reliability, for bins with enough patients", _SIZE) as axes:
        _square(axes, "predicted probability", "observed share of label 1")
        for row in rows:
            bins = row.evaluation.reliability
            _with_bars(axes, [b.predicted for b in bins], [b.observed for b in bins], row.name)
    return charts


def epsilon_chart(aucs: Mapping[str, Figure]) -> Charts:
    charts, known = Charts(), {e: auc for e, auc in aucs.items() if isinstance(auc, Interval)}
    if known:
        with charts.add("AUC against ε, with 95% intervals") as axes:
            _with_bars(axes, known, list(known.values()), "")
            axes.set(xlabel="ε", ylabel="AUC")
    return charts


def _square(axes: Axes, across: str, up: str) -> None:
    axes.plot((0, 1), (0, 1), color="grey", linestyle=":")
    axes.set(xlabel=across, ylabel=up, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))


def _with_bars(axes: Axes, at: Iterable[float | str], ys: list[Interval], label: str) -> None:
    errors = [[y.value - y.low for y in ys], [y.high - y.value for y in ys]]
    values = [y.value for y in ys]
    axes.errorbar(list(at), values, errors, fmt="o-", markersize=4, elinewidth=0.6, label=label)
