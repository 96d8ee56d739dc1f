import pytest

from tests.interop import support

PAGES = sorted({path.name for path in support.PAGES.glob("*.md")} - {*support.PAGES_WITH_A_PEER})


@pytest.mark.parametrize("page", PAGES)
def test_page(page):
    support.run_page(page)
