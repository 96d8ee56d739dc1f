"""Finds one recurrent layer's entries in a state dict of PyTorch or paddle.nn."""

import re
from typing import Any

from jaxrnn.interop._torch_dropped import raw_weights_of_wrapper
from jaxrnn.interop._torch_quantised import PACKED
from jaxrnn.interop._weights import differ, listing

_STEM = r"(?P<stem>weight_(?:ih|hh|hr)|bias_(?:ih|hh))"
NAME = re.compile(_STEM + r"(?:_l(?P<layer>\d+)(?P<reverse>_reverse)?)?")
# paddle.nn lists each weight a second time, under the cell that owns it.
_PADDLE_CELL = r"(?P<layer>\d+)\.cell(?:_fw|(?P<reverse>_bw))?\."
_PADDLE_NAME = re.compile(_PADDLE_CELL + _STEM)
_REWRITTEN = re.compile(rf"parametrizations\.{_STEM}|(weight|bias)_(ih|hh|hr)\w*_(orig|g|v)$")
_FIRST_WEIGHT = re.compile(
    rf"({_PADDLE_CELL}|_packed_)?weight_(ih|hh)(_l0)?$|_all_weight_values\.0\.param$"
)


def select(state: dict[str, Any], prefix: str) -> tuple[dict[str, Any], str]:
    """Returns the entries under ``prefix`` by PyTorch's names, and the prefix as it was found."""
    for start in (prefix, prefix + "."):
        values = {key[len(start) :]: v for key, v in state.items() if key.startswith(start)}
        if keys := [start + key for key in values if _REWRITTEN.match(key)]:
            raise ValueError(
                f"The entries {listing(keys)} belong to a pruned, normalised or parametrised "
                "weight, whose formula a state dict does not record. Pass the module itself."
            )
        if any(form.fullmatch(key) for key in values for form in (NAME, _PADDLE_NAME, PACKED)):
            values |= raw_weights_of_wrapper(state, start)
            return _without_paddle_names(values, start), start
    ends = filter(None, map(_FIRST_WEIGHT.search, state))
    if working := dict.fromkeys(end.string[: end.start()] for end in ends):
        detail = f"Prefixes that would work: {listing(working)}."
    else:
        detail = f"No prefix would work; its keys are {listing(state)}."
    raise ValueError(
        f"The state dict has no weight_ih_l0 or weight_ih under prefix={prefix!r}. {detail}"
    )


def _without_paddle_names(values: dict[str, Any], prefix: str) -> dict[str, Any]:
    plain = {key: value for key, value in values.items() if not _PADDLE_NAME.fullmatch(key)}
    for key, value in values.items():
        if match := _PADDLE_NAME.fullmatch(key):
            name = f"{match['stem']}_l{match['layer']}{'_reverse' if match['reverse'] else ''}"
            if differ(prefix + name, plain.setdefault(name, value), value):
                raise ValueError(
                    f"{prefix + key!r} and {prefix + name!r} are paddle.nn's two names for one "
                    "weight, but hold different values."
                )
    return plain
