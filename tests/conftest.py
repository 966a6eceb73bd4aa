import gc

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
gc.set_threshold(50_000)  # tracing makes many objects, and few of them are garbage

# Each draw compiles, so there are few, and they are the same at every run.
hypothesis.settings.register_profile(
    "quick",
    max_examples=20,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.register_profile(
    "deep", hypothesis.settings.get_profile("quick"), max_examples=300
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="module")
def unoptimized():
    """Compiles faster, for modules whose subject is not what the optimizer does to the numerics."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
