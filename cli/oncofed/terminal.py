"""What the commands share on the terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from oncofed_client.findings import STAYS_IN_HOSPITAL

if TYPE_CHECKING:
    from oncofed_common.evidence.report import Report


def plain_console() -> Console:
    """Users' text is never taken for markup."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """A header or a file name could otherwise send the terminal its own commands."""
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in text)


@contextmanager
def progress_bar(console: Console, title: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function that takes how many more are done, and the total."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as progress:
        bar = progress.add_task(title, total=None)
        yield lambda done, total: progress.update(bar, advance=done, total=total)


def show_results(console: Console, report: Report, page: Path) -> None:
    for section in report.sections:
        console.print(printable(f"{section.title}: AUC (95% interval)"), style="bold")
        width = max(len(row.name) for row in section.rows)
        for row in section.rows:
            auc = row.evaluation.figures["auc"]
            console.print(
                printable(f"  {row.name:{width}}  {auc}  {row.privacy}  {row.note}".rstrip())
            )
    sharing = "The data is SYNTHETIC." if report.may_leave_hospital else f"{STAYS_IN_HOSPITAL}."
    console.print(f"Wrote {page}. {sharing}")
