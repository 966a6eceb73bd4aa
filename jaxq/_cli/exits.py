"""How a command ends when it cannot finish."""

import contextlib
import logging
import signal
import sys
import threading
from collections.abc import Iterator

import typer


@contextlib.contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """Unwinding removes the unfinished draft, which may be large."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, usual)
        yield


@contextlib.contextmanager
def errors_as_one_line() -> Iterator[None]:
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs what it also raises
    try:
        yield
    except BrokenPipeError:  # as after `| head`, which Typer ends quietly
        raise
    except (ImportError, MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        sys.unraisablehook = lambda _: None  # reads that Orbax abandoned would each complain
        # A name from a file may hold escape codes.
        text = "".join(
            c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(str(error).split())
        )
        typer.echo(f"error: {text or 'out of memory'}", err=True)
        raise typer.Exit(1) from None
