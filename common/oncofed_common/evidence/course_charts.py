"""Charts of a study's course, for the dashboard and the report."""

import math

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from oncofed_common.evidence.course import Course
from oncofed_common.evidence.drawing import Charts, say


def course_charts(course: Course) -> Charts:
    drawings = {
        "Validation AUC, noised, with one standard error": _validation,
        "Each site's weight": _weights,
        "ε spent, the most at any site": _epsilon,
        "Seconds by phase": _phases,
    }
    charts = Charts()
    for caption, draw in drawings.items() if course.versions else ():
        with charts.add(caption) as axes:
            draw(axes, course)
            axes.set(xlabel="model version", xlim=(0.4, len(course.versions) + 0.6))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return charts


def _validation(axes: Axes, course: Course) -> None:
    noised = {version: auc for version, auc in course.noised_validation_auc.items() if auc}
    exact = {v: auc for v, auc in course.exact_validation_auc.items() if v and auc is not None}
    values, errors = [a.value for a in noised.values()], [a.standard_error for a in noised.values()]
    axes.errorbar(list(noised), values, errors, fmt="o-", capsize=3, label="noised" * bool(exact))
    if exact:
        axes.plot(list(exact), list(exact.values()), ".-", label="exact")
    axes.axhline(0.5, color="grey", linestyle=":")
    axes.set_ylim(min([0.4, *values, *exact.values()]) - 0.02, 1.02)
    if not noised and not exact:
        say(axes, "Not estimable: too few patients" if course.noised_validation_auc else "None yet")


def _weights(axes: Axes, course: Course) -> None:
    _stack(axes, [version.weights for version in course.versions])
    axes.set_ylim(0, 1)


def _epsilon(axes: Axes, course: Course) -> None:
    if course.epsilon_cap is None:
        return say(axes, "Privacy is off")
    spent = [math.nan if v.epsilon is None else v.epsilon for v in course.versions]
    axes.plot(range(1, len(spent) + 1), spent, ".-")
    axes.axhline(course.epsilon_cap, color="grey", linestyle=":")
    axes.set_ylim(0, course.epsilon_cap * 1.05)
    return None


def _phases(axes: Axes, course: Course) -> None:
    _stack(axes, [version.seconds for version in course.versions])


def _stack(axes: Axes, versions: list[dict[str, float]]) -> None:
    """Steps, not bars: a path for each layer stays quick over thousands of versions."""
    if layers := sorted({layer for version in versions for layer in version}):
        edges = [version + 0.5 for version in range(len(versions) + 1)]
        heights = [[v.get(layer, 0) for v in (*versions, versions[-1])] for layer in layers]
        colours = [colormaps["tab10"](place % 10) for place in range(len(layers))]
        axes.stackplot(edges, heights, labels=layers, colors=colours, step="post", alpha=0.8)
