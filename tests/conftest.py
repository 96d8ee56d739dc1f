"""Settings for every test: strict broadcasting, and several CPU devices for the sharding tests."""

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
# Most programs here run once on tiny arrays, so LLVM's optimisations cost more than they save.
jax.config.update("jax_disable_most_optimizations", True)

# `pytest --hypothesis-profile=long` tries many more calls.
for name, count in (("long", 400), ("quick", 12)):
    hypothesis.settings.register_profile(
        name,
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
hypothesis.settings.load_profile("quick")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def optimised():
    """Compiles as users' programs are compiled."""
    jax.clear_caches()
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)
