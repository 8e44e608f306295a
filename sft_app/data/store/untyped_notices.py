"""A store from before notices had kinds holds only their text. These openings are part of that format: keep them."""

_KINDS = {
    "read from ": ("columns", False),
    "skipped for a false label": ("rejected_answer", False),
    "with a preference": ("preferred_only", False),
    "with a system prompt in the row": ("two_system_prompts", False),
    "opening with an assistant's turn": ("opening_answer", False),
    "made into several samples": ("several_samples", False),
    "the header is on line": ("lines_above_header", False),
    "not UTF-8": ("encoding", False),
    "left out, as too large": ("unparsed_file", False),
    "skipped, with no answer": ("no_answer", True),
    "with no value in the column": ("missing_column", True),
    "with a special token spelled out": ("escaped_token", True),
    "with an answer that the template writes": ("unmet_prompt", True),
    "with a list of messages spelled out": ("messages_as_text", True),
    "with an assistant's turn that has neither": ("empty_answer", True),
}


def kind_of(text: str) -> tuple[str, bool]:
    """The notice's kind, and whether it is a warning."""
    return next((kind for opening, kind in _KINDS.items() if text.startswith(opening)), ("rows", False))
