"""The cells that docs/cells.md defines, taken from the page itself."""

import re

from tests.manual import snippets

SOURCES = {
    match[1]: block
    for block in snippets("docs/cells.md")
    if (match := re.search(r"^class (\w+)", block, re.MULTILINE))
}
_namespace = {"__name__": __name__}
exec("\n".join(SOURCES.values()), _namespace)

AttentionGRU = _namespace["AttentionGRU"]
ConvLSTM = _namespace["ConvLSTM"]
Sampler = _namespace["Sampler"]
TimedGRU = _namespace["TimedGRU"]
