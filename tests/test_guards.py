"""Takes away each guard against XLA's rewrites of float arithmetic, and expects a test to fail.

The tests are those of `numerics/test_exact.py`. Only JAX before 0.12 regroups products on a CPU,
so run this on the oldest JAX too.
"""

import ast
import collections
import functools
import inspect
import pathlib
import runpy
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest

from jaxq._numerics import exact, scales
from jaxq.dtypes import _float32 as f32

ROOT = pathlib.Path(__file__).parent.parent
TESTS = runpy.run_path(str(ROOT / "tests" / "numerics" / "test_exact.py"))


class Test(NamedTuple):
    """One case of a test. JAX from version `until` on no longer makes the rewrite on a CPU."""

    __test__ = False
    name: str
    args: tuple = ()
    until: tuple = (99,)

    def expect_failure(self):
        if jax.__version_info__ >= self.until:
            pytest.skip(f"only JAX before {self.until} needs this guard on a CPU")
        with pytest.raises(AssertionError):
            TESTS[f"test_{self.name}"](*self.args)


def regrouping(name, *args):
    return Test(name, args, until=(0, 12))


def dividing(quantizer):
    return Test("no_quantizer_uses_the_devices_own_division", (quantizer,))


# Each guard's module, and what is left without it.
GUARDS = {
    "opaque": (f32, lambda x: x),
    "unfused": (f32, lambda x: x),
    "multiply": (exact, jnp.multiply),
    "divide": (exact, lambda x, y: jnp.divide(x, y).astype(jnp.float32)),
}
# By guard and function, the test for each use from left to right, or why a CPU can have none.
USES = {
    "opaque": {
        "_float32.widen": ["for GPUs, where XLA drops a cast to float16 and back"],
        "coding.apply_scale": [
            regrouping("a_fixed_point_unit_is_not_moved_onto_a_tiny_scale", False)
        ],
        "coding.remove_scale": [regrouping("a_reciprocal_scale_is_not_regrouped")],
        "decode._materialized_affine": ["for speed: it keeps the grids inside a branch"],
        "dequantize._equation": [
            regrouping("a_fixed_point_unit_is_not_moved_onto_a_tiny_scale", True),
        ],
        "dequantize._times_e8m0": [regrouping("an_export_keeps_subnormal_results")],
        "exact._divide_on_cpu": [
            Test("two_divisions_are_not_joined", (is_scalar,)) for is_scalar in (True, True, False)
        ],
        "exact.multiply": [regrouping("a_product_is_not_regrouped")] * 2,
        "hadamard.rotate": [regrouping("a_rotation_sums_rounded_products")],
        "scales.with_tensor_scale": [regrouping("the_two_scales_are_multiplied_first")],
        "transforms.to_floats": [regrouping("an_input_scale_is_not_regrouped")],
    },
    "unfused": {
        "dequantize._equation": [Test("an_offset_is_added_to_a_rounded_product", (True,))],
        "exact.multiply": [Test("a_product_is_not_fused_with_a_sum")],
        "exact.rounded": [Test("a_rounded_product_is_not_fused_with_a_sum", ("float32",))],
        "hadamard.rotate": [
            "for back ends that fuse a product which two sums use. That for x86 does not"
        ],
        "qarray._decoded": [Test("an_offset_is_added_to_a_rounded_product", (False,))],
    },
    "multiply": {
        "kleidiai._quantize": [regrouping("kleidiais_product_is_not_regrouped")],
        "rocke.dequantize": [Test("rockes_products_are_rounded_alone")],
        "rocke.quantize": [regrouping("rockes_products_are_rounded_alone")],
    },
    "divide": {
        "coding.remove_scale": [dividing("jaxq")] * 3,
        "coreai._quantize": [dividing("coreai")] * 4,
        "hipdnn._ceiling_scale": [dividing("hipdnn")] * 2,
        "kleidiai._fit": [dividing("kleidiai")] * 5,
        "kleidiai._reciprocal": [dividing("kleidiai")],
        "scales._tensor_scale": [dividing("jaxq")],
        "scales.choose_scales": [dividing("jaxq")] * 4,
        "search._search_scales": [dividing("jaxq")],
        "search._with_zero_point": [dividing("jaxq")],
        "search.with_table": ["for accelerators, so that they fill the same histogram"] * 2,
        "tables.encode_learned": [dividing("table")],
    },
}
# Functions that are guards as a whole, each with the plain arithmetic that it stands for.
FUNCTIONS = {
    "divide": (exact, jnp.divide, Test("a_divisor_does_not_become_a_reciprocal")),
    "multiply": (exact, jnp.multiply, Test("a_product_is_not_fused_with_a_sum")),
    "widen": (
        f32,
        lambda x: x.astype("float32"),
        Test("widening_keeps_the_rounding_before_it", ("bfloat16",)),
    ),
    **{
        name: (module, plain, Test("subnormals_are_not_flushed"))
        for module, name, plain in [
            (exact, "saturate", lambda x, dtype: x.clip(-f32.LARGEST, f32.LARGEST)),
            (exact, "divide_by_power_of_two", lambda x, n: x * f32.power_of_two(-n)),
            (exact, "multiply_by_power_of_two", lambda x, n: x * f32.power_of_two(n + 1) / 2),
            (scales, "block_amax", lambda x, block: jnp.abs(x).max(keepdims=True)),
        ]
    },
}


@functools.cache
def find_uses(guard):
    """By "module.function": the file, last line and last column of each use."""
    module, found = GUARDS[guard][0], collections.defaultdict(list)
    qualified = f"{'f32' if module is f32 else 'exact'}.{guard}"
    for path in (ROOT / "jaxq").rglob("*.py"):
        if guard not in (source := path.read_text("utf-8")):
            continue
        tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module == module.__name__:
                assert guard not in [alias.name for alias in node.names], f"write {qualified}"
        spelling = guard if path.samefile(module.__file__) else qualified
        for top in tree.body:
            for function in top.body if isinstance(top, ast.ClassDef) else [top]:
                uses = [
                    (path, node.end_lineno, node.end_col_offset)
                    for node in ast.walk(function)
                    if guard in (getattr(node, "attr", None), getattr(node, "id", None))
                    if ast.unparse(node) == spelling
                ]
                if uses:
                    found[f"{path.stem}.{getattr(function, 'name', '')}"] += sorted(uses)
    return found


@pytest.fixture
def fresh_caches():
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize("guard", GUARDS)
def test_every_use_is_listed(guard):
    found = {function: len(uses) for function, uses in find_uses(guard).items()}
    assert found == {function: len(tests) for function, tests in USES[guard].items()}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("guard", "function", "index"),
    [
        (guard, function, index)
        for guard, functions in USES.items()
        for function, tests in functions.items()
        for index, test in enumerate(tests)
        if isinstance(test, Test)
    ],
)
def test_a_test_fails_without_one_use(guard, function, index, monkeypatch, fresh_caches):
    (module, plain), removed = GUARDS[guard], find_uses(guard)[function][index]
    real, reached = getattr(module, guard), []

    def look_up(name):
        """Python calls a module's `__getattr__` for a name that it lacks."""
        if name != guard:
            raise AttributeError(name)
        caller = inspect.getframeinfo(sys._getframe(1), context=0)
        place = caller.positions.end_lineno, caller.positions.end_col_offset
        reached.append((pathlib.Path(caller.filename), *place) == removed)
        return plain if reached[-1] else real

    monkeypatch.delattr(module, guard)
    monkeypatch.setattr(module, "__getattr__", look_up, raising=False)
    USES[guard][function][index].expect_failure()
    assert any(reached)


@pytest.mark.thorough
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_test_fails_with_plain_arithmetic(name, monkeypatch, fresh_caches):
    module, plain, test = FUNCTIONS[name]
    monkeypatch.setattr(module, name, plain)
    test.expect_failure()
