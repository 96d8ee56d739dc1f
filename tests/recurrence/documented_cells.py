"""The cells that docs/cells.md defines, taken from the page itself."""

import pathlib
import re

_PAGE = (pathlib.Path(__file__).parents[2] / "docs" / "cells.md").read_text()
SOURCES = {
    match[1]: block
    for block in re.findall(r"```python\n(.*?)```", _PAGE, re.DOTALL)
    if (match := re.search(r"^class (\w+)", block, re.MULTILINE))
}
_namespace = {"__name__": __name__}
exec("\n".join(SOURCES.values()), _namespace)

AttentionGRU = _namespace["AttentionGRU"]
ConvLSTM = _namespace["ConvLSTM"]
Sampler = _namespace["Sampler"]
TimedGRU = _namespace["TimedGRU"]
