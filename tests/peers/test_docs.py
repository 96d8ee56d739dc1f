import jax
import pytest

from tests import manual


@pytest.mark.parametrize("page", manual.PAGES_WITH_A_PEER)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"):  # which Keras relies on
        manual.run_page(page)
