"""Live progress: a line for each round, and on a terminal what the server is doing now."""

from rich.console import Console
from rich.status import Status

from oncofed_common.metrics import Estimate
from oncofed_common.study import Study
from oncofed_server.events import Asking, Committed, Event, Notice, Validation, Waiting

_LINE = "{:>7}  {:>5}  {:>8}  {:>7}  {:>6}  {:>7}  {:>9}"


def describe(estimate: Estimate | None) -> str:
    if estimate is None:
        return "not estimable (too few patients of one class, given the noise)"
    return f"{estimate.value:.2f} ± {estimate.standard_error:.2f}"


def _auc(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


class Display:
    def __init__(self, console: Console, study: Study) -> None:
        self._console = console
        self._study = study
        self.status = Status("Starting the server and the sites", console=console)
        self._first_commit: Committed | None = None
        self._last_wait: tuple[str, list[str]] | None = None

    def show_start(self, exact_auc: float | None) -> None:
        self._console.print("* exact, which only a simulation can know; MB are per site")
        columns = ("round", "sites", "val AUC*", "ε spent", "MB up", "MB down", "time left")
        self._console.print(_LINE.format(*columns), style="bold")
        self._console.print(_LINE.format("start", "", _auc(exact_auc), "", "", "", "").rstrip())

    def show(self, event: Event, exact_auc: float | None = None) -> None:
        match event:
            case Asking():
                self.status.update(
                    f"Round {event.round}: {event.step}" if event.round else "Joining"
                )
            case Waiting():
                self._show_waiting(event)
            case Notice():
                self._console.print(event.text)
            case Validation():
                noised = describe(event.noised_auc)
                self._console.print(f"{'':9}noised validation AUC, as the server sees it: {noised}")
            case Committed():
                self._show_round(event, exact_auc)

    def _show_waiting(self, event: Waiting) -> None:
        text = str(event)
        self.status.update(text)
        away = sorted(set(event.missing) - set(event.present))
        lost = away and event.step != "connect"
        if (lost or not self._console.is_terminal) and self._last_wait != (event.step, away):
            self._console.print(text)
            self._last_wait = (event.step, away)

    def _show_round(self, event: Committed, exact_auc: float | None) -> None:
        if self._first_commit is None:
            self._first_commit = event
        rounds, first = self._study.settings.rounds, self._first_commit
        # The first round also fills the sites' caches, so the pace is taken from later ones.
        pace = (event.time - first.time).total_seconds() / max(event.version - first.version, 1)
        minutes, seconds = divmod(round(pace * (rounds - event.version)), 60)
        self._console.print(
            _LINE.format(
                f"{event.version}/{rounds}",
                f"{len(event.weights)}/{len(self._study.roster)}",
                _auc(exact_auc),
                "off" if event.epsilon is None else f"{event.epsilon:.2f}",
                f"{event.bytes_up / 1e6:.2f}",
                f"{event.bytes_down / 1e6:.2f}",
                "-" if event is first else f"{minutes}:{seconds:02}",
            )
        )
