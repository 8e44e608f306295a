"""Records that are tokenized already."""

from typing import Any

from sft_app.data.conversation import BadRow, Tokenized
from sft_app.data.values import structured


def read_tokenized(row: dict[str, Any]) -> Tokenized:
    def integers(name: str) -> list[int]:
        values = structured(row[name], f"column '{name}'")
        if not isinstance(values, list) or not all(isinstance(value, int) for value in values):
            raise BadRow(f"column '{name}' is not a list of integers")
        return values

    ids = integers("input_ids")
    masks = {name: integers(name) for name in ("labels", "completion_mask", "attention_mask") if name in row}
    for name, values in masks.items():
        if len(values) != len(ids):
            raise BadRow(f"input_ids has {len(ids)} entries, and {name} has {len(values)}")
    labels = masks.get("labels", ids)
    if any(label not in (-100, token) for token, label in zip(ids, labels, strict=True)):
        raise BadRow("each label has to be -100 or the token id at the same position; do not shift the labels")
    everywhere = [1] * len(ids)
    kept = [index for index, attended in enumerate(masks.get("attention_mask", everywhere)) if attended]
    completion = masks.get("completion_mask", everywhere)
    return Tokenized([ids[i] for i in kept], [labels[i] != -100 and bool(completion[i]) for i in kept])
