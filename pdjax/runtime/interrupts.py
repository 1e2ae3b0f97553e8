"""Ctrl-C and SIGTERM: making sure that they arrive, and that they wait where work would be lost."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn


class Terminated(KeyboardInterrupt):
    """SIGTERM, which is how a scheduler says that a job's time is up."""


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """SIGTERM acts as Ctrl-C does, unless the program has its own use for it."""
    unused = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    with _handling({signal.SIGTERM: _terminate} if unused else {}), _repeating_lost_interrupts():
        yield


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """A first signal waits for the block to end. A second does not."""
    found = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    usual: dict[int, Any] = {number: each for number, each in found.items() if callable(each)}
    waiting: list[int] = []

    def wait(number: int, frame: Any) -> None:
        if waiting:
            usual[waiting.pop()](number, frame)
        else:
            waiting.append(number)

    with _handling(dict.fromkeys(usual, wait)):
        yield
    for number in waiting:
        usual[number](number, None)


def _terminate(number: int, frame: Any) -> NoReturn:
    raise Terminated


def _gets_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def _handling(handlers: dict[int, Callable[[int, Any], None]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for number, handler in handlers.items() if _gets_signals() else ():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextlib.contextmanager
def _repeating_lost_interrupts() -> Iterator[None]:
    """Python drops an interrupt that lands in a destructor or in a callback of the collector.

    JAX has such a callback, and while it traces, about one Ctrl-C in four lands there.
    """
    usual = sys.unraisablehook

    def hook(dropped: Any) -> None:
        if issubclass(dropped.exc_type, KeyboardInterrupt):
            number = signal.SIGTERM if dropped.exc_type is Terminated else signal.SIGINT
            threading.Timer(0.01, signal.raise_signal, [number]).start()
        else:
            usual(dropped)

    if not _gets_signals():
        yield
        return
    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = usual
