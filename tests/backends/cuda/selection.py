"""Marks the tests that run only with ``JAXRNN_TEST_CUDA=1``, which ``make test-cuda`` sets."""

import os

import pytest

WHOLE = bool(os.environ.get("JAXRNN_TEST_CUDA"))
thorough = pytest.mark.skipif(not WHOLE, reason="`make test-cuda` runs it")


def some(quick, names):
    """The ``names`` as parameters, of which the ordinary run takes only the ``quick`` ones."""
    assert set(quick) <= set(names)
    return [pytest.param(name, marks=() if name in quick else thorough) for name in names]
