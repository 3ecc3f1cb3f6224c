"""Progress on stderr, for work that takes more than a moment."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from edgetta.text import get_logger

log = get_logger(__name__)

_FIRST_LINE, _NEXT_LINE = 10, 60  # seconds


@contextmanager
def progress(
    title: str, total: int | None = None, above_bar: bool = False
) -> Iterator[Callable[[int], None]]:
    """Show a bar with the time spent and left, or log lines where there is no terminal.

    Yields a function that advances it. `above_bar` shows what is printed meanwhile above the bar.
    """
    from rich import progress as bars  # here, since `predict` has no bar and starts sooner without
    from rich.console import Console

    console = Console(stderr=True)
    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        bars.TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal or total == 1,
        redirect_stdout=above_bar,
        refresh_per_second=2,
    ) as bar:
        task, next_line = bar.add_task(title, total=total), _FIRST_LINE

        def advance(steps: int) -> None:
            nonlocal next_line
            bar.advance(task, steps)
            (state,) = bar.tasks
            if bar.disable and total and state.completed and (state.elapsed or 0) > next_line:
                left = (state.elapsed or 0) * (total / state.completed - 1)
                log.info("%s: %d of %d, about %.0f s left.", title, state.completed, total, left)
                next_line += _NEXT_LINE

        yield advance
