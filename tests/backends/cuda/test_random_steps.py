"""The compiler's random steps. ``JAXRNN_RANDOM_CUDA_STEPS=first:count`` chooses the seeds."""

import os

import pytest

from tests.backends.cuda.selection import WHOLE
from tests.compiler.reference import compare
from tests.compiler.test_random_steps import SUBSETS, make

_SEEDS = os.environ.get("JAXRNN_RANDOM_CUDA_STEPS", "0:30" if WHOLE else "0:3")
FIRST, COUNT = map(int, _SEEDS.split(":"))


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_random_step(seed, kernel):
    step = make(seed)
    print(step)  # pytest shows it for a failure
    if step.mixes_rows:
        with pytest.raises(ValueError, match=f"cannot take this call.*random step {seed}"):
            compare(step.call, kernel)
    elif seed % 5 == 4:
        compare(step.call, kernel, wrt=SUBSETS[seed // 5 % len(SUBSETS)])
    else:
        compare(step.call, kernel)
