"""Reads weight-dropped layers (Merity et al., 2018), which train ``<name>_raw`` for ``<name>``."""

import re
from collections.abc import Mapping
from typing import Any

from jaxrnn.interop._warnings import warn
from jaxrnn.interop._weights import differ

_RAW = re.compile(r"(?P<name>(weight|bias)_(ih|hh|hr)(_l\d+(_reverse)?)?)_raw")


def raw_weights_of_wrapper(entries: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Finds the raw weights that a wrapper keeps for the layer which it holds as ``module``."""
    if not f".{prefix}".endswith(".module."):
        return {}
    outer = prefix.removesuffix("module.")
    own = {key[len(outer) :]: value for key, value in entries.items() if key.startswith(outer)}
    return {key: value for key, value in own.items() if _RAW.fullmatch(key)}


def without_dropout(values: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Puts each raw weight in the place of the copy that the last call dropped entries from."""
    kept = {key: value for key, value in values.items() if not _RAW.fullmatch(key)}
    for match in filter(None, map(_RAW.fullmatch, values)):
        name, raw = match["name"], values[match.string]
        if name in kept and differ(prefix + name, kept[name], raw):
            warn(
                f"{prefix + name!r} differs from {match.string!r}. It is taken to be a copy left "
                f"by weight dropout, and {match.string!r} is imported, as evaluation would use it."
            )
        kept[name] = raw
    return kept
