"""Finds a row's column of images, and puts them where its messages want them."""

import re
from collections.abc import Collection
from typing import Any

from sft_app.data.conversation import IMAGE, BadRow, Message
from sft_app.data.formats.images import image_source
from sft_app.data.records.media import is_image_content, is_media_name, media_kind
from sft_app.data.records.messages import ONLY_TEXT_AND_IMAGES
from sft_app.data.values import structured

_MARK = "<image>"
# LLaVA's files set the marks at either end of a turn off with newlines. A client that sends image parts writes none.
_OUTER_MARKS = re.compile(rf"\A(?:{_MARK}\n?)+|(?:\n?{_MARK})+(?=\s*\Z)")
_IMAGES = re.compile(f"{IMAGE}|{_MARK}")


def find_image_column(
    row: dict[str, Any], unused: Collection[str], named: str | None, source_key: str, *, takes_images: bool
) -> str:
    """The column with this row's images, or "". Media in any other `unused` one would be lost, so they are refused."""
    key, found = f"{source_key}.columns.images", []
    for name in unused:
        if (kind := media_kind(name, row[name], takes_images=takes_images)) == "image":
            found.append(name)
        elif kind:
            raise BadRow(
                f"the row has {kind} in '{name}', {ONLY_TEXT_AND_IMAGES}. If the text stands without it, set {key}="
            )
    if named is not None:
        return named if named in row else ""
    if len(found) > 1 or not all(is_media_name(name) or is_image_content(row[name]) for name in found):
        names = " and ".join(f"'{name}'" for name in found)
        raise BadRow(f"the row has an image in {names}. Name the one to train on with {key}=NAME, or none with {key}=")
    empty = (name for name in unused if row[name] in ("", []) and is_media_name(name))
    return found[0] if found else next(empty, "")


def column_images(value: Any, column: str) -> list[str | bytes]:
    if isinstance(value, str) and (not value.strip() or re.match(r"""\s*(\[\s*[]{"']|\{\s*["'])""", value)):
        value = structured(value, f"column '{column}'") or []
    try:
        return [image_source(entry) for entry in (value if isinstance(value, list) else [value])]
    except BadRow as error:
        raise BadRow(f"column '{column}': {error}") from None


def attach_images(messages: list[Message], given: list[str | bytes], key: str, *, takes_images: bool) -> None:
    """Afterwards, each image is an IMAGE in a message's content, and a source in its `images`.

    The `given` ones go to the image parts that name none, or else to the marks, or else before the first question.
    """
    prompts = [message for message in messages if message.role in ("user", "tool")]
    parts = [source for message in prompts for source in message.images]
    if not (given or parts):
        if takes_images and any(_OUTER_MARKS.search(turn.content) for turn in prompts if turn.role == "user"):
            raise BadRow(
                f"the row has an {_MARK} mark and no image. Name the images' column with {key}.columns.images, "
                "or leave that key empty if the mark is only text"
            )
        return
    is_named = all(isinstance(source, str | bytes) for source in parts)
    given = [] if parts and is_named and set(given) <= set(parts) else given  # the column only repeats the parts
    has_marks = any(_MARK in message.content for message in prompts)
    for message in prompts if has_marks else ():
        if given and is_named:
            _open_marks(message)
        elif message.content.count(_MARK) == len(message.images):  # left by a conversion to parts
            pieces = (_without_outer_newlines(piece).replace(_MARK, "") for piece in message.content.split(IMAGE))
            message.content = IMAGE.join(pieces)
    if given and parts and is_named and not has_marks:
        raise BadRow(
            f"the row's parts and its column name different images. To ignore the column, set {key}.columns.images="
        )
    if not (parts or has_marks) and (first := next((turn for turn in prompts if turn.role == "user"), None)):
        first.content, first.images = IMAGE * len(given) + first.content, (None,) * len(given)
    _fill(prompts, given)


def _without_outer_newlines(text: str) -> str:
    return _OUTER_MARKS.sub(lambda marks: marks[0].replace("\n", ""), text)


def _open_marks(message: Message) -> None:
    sources, found = iter(message.images), _IMAGES.findall(message.content)
    message.images = tuple(next(sources, None) if mark == IMAGE else None for mark in found)
    message.content = _without_outer_newlines(message.content).replace(_MARK, IMAGE)


def _fill(prompts: list[Message], given: list[str | bytes]) -> None:
    wanted = [source for message in prompts for source in message.images if not isinstance(source, str | bytes)]
    indices = [number if index is None else index for number, index in enumerate(wanted)]
    if set(indices) != set(range(len(given))):
        count = f"{len(given)} image{'s' * (len(given) != 1)}"
        raise BadRow(f"the row has {count}, and its {_MARK} marks or image parts ask for {len(set(indices))}")
    sources = (given[index] for index in indices)
    for message in prompts:
        message.images = tuple(old if isinstance(old, str | bytes) else next(sources) for old in message.images)
