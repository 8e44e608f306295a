"""The attention function that transformers models call. An argument is either implemented or refused."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from sft_app.model.attention.current import current_pack
from sft_app.model.attention.segments import AttentionTerms
from sft_app.model.attention.spans import MaskFunction, Span, find_spans, window_of, with_spans
from sft_app.model.traits import NotPackable

# transformers treats a name with "flash" in it specially.
IMPLEMENTATION = "sft_app_packed"

# Arguments that models pass along, and that have no part in attention itself.
_UNRELATED = {
    "cache_position",
    "logits_to_keep",
    "output_router_logits",
    "position_embeddings",
    "position_ids",
    "return_dict",
    "use_cache",
}
_WHOLE = (slice(None), slice(0, None))


class MaskRequest:
    """Replaces the mask that a model asked for. Some families state their window nowhere else."""

    def __init__(self, window: int | None, spans: list[Span] | None = None) -> None:
        self.window, self.spans = window, spans

    def __getitem__(self, index: tuple[slice, ...]) -> "MaskRequest":
        """Gemma 4 takes the rows that it needs logits for, which in training are all."""
        if not (isinstance(index, tuple) and all(isinstance(part, slice) and part in _WHOLE for part in index)):
            raise NotPackable("it edits the attention mask")
        return self


def _mask_request(mask_function: MaskFunction, local_size: int | None = None, **_: Any) -> MaskRequest:
    if (pack := current_pack()) and pack.has_images:
        window = local_size or window_of(mask_function, pack.segments.offsets[-1], pack.segments.cu_seqlens.device)
        return MaskRequest(window, find_spans(mask_function, pack.segments, window))
    # A chunk size also arrives as `local_size`. Samples longer than a chunk are never packed, so it cuts nothing.
    return MaskRequest(local_size)


@torch.compiler.disable  # type: ignore[untyped-decorator]  # boundaries differ in every pack, and would recompile
def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if (pack := current_pack()) is None:
        raise NotPackable("its attention runs outside its forward pass")
    if attention_mask is not None and not isinstance(attention_mask, MaskRequest):
        raise NotPackable("it builds an attention mask of its own")
    if is_causal is False:
        raise NotPackable("its attention is not causal")
    if unknown := [name for name, given in others.items() if name not in _UNRELATED and _is_set(given)]:
        raise NotPackable(f"its attention takes an argument that is not implemented: {', '.join(unknown)}")
    segments, backend = pack.segments, pack.backend
    if not (len(query) == 1 and query.shape[2] == key.shape[2] == pack.tokens):
        raise NotPackable("its attention covers other tokens than cu_seqlens does")
    used = {"dropout": dropout, "softcap": softcap, "sinks": s_aux is not None}
    if lacking := [name for name, given in used.items() if given and name not in backend.features]:
        raise NotPackable(f"the {backend.name} back end has no {lacking[0]} (model.attention=portable has)")

    # The model's eager attention obeys the mask, so the mask wins where both give a window.
    window = sliding_window if attention_mask is None else attention_mask.window
    terms = AttentionTerms(query.shape[3] ** -0.5 if scaling is None else scaling, window, softcap, dropout, s_aux)
    # Not t[0], whose backward pass would copy the gradient into zeros.
    query, key, value = (t.squeeze(0).transpose(0, 1).to(pack.dtype) for t in (query, key, value))
    pack.attention_calls += 1
    with torch.autocast(query.device.type, enabled=False):
        if pack.shard:
            return pack.shard.attend(backend.kernel, query, key, value, segments, terms)[None], None
        result = backend.kernel(query, pack.with_held(key), pack.with_held(value), segments, terms)
        if attention_mask and attention_mask.spans:
            result = with_spans(result, query, key, value, attention_mask.spans, terms)
        return result[None], None


def _is_set(argument: object) -> bool:
    return argument is not None and argument is not False


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _mask_request)
