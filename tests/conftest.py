import gc

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
gc.set_threshold(50_000)  # tracing makes many objects, and few of them are garbage


@pytest.fixture(scope="module")
def unoptimized():
    """Compiles faster, for modules whose subject is not what the optimizer does to the numerics."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
