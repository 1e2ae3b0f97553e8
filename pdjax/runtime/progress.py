"""Progress on standard error: a bar on a terminal or in a notebook, plain lines otherwise."""

from typing import Self

import rich.console
import rich.progress

from pdjax.runtime.devices import is_writer


class _Console(rich.console.Console):
    def on_broken_pipe(self) -> None:
        """A job goes on when nobody reads its progress any more. rich would end the process."""
        self.quiet = True


class Progress:
    def __init__(self, enabled: bool) -> None:
        enabled = enabled and is_writer()
        self._console = _Console(stderr=True, quiet=not enabled)
        live = enabled and (self._console.is_terminal or self._console.is_jupyter)
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}"),
            rich.progress.BarColumn(),
            rich.progress.TimeElapsedColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
        )
        self._live, self._task = live, self._bar.add_task("compiling", total=None)

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._live:
            self._bar.stop()

    def show(self, activity: str, done: int = 0, total: int = 1) -> None:
        if self._live:
            self._bar.update(self._task, description=activity, completed=done, total=total + 1e-9)

    def say(self, line: str) -> None:
        if not self._console.quiet:
            self._console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)
