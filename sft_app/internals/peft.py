"""Every use of a private name of peft."""

from typing import Any


def adapter_is_transposed(adapter: Any) -> bool:
    """Whether an adapter on fused experts adds (B @ A).T to each. In older versions, it always does."""
    return not getattr(adapter, "_did_swap_in_out_features", False)
