"""Every snippet runs. Those that need another framework are run from tests/peers."""

import pytest

from tests.manual import PAGES_WITH_A_PEER, ROOT, run_page, snippets

PAGES = ["README.md", *(str(page.relative_to(ROOT)) for page in sorted(ROOT.glob("docs/**/*.md")))]


@pytest.mark.parametrize("page", [p for p in PAGES if snippets(p) and p not in PAGES_WITH_A_PEER])
def test_page(page):
    run_page(page)
