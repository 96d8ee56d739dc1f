import jax
import pytest

from tests.interop import support


@pytest.mark.parametrize("page", support.PAGES_WITH_A_PEER)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"):  # which Keras relies on
        support.run_page(page)
