"""Compiles the native kernels. Run it to rebuild them in a checkout."""

import concurrent.futures
import importlib.util
import os
import pathlib
import shlex
import subprocess
import tempfile
from collections.abc import Sequence

SOURCES = pathlib.Path(__file__).resolve().parent
LIBRARY = SOURCES.parent / "jaxq" / "_kernels" / "native_kernels.so"

_FLAGS = [
    *("-std=c++17", "-O3", "-ffp-contract=fast", "-fno-strict-aliasing"),
    *("-fPIC", "-fvisibility=hidden", "-pthread"),
]
_FOR_EVERY_CPU = ["check.cc", "multiply.cc", "parallel.cc", "plan.cc"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, *(f"-mavx512{part}" for part in ("f", "bw", "dq", "vl"))]
_INSTRUCTION_SETS = {
    "x86_64": {"avx2": _AVX2, "avx512": _AVX512, "avx512_vnni": [*_AVX512, "-mavx512vnni"]},
    **{name: {"neon": ["-march=armv8.2-a+dotprod"]} for name in ("aarch64", "arm64")},
}


def default_compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "c++"))


def compile_with(
    main: pathlib.Path,
    output: pathlib.Path,
    compiler: Sequence[str],
    link: Sequence[str] = (),
    without: Sequence[str] = (),
) -> None:
    """Links `main` with the kernels for each instruction set of the compiler's target.

    `link` must define the kernels of those that it is built `without`.
    """

    def run(*args: object) -> str:
        command = [compiler[0], *_FLAGS, *compiler[1:], f"-I{SOURCES}", *map(str, args)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    # The linker keeps the first copy of an inline function, so what every CPU can run goes first.
    units: list[list[object]] = [[main]]
    units += ([SOURCES / name] for name in _FOR_EVERY_CPU)
    machine = run("-dumpmachine").split("-")[0]
    for name, flags in {"portable": [], **_INSTRUCTION_SETS.get(machine, {})}.items():
        names = f"-DJAXQ_{name.upper()}", f"-DJAXQ_KERNELS={name}_kernels"
        if name not in without:
            units.append([SOURCES / "kernels.cc", *names, *flags])
    with tempfile.TemporaryDirectory() as folder, concurrent.futures.ThreadPoolExecutor() as pool:
        objects = [f"{folder}/{i}.o" for i in range(len(units))]
        list(pool.map(lambda unit, to: run("-c", *unit, "-o", to), units, objects))
        run(*objects, *link, "-o", output)


def build_library() -> None:
    """It loads in the jaxlib whose headers it was built with, and in every later one."""
    jaxlib = importlib.util.find_spec("jaxlib")
    if jaxlib is None or not jaxlib.submodule_search_locations:
        raise FileNotFoundError("jaxlib, which has the FFI headers, is not installed")
    headers = pathlib.Path(jaxlib.submodule_search_locations[0], "include")
    compiler = [*default_compiler(), "-isystem", str(headers)]
    # Another process may be loading the library, or building it too.
    with tempfile.TemporaryDirectory(dir=SOURCES) as folder:
        built = pathlib.Path(folder, LIBRARY.name)
        compile_with(SOURCES / "ffi.cc", built, compiler, ["-shared"])
        built.replace(LIBRARY)


if __name__ == "__main__":
    build_library()
