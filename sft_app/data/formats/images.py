"""Image parts, as OpenAI, Anthropic, Gemini, Bedrock, transformers and other trainers write them."""

from typing import Any

from sft_app.data.conversation import BadRow
from sft_app.data.formats.interface import Fields, Format, Turn, as_list, plain_key

# The keys under which an image's content or address may be, at any depth. Content comes first.
_SOURCE_KEYS = (
    *("bytes", "data", "base64", "image", "image_url", "inline_data", "file_data", "source", "s3_location"),
    *("url", "uri", "file_uri", "src", "path", "image_path", "value"),
)


def image_source(value: Any) -> str | bytes:
    """The path, URL, base64 text or bytes in a value that stands for one image."""
    while isinstance(value, dict):
        given = {plain_key(key): item for key, item in value.items() if item}
        kind = str(given.get("mimetype") or given.get("mediatype") or "image").partition("/")[0]
        if kind != "image":
            raise BadRow(f"it has a part of type {kind[:40]!r}, and only text and images can be trained on")
        key = next((key for key in _SOURCE_KEYS if plain_key(key) in given), "")
        value = given.get(plain_key(key))
        if key in ("data", "base64") and isinstance(value, str) and not value.startswith("data:"):
            return f"data:;base64,{value}"
    if not (isinstance(value, str | bytes) and value.strip()):
        raise BadRow("an image has no path, URL or content")
    return value.strip() if isinstance(value, str) else value


def _image(part: Fields, turn: Turn) -> None:
    if "file_id" in part:
        raise BadRow("an image is only a provider's file id; put its URL or its content in the row")
    given = {key: part.take(key) for key in (*_SOURCE_KEYS, "mime_type", "media_type")}
    index = part.take("index")
    if any(given.values()):
        turn.add_image(image_source(given))
    else:  # it stands for an entry of the row's column of images
        turn.add_image(index if isinstance(index, int) else None)


def _message(entry: Fields, turn: Turn) -> None:
    """Ollama lists a message's images beside its text."""
    if given := entry.take("images", "image"):
        texts, images, turn.texts, turn.images = turn.texts, turn.images, [], []
        for value in as_list(given, "the images") if isinstance(given, list) else [given]:
            turn.add_image(image_source(value))
        turn.texts, turn.images = turn.texts + texts, turn.images + images


FORMAT = Format(
    message=_message,
    parts=dict.fromkeys(("image", "image_url", "input_image", "inline_data", "file_data"), _image),
    harmless=("detail",),
)
