"""These tests need the extra ``peers``. They import it plainly, and never skip."""

import os

os.environ["KERAS_BACKEND"] = "jax"
