"""Handling signals for a while. Only the main thread can, so elsewhere these do nothing."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator

ENDING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")


@contextlib.contextmanager
def handled(names: Iterable[str], handler: Callable[[int], object]) -> Iterator[None]:
    """Handle the named signals with `handler`. One that is ignored, as under `nohup`, stays so."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (getattr(signal, name) for name in names if hasattr(signal, name)):
                if signal.getsignal(number) != signal.SIG_IGN:
                    before = signal.signal(number, lambda received, _: handler(received))
                    stack.callback(signal.signal, number, before or signal.SIG_DFL)
        yield


def _interrupt(number: int) -> None:
    raise KeyboardInterrupt


def as_interrupts() -> contextlib.AbstractContextManager[None]:
    """Make a scheduler's signal, or a closed terminal, clean up as Ctrl-C does."""
    return handled(ENDING, _interrupt)


def ignored() -> contextlib.AbstractContextManager[None]:
    """Ignore the signals that end a program, so that a second Ctrl-C cannot cut a cleanup short."""
    return handled(ENDING, lambda number: None)
