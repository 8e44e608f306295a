"""What the user is told about a source's rows."""

import re
from functools import lru_cache
from typing import Any

from sft_app.data.values import brief
from sft_app.notices import Notice, warning

# Columns with such a name may say which rows to train on, so leaving one unused is a warning.
_MAY_MATTER = re.compile(
    r"reward|score|weight|rating|quality|label|correct|verif|valid|success|pass|loss|mask|train|accept|chosen|reject"
)
HAS_COLUMN = "has_column"  # a kind of notice that is never shown: it records which columns the rows have

# Each text completes "12 rows ...".
NO_ANSWER = warning("no_answer", "skipped, with no answer to train on")
REJECTED_ANSWER = Notice("rejected_answer", "skipped for a false label: only preferred answers are trained")
DROPPED_BY_TRANSFORM = Notice("dropped_by_transform", "dropped, since data.transform returned None")
PREFERRED_ONLY = Notice(
    "preferred_only", "with a preference: only the chosen (preferred) answer is trained, never the rejected one"
)
TWO_SYSTEM_PROMPTS = Notice(
    "two_system_prompts", "with a system prompt in the row, which follows the one from the config"
)
OPENING_ANSWER = Notice(
    "opening_answer", "opening with an assistant's turn, which has no prompt and so carries no loss"
)
SEVERAL_SAMPLES = Notice(
    "several_samples", "made into several samples, since the template writes a turn differently once another follows"
)
ESCAPED = warning(
    "escaped_token",
    "with a special token spelled out, which is kept as plain text. "
    "If it is meant as the token, set data.special_tokens=parse",
)
EMPTY_ANSWER = warning(
    "empty_answer", "with an assistant's turn that has neither text nor a tool call, and so carries no loss"
)
HIDDEN_ROW = Notice("hidden_row", "skipped, as hidden in their sheet")
NUMBER_FORMATS = Notice("number_formats", "its numbers and dates are read as their cells show them")
COMPUTED_CELLS = Notice("computed_cells", "with cells that the format computes with as numbers, flags or lists")
FILTERED = Notice("filtered", "dropped by the filter")
ZERO_WEIGHT = Notice("zero_weight", "skipped, with a weight of 0")
PARTIAL_LOSS = Notice("newer_loss_flags", "with flags on parts, loss_scale or a loss mask, which are honoured")
FLAGGED_PROMPT = warning(
    "flagged_prompt", "with a turn that is flagged for loss and is not the assistant's. It carries none"
)


def images_from(column: str) -> Notice:
    return Notice("images", f"with images from the column '{column[:80]}'")


def missing_column(name: str) -> Notice:
    return warning("missing_column", f"with no value in the column {name}")


@lru_cache(maxsize=1000)
def has_column(name: str) -> Notice:
    return Notice(HAS_COLUMN, name)


def unused_column(name: str, value: Any) -> Notice:
    text = f"with the column '{name[:80]}', which is not used"
    if _MAY_MATTER.search(name):
        fix = "If it says what to train on, name it in `filter` or `columns.weight`"
        return warning("unused_column", f"{text}. {fix}", brief(value))
    return Notice("unused_column", text, example=brief(value))


def unused_key(key: str, where: str, value: Any) -> Notice:
    return warning("unused_key", f"with the key '{key[:80]}' in {where}, which is not used", brief(value))
