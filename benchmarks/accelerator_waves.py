"""Runs each row of a benchmark in a process of its own, so that a crash or a hang costs one row.

The rows of a wave compile and check themselves side by side. Compiling uses the device too, so
they are timed only when all are ready, one at a time.
"""

import faulthandler
import multiprocessing
import os
import pathlib
import signal
import tempfile
import time
import traceback

import jax

from jaxq._tuning.trials import one_line, race

# The server imports JAX once for all rows, and never starts a back end.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["jaxq", "rich.table", "typer"])
_LOG_CHARACTERS = 4000


def run_wave(rows, scratch, timeout, seconds_left=float("inf")):
    """Yields each name with its result, but for rows that are not ready in `seconds_left`.

    `rows` maps names to functions that give (facts, contenders to time). Facts with a "status"
    end the row. Compiled programs are shared through the folder `scratch`.
    """
    end, workers, ready = time.monotonic() + min(timeout, seconds_left), {}, {}
    try:
        for name, prepare in rows.items():
            workers[name] = _Worker(prepare, scratch)
        for name, worker in workers.items():
            facts = worker.answer(end - time.monotonic())
            if "status" not in facts:
                ready[name] = facts
                continue
            worker.stop()
            if facts["status"] != "timed out" or timeout <= seconds_left:
                yield name, facts
        for name, facts in ready.items():
            facts |= workers[name].answer(timeout, ask=True)
            workers[name].stop()
            yield name, facts
    finally:
        for worker in workers.values():
            worker.stop()


class _Worker:
    def __init__(self, prepare, scratch):
        self.log = pathlib.Path(tempfile.mkdtemp(dir=scratch), "log")
        self.log.touch()
        self.pipe, theirs = _CONTEXT.Pipe()
        self.process = _CONTEXT.Process(target=_work, args=(prepare, theirs, self.log, scratch))
        self.process.start()
        theirs.close()

    def answer(self, seconds, ask=False):
        try:
            if ask:
                self.pipe.send("time")
            facts = self.pipe.recv() if self.pipe.poll(max(seconds, 0)) else {"status": "timed out"}
        except (EOFError, OSError):
            self.process.join(10)
            code = self.process.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            facts = {"status": "crashed", "note": cause}
        if facts.get("status", "ok") != "ok":
            facts["log"] = self.log.read_text(errors="replace")[-_LOG_CHARACTERS:]
        return facts

    def stop(self):
        self.process.kill()
        self.process.join(10)  # a TPU is not free until its process is gone


def _work(prepare, pipe, log, scratch):
    start, output = time.monotonic(), os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable(all_threads=False)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax.config.update("jax_compilation_cache_dir", os.path.join(scratch, "programs"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    try:
        facts, contenders = prepare()
        pipe.send(facts | {"prepare_seconds": round(time.monotonic() - start, 1)})
        pipe.recv()
        ms = {name: ms / facts.get("repeats", 1) for name, ms in race(contenders).items()}
        pipe.send({"status": "ok", **ms})
    except Exception as failure:  # a compiler may raise anything
        traceback.print_exc()
        pipe.send({"status": "failed", "note": one_line(failure)})
