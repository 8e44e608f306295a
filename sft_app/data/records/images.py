"""Puts the images of a row's column where its messages want them."""

import re
from typing import Any

from sft_app.data.conversation import IMAGE, BadRow, Message
from sft_app.data.formats.images import image_source
from sft_app.data.values import structured

_MARK = "<image>"
# LLaVA's files set a mark off with a newline. A client that sends an image part writes none.
_MARKS = re.compile(rf"\n{_MARK}(?=\s*$)|{_MARK}\n?")
_IMAGES = re.compile(f"{IMAGE}|{_MARKS.pattern}")


def column_images(value: Any, column: str) -> list[str | bytes]:
    if isinstance(value, str) and (not value.strip() or re.match(r"""\s*(\[\s*[]{"']|\{\s*["'])""", value)):
        value = structured(value, f"column '{column}'") or []
    try:
        return [image_source(entry) for entry in (value if isinstance(value, list) else [value])]
    except BadRow as error:
        raise BadRow(f"column '{column}': {error}") from None


def attach_images(messages: list[Message], given: list[str | bytes], key: str) -> None:
    """Afterwards, each image is an IMAGE in a message's content, and a source in its `images`.

    The `given` ones go to the image parts that name none, or else to the marks, or else before the first question.
    """
    prompts = [message for message in messages if message.role in ("user", "tool")]
    parts = [source for message in prompts for source in message.images]
    is_open = [not isinstance(source, str | bytes) for source in parts]
    if not (given or any(is_open)):
        if not parts and any(_has_outer_mark(message) for message in prompts):
            raise BadRow(
                f"the row has an {_MARK} mark and no image. Name the images' column with {key}.columns.images, "
                "or leave that key empty if the mark is only text"
            )
        return
    if not any(is_open) and any(_MARK in message.content for message in prompts):
        for message in prompts:
            _open_marks(message)
    elif not parts and (first := next((message for message in prompts if message.role == "user"), None)):
        first.content, first.images = IMAGE * len(given) + first.content, (None,) * len(given)
    elif not any(is_open):  # the parts repeat the column, which holds the content
        for message in prompts:
            message.images = (None,) * len(message.images)
    _fill(prompts, given)


def _has_outer_mark(message: Message) -> bool:
    text = message.content.strip()
    return message.role == "user" and (text.startswith(_MARK) or text.endswith(_MARK))


def _open_marks(message: Message) -> None:
    sources = iter(message.images)
    message.images = tuple(
        next(sources, None) if found == IMAGE else None for found in _IMAGES.findall(message.content)
    )
    message.content = _MARKS.sub(IMAGE, message.content)


def _fill(prompts: list[Message], given: list[str | bytes]) -> None:
    wanted = [source for message in prompts for source in message.images if not isinstance(source, str | bytes)]
    indices = [number if index is None else index for number, index in enumerate(wanted)]
    if set(indices) != set(range(len(given))):
        count = f"{len(given)} image{'s' * (len(given) != 1)}"
        raise BadRow(f"the row has {count}, and its {_MARK} marks or image parts ask for {len(set(indices))}")
    sources = (given[index] for index in indices)
    for message in prompts:
        message.images = tuple(old if isinstance(old, str | bytes) else next(sources) for old in message.images)
