"""The C++ against NumPy: through XLA, and alone under sanitizers and an Arm emulator."""

import pathlib
import runpy
import shutil
import subprocess

import jax
import numpy as np
import pytest
from native_cases import random_case
from support import needs_native

from jaxq._kernels import native
from jaxq._kernels.native import INSTRUCTION_SETS, library

HERE = pathlib.Path(__file__).parent
COMPILE = runpy.run_path(str(HERE.parent.parent / "native" / "compile.py"))
WARNINGS = ["-Wall", "-Wextra", "-Werror"]

pytestmark = needs_native


def through_xla(case, instruction_set="portable"):
    library()  # registers the handler
    options = case.options._replace(instruction_set=INSTRUCTION_SETS.index(instruction_set))
    operands, shapes = [*case.operands.values()], [case.expected.shape]
    return np.asarray(
        *native.custom_call(shapes, operands[:3], [operands[3:]], options, case.table)
    )


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_every_element_in_ragged_shapes(instruction_set):
    if instruction_set not in library().instruction_sets:
        with pytest.raises(jax.errors.JaxRuntimeError, match="does not have the instruction set"):
            through_xla(random_case(0), instruction_set)
        return
    for case in map(random_case, range(84)):
        case.check(through_xla(case, instruction_set))


def test_bfloat16_dots_run_or_are_refused():
    cases = [random_case(seed, bfloat16_dots=True) for seed in range(24)]
    if not library().has_bfloat16_dots:
        with pytest.raises(jax.errors.JaxRuntimeError, match="has no BF16 dots"):
            through_xla(cases[0])
        return
    for case in cases:
        case.check(through_xla(case, "avx512_vnni"))


def cases_with(operand):
    return (case for case in map(random_case, range(999)) if case.operands[operand] is not None)


@pytest.mark.parametrize("operand", random_case(0).operands)
def test_a_wrong_shape_or_dtype_is_refused(operand):
    case = next(cases_with(operand))
    x = case.operands[operand]
    longer = [np.concatenate([x] * 9, axis) for axis in range(3)]
    for wrong in (*longer, x.astype("int16"), x[0], np.stack([x] * 9)):
        with pytest.raises(jax.errors.JaxRuntimeError, match="jaxq's native product"):
            through_xla(case._replace(operands=case.operands | {operand: wrong}))


def test_a_wrong_option_is_refused():
    floats, integers = random_case(16), next(cases_with("x_scale"))
    for name in native.Options._fields[1:]:
        case = integers if name == "group" else floats
        with pytest.raises(jax.errors.JaxRuntimeError, match="jaxq's native product"):
            through_xla(case._replace(options=case.options._replace(**{name: -999})))


def run_alone(command, instruction_set, seeds, bfloat16_dots=False):
    """Each case runs on one thread, and twice in one call on five, and must give the same bits."""
    cases, stream = [random_case(seed, bfloat16_dots) for seed in seeds], []
    for case in cases:
        options = case.options._replace(instruction_set=INSTRUCTION_SETS.index(instruction_set))
        stream += [np.int64([*options, case.table.size]), case.table]
        for x in (*case.operands.values(), np.zeros(case.expected.shape, "f4")):
            x = np.zeros((0, 0, 0), "f4") if x is None else x
            stream += [np.int64([native._TYPES.index(x.dtype.name), *x.shape]), x]
    result = subprocess.run(
        command, input=b"".join(x.tobytes() for x in stream), stdout=subprocess.PIPE
    )
    assert result.returncode == 0
    left = np.frombuffer(result.stdout, np.float32)
    for case in cases:
        alone, *threaded, left = np.split(left, case.expected.size * np.arange(1, 4))
        case.check(alone.reshape(case.expected.shape))
        np.testing.assert_array_equal(threaded, [alone, alone])


def empty_kernels(folder, instruction_sets):
    """A source file that stands in for kernels which never run, and take minutes to compile."""
    names = ", ".join(f"{name}_kernels{{}}" for name in instruction_sets)
    path = folder / "empty.cc"
    path.write_text(f'#include "product.h"\nnamespace jaxq {{ extern const Kernels {names}; }}')
    return path


@pytest.mark.toolchain
@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_under_sanitizers(sanitizer, tmp_path):
    flags = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-O1"]
    unrun = [name for name in INSTRUCTION_SETS if name not in library().instruction_sets]
    driver, link = tmp_path / "driver", [empty_kernels(tmp_path, unrun)]
    COMPILE["compile_with"](HERE / "native_driver.cc", driver, ["g++", *flags], link, unrun)
    for instruction_set in library().instruction_sets:
        run_alone([driver], instruction_set, range(100 if sanitizer == "thread" else 600))


@pytest.mark.toolchain
def test_with_clang(tmp_path):
    COMPILE["compile_with"](HERE / "native_driver.cc", tmp_path / "driver", ["clang++", *WARNINGS])
    for instruction_set in library().instruction_sets:
        run_alone([tmp_path / "driver"], instruction_set, range(300))


@pytest.mark.toolchain
@pytest.mark.parametrize("name", ["AVX512", "AVX512_VNNI"])
def test_avx512_in_software(name, tmp_path):
    """With SIMDe's intrinsics, in the place of the portable kernels."""
    has_all = name == "AVX512" or library().has_bfloat16_dots
    if name.lower() in library().instruction_sets and has_all:
        pytest.skip("this machine runs it in hardware")
    flags = ["-std=c++17", "-O1", "-w", "-Wno-psabi", "-fno-strict-aliasing", "-pthread"]
    sources, driver = COMPILE["SOURCES"], tmp_path / "driver"
    others = empty_kernels(tmp_path, [each for each in INSTRUCTION_SETS if each != "portable"])
    files = [HERE / "native_driver.cc", others, *sources.glob("*.cc")]
    files.remove(sources / "ffi.cc")
    flags += [f"-DJAXQ_{name}", "-DJAXQ_KERNELS=portable_kernels"]
    flags += [f"-I{HERE / 'emulated_avx512'}"]
    subprocess.run(["g++", *flags, f"-I{sources}", *files, "-o", driver], check=True)
    run_alone([driver], "portable", range(400))
    if name == "AVX512_VNNI":
        run_alone([driver], "portable", range(60), bfloat16_dots=True)


@pytest.mark.toolchain
def test_on_arm(tmp_path):
    assert shutil.which("qemu-aarch64"), "install qemu-user and g++-aarch64-linux-gnu"
    compiler = ["aarch64-linux-gnu-g++", *WARNINGS]
    COMPILE["compile_with"](HERE / "native_driver.cc", tmp_path / "driver", compiler, ["-static"])
    run_alone(["qemu-aarch64", "-cpu", "max", tmp_path / "driver"], "neon", range(300))
    # This core has no dot product instructions.
    run_alone(["qemu-aarch64", "-cpu", "cortex-a53", tmp_path / "driver"], "portable", range(56))
