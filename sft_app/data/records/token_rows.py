"""Records that are tokenized already."""

from typing import Any

from sft_app.data.conversation import BadRow, Tokenized
from sft_app.data.values import structured

_LOSS_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
TOKEN_COLUMNS = ("labels", "attention_mask", *_LOSS_MASKS)
_PACKED = "the row holds several samples that are packed already, and would see each other; give each its own row"


def read_tokenized(row: dict[str, Any]) -> Tokenized:
    def integers(name: str) -> list[int]:
        values = structured(row[name], f"column '{name}'")
        if isinstance(values, list) and all(isinstance(value, int) for value in values):
            return values
        # pandas and tensors write 1.0 for 1.
        if not isinstance(values, list) or not all(isinstance(v, int | float) and v % 1 == 0 for v in values):
            raise BadRow(f"column '{name}' is not a list of whole numbers")
        return [int(value) for value in values]

    ids = integers("input_ids")
    masks = {name: integers(name) for name in (*TOKEN_COLUMNS, "position_ids") if name in row}
    for name, values in masks.items():
        if len(values) != len(ids):
            raise BadRow(f"input_ids has {len(ids)} entries, and {name} has {len(values)}")
    labels = masks.get("labels", ids)
    if any(label not in (-100, token) for token, label in zip(ids, labels, strict=True)):
        raise BadRow("each label has to be -100 or the token id at the same position; do not shift the labels")
    everywhere = [1] * len(ids)
    kept = [index for index, attended in enumerate(masks.get("attention_mask", everywhere)) if attended]
    positions = masks.get("position_ids", everywhere)
    restarts = any(positions[index] == 0 for index in kept[1:])
    numbered = max(masks.get("attention_mask", everywhere), default=0) > 1
    if restarts or numbered or ("seq_lengths" in row and len(integers("seq_lengths")) > 1):
        raise BadRow(_PACKED)
    loss = [label != -100 for label in labels]
    for name in masks.keys() & _LOSS_MASKS:
        if not set(masks[name]) <= {0, 1}:
            raise BadRow(f"{name} may hold only 0 and 1")
        loss = [on and bool(flag) for on, flag in zip(loss, masks[name], strict=True)]
    return Tokenized([ids[i] for i in kept], [loss[i] for i in kept])
