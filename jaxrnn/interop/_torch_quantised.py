"""Widens the weights of PyTorch's dynamically quantised layers to floats."""

import re
from typing import Any

from jaxrnn.interop._peers import comes_from
from jaxrnn.interop._weights import listing

# A layer packs each direction's weights and biases together. A cell packs each product alone.
PACKED = re.compile(r"_all_weight_values\.(?P<index>\d+)\.param|_packed_weight_(?P<product>ih|hh)")


def is_quantised(values: dict[str, Any]) -> bool:
    """Whether any of a layer's entries is packed, or is a quantised tensor."""
    return any(
        PACKED.fullmatch(key) or getattr(value, "is_quantized", False)
        for key, value in values.items()
    )


def widen(values: dict[str, Any], prefix: str, bidirectional: bool | None) -> dict[str, Any]:
    """Returns a quantised layer's entries as the floating layer would store them.

    Args:
        values: The layer's part of a state dict.
        prefix: Where the layer is in the model, for messages.
        bidirectional: Whether the layer runs both ways, or ``None`` if that is not known.
    """
    plain, cell, directions = {}, {}, {}
    for key, value in values.items():
        if not (match := PACKED.fullmatch(key)):
            plain[key] = value
        elif not comes_from("torch", value) or not hasattr(value, "_type"):
            raise ValueError(
                f"{prefix + key!r} must be PyTorch's packed, quantised weights, got "
                f"{type(value).__name__}. Pass the state dict as PyTorch made it, or the module."
            )
        elif match["product"]:
            cell |= _unpack(value, match["product"])
        else:
            directions[int(match["index"])] = _unpack_direction(value)
    if bidirectional is None:
        bidirectional = _runs_both_ways(directions, prefix)
    for index, weights in directions.items():
        layer, side = divmod(index, 1 + bidirectional)
        plain |= {f"{stem}_l{layer}{'_reverse' * side}": v for stem, v in weights.items()}
    return {
        key: value.dequantize() if getattr(value, "is_quantized", False) else value
        for key, value in (plain | cell).items()
    }


def _unpack(packed: Any, product: str) -> dict[str, Any]:
    """Returns the weight of the product ``"ih"`` or ``"hh"``, and its bias if it has one."""
    weight, bias = packed.__getstate__()[0]
    return {f"weight_{product}": weight} | ({} if bias is None else {f"bias_{product}": bias})


def _unpack_direction(packed: Any) -> dict[str, Any]:
    of_input, of_state = packed.__getstate__()[0][-1]
    return _unpack(of_input, "ih") | _unpack(of_state, "hh")


def _runs_both_ways(directions: dict[int, dict[str, Any]], prefix: str) -> bool:
    """Tells layers from directions by the widths of their inputs. The entries are only numbered."""
    widths = [directions[index]["weight_ih"].shape[1] for index in sorted(directions)]
    if not widths or len(widths) % 2:
        return False
    hidden = directions[min(directions)]["weight_hh"].shape[1]
    if widths == [hidden, hidden]:
        keys = (f"{prefix}_all_weight_values.{index}.param" for index in directions)
        raise ValueError(
            f"The quantised weights {listing(keys)} may be two layers or two directions, since "
            "input_size equals hidden_size and a state dict does not say. Pass the module itself."
        )
    return set(widths[1:]) != {hidden}
