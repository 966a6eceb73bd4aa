"""What this machine can do at best, on all its cores."""

import concurrent.futures
import os
import pathlib
import subprocess
import tempfile

import numpy as np

HERE = pathlib.Path(__file__).resolve().parent


def reader(size):
    """NumPy's maximum of this many bytes, on every core."""
    pieces = np.array_split(np.ones(size // 4, np.int32), os.cpu_count())
    pool = concurrent.futures.ThreadPoolExecutor(len(pieces))
    return lambda: list(pool.map(np.max, pieces))


def integer_peak(instruction_set):
    """Multiply-adds a second, with the x86 kernels' own dot instruction. None on other CPUs."""
    if not instruction_set.startswith("avx"):
        return None
    with tempfile.TemporaryDirectory() as folder:
        flags = "-std=c++17", "-O2", "-march=native", f"-DJAXQ_{instruction_set.upper()}"
        program, sources = f"{folder}/peaks", (f"-I{HERE.parent / 'native'}", HERE / "peaks.cc")
        subprocess.run(["c++", *flags, *sources, "-o", program], check=True)
        runs = [subprocess.Popen(program, stdout=subprocess.PIPE) for _ in range(os.cpu_count())]
        return sum(float(run.communicate()[0]) for run in runs)
