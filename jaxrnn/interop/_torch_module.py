"""Reads from a live PyTorch module the weights that its next call would use."""

from typing import Any

from jaxrnn.interop._peers import definer, require
from jaxrnn.interop._weights import listing


def read_module(model: Any, prefix: str) -> tuple[dict[str, Any], str, float]:
    """Returns the weights, nonlinearity and dropout rate of the layer at ``prefix``."""
    module = _find(model, prefix)
    values = dict(module.state_dict())
    for name in getattr(module, "parametrizations", ()):
        stored = f"parametrizations.{name}."
        values = {key: value for key, value in values.items() if not key.startswith(stored)}
        values[name] = getattr(module, name)

    # These three write a plain attribute just before each call, so what it holds may be stale.
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, require("torch.nn.utils.prune").BasePruningMethod):
            name, parts, value = hook._tensor_name, ("orig", "mask"), hook.apply_mask(module)
        elif isinstance(hook, require("torch.nn.utils.weight_norm").WeightNorm):
            name, parts, value = hook.name, ("g", "v"), hook.compute_weight(module)
        elif isinstance(hook, require("torch.nn.utils.spectral_norm").SpectralNorm):
            value = hook.compute_weight(module, do_power_iteration=False)
            name, parts = hook.name, ("orig", "u", "v")
        else:
            continue
        for part in parts:
            del values[f"{name}_{part}"]
        values[name] = value
    return values, getattr(module, "nonlinearity", "tanh"), getattr(module, "dropout", 0.0)


def _find(model: Any, prefix: str) -> Any:
    nn = require("torch.nn")
    kinds = (nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell)
    modules = dict(model.named_modules(remove_duplicate=False))
    module = modules.get(prefix.removesuffix("."))
    if definer(module, "forward") in kinds:
        return module

    def where(name: str) -> str:
        return name and name + "."

    working = [where(name) for name, m in modules.items() if definer(m, "forward") in kinds]
    quantised = [
        f"{type(m).__name__} at {where(name)!r}"
        for name, m in modules.items()
        if type(m).__module__.startswith("torch.ao.nn.quantiz") and hasattr(m, "hidden_size")
    ]
    if isinstance(module, kinds):
        hint = " It overrides forward; pass its state_dict() if it still computes the same."
    elif quantised:
        hint = f" Quantised layers cannot be imported: {', '.join(quantised)}."
    else:
        hint = "" if working else " For a TorchScript model, pass its state_dict()."
    got = "nothing" if module is None else type(module).__name__
    raise ValueError(
        f"prefix={prefix!r} must lead to one of torch.nn's {', '.join(k.__name__ for k in kinds)}, "
        f"got {got}.{hint} Prefixes that would work: {listing(working)}."
    )
