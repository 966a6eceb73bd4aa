"""How a command warns, and how it ends when it cannot finish."""

import contextlib
import logging
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator

import typer


@contextlib.contextmanager
def exiting_on_signals() -> Iterator[Callable[[], None]]:
    """Unwinding removes the unfinished draft, which may be large.

    Python drops an exception that a signal raises inside a garbage collector's callback, such as
    JAX's. The function that is yielded raises it again.
    """
    received: list[int] = []

    def exit_if_signalled() -> None:
        if received:
            sys.exit(128 + received[0])

    def receive(number: int, _: object) -> None:
        received.append(number)
        exit_if_signalled()

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is not signal.SIG_IGN:
                    stack.callback(signal.signal, number, signal.signal(number, receive))
        yield exit_if_signalled


@contextlib.contextmanager
def errors_as_one_line() -> Iterator[None]:
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs what it also raises
    try:
        yield
    except BrokenPipeError:  # as after `| head`, which Typer ends quietly
        raise
    except (ImportError, MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        sys.unraisablehook = lambda _: None  # reads that Orbax abandoned would each complain
        typer.echo(f"error: {_one_line(error) or 'out of memory'}", err=True)
        raise typer.Exit(1) from None


@contextlib.contextmanager
def warnings_as_lines() -> Iterator[None]:
    """Shown once each, and only on success, so that an error stands alone."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for text in dict.fromkeys(_one_line(warning.message) for warning in caught):
        typer.echo(f"warning: {text}", err=True)


def _one_line(message: object) -> str:
    """A name from a file may hold escape codes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(str(message).split()))
