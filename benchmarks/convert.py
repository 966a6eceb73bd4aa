"""Times `jaxq convert` and takes its peak memory, beside only reading the source.

Each figure is of a whole process, start-up included. It needs Linux, and room for the checkpoints.
"""

import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np
import typer
from measure import against, print_table

import jaxq
from jaxq._checkpoints.tensor import Tensor

# Each brings every tensor into JAX in turn, with the container's own library, and drops it.
READERS = {
    "safetensors": """
import sys, jax, safetensors
with safetensors.safe_open(sys.argv[1], "numpy") as file:
    for name in file.offset_keys():
        jax.device_put(file.get_tensor(name)).block_until_ready()
""",
    "orbax": """
import sys, jax, numpy, orbax.checkpoint as ocp
saver, as_numpy = ocp.PyTreeCheckpointer(), ocp.RestoreArgs(restore_type=numpy.ndarray)
for name in saver.metadata(sys.argv[1]).item_metadata.tree:
    args = ocp.args.PyTreeRestore({name: 0}, restore_args={name: as_numpy}, partial_restore=True)
    jax.device_put(saver.restore(sys.argv[1], args=args)[name]).block_until_ready()
""",
}
# This only passes the bytes through one buffer, and imports nothing.
RAW_READER = """
import pathlib, sys
path, buffer = pathlib.Path(sys.argv[1]), bytearray(1 << 25)
for name in [path] if path.is_file() else filter(pathlib.Path.is_file, path.rglob("*")):
    with name.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
"""


def write_source(path, container, count, shape, dtype):
    weight = np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)
    tensor = Tensor(shape, weight.dtype, lambda: weight)
    tree = {f"layers.{i}.weight": tensor.map(np.copy, shape, dtype) for i in range(count)}
    jaxq.save(path, tree, to=container)


def evict(path):
    for file in [path] if path.is_file() else filter(pathlib.Path.is_file, path.rglob("*")):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run(*arguments):
    """Seconds, and peak resident gigabytes."""
    # A child's peak starts at its parent's, so a small parent stands between.
    launcher = (
        "import resource, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=s.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-S", "-c", launcher, sys.executable, *arguments]
    start = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return time.perf_counter() - start, int(result.stdout) * 1024 / 1e9


def main(
    format: str = "int4-g32",
    to: str = "safetensors",
    dtype: str = "bfloat16",
    rows: int = 4096,
    columns: int = 4096,
    gigabytes: float = 4.0,
    containers: str = "safetensors,orbax",
    rounds: int = 3,
    cached: bool = False,
    scratch: pathlib.Path | None = None,
):
    """With --cached the source is in the page cache. Otherwise every run reads it from disk."""
    tensor_gb, table = rows * columns * jax.numpy.dtype(dtype).itemsize / 1e9, []
    for container in containers.split(","):
        first_pace = None
        for target_gb in (gigabytes / 10, gigabytes):
            count = max(round(target_gb / tensor_gb), 1)
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                source, out = (pathlib.Path(folder, name).absolute() for name in ("in", "out"))
                write_source(source, container, count, (rows, columns), dtype)
                options = ["--format", format, "--to", to, "--force"]
                commands = {
                    "raw": ["-c", RAW_READER, source],
                    "read": ["-c", READERS[container], source],
                    "convert": ["-m", "jaxq", "convert", source, out, *options],
                }
                results = {name: [] for name in commands}
                for _ in range(rounds):
                    for name, command in commands.items():
                        if not cached:
                            evict(source)
                        results[name].append(run(*command))
            raw, read, convert = (
                statistics.median(s for s, _ in results[name]) for name in commands
            )
            peak, pace = max(gb for _, gb in results["convert"]), convert / count
            first_pace = first_pace or pace
            table.append(
                (
                    container,
                    count * tensor_gb,
                    raw,
                    read,
                    convert,
                    against(read / convert, at_least=0.5),
                    against(pace / first_pace, at_most=1.2),
                    against(peak, at_most=round(1 + 3 * tensor_gb, 2), unit=" GB"),
                )
            )
    headings = (
        "source",
        "GB",
        "raw s",
        "read s",
        "convert s",
        "speed / read",
        "s/GB / small",
        "peak",
    )
    where = "cached" if cached else "from disk"
    print_table(
        f"{rows} x {columns} {dtype} tensors, {where}, to {format} in {to}", headings, table
    )


if __name__ == "__main__":
    typer.run(main)
