"""Notices images, audio and video beside a row's text. Without them, the answer would be trained as a guess."""

import re
from typing import Any

_USUAL_NAMES = frozenset(("image", "images", "audio", "audios", "video", "videos"))
_MEDIA_NAME = re.compile(
    r"(?<![a-z])(image|img|pic|picture|photo|screenshot|figure|frame|audio|speech|wav|video|clip|media|attachment|file)"
    r"s?(_?(path|url|uri|file|name|data|bytes|base64)s?)*(?![a-z])|^paths?$"
)
_MEDIA_FILE = re.compile(
    r"\.(jpe?g|jfif|png|gif|webp|bmp|tiff?|heic|avif|wav|mp[34]|m4a|flac|ogg|opus|avi|mov|mkv|webm)(['\"\]\s]*$|[?#])"
    r"|^data:(image|audio|video)/|^(/9j/|iVBORw0KGgo|R0lGOD|UklGR)",
    re.IGNORECASE,
)
_LINK_NAME = re.compile(r"(image|img|photo|audio|video)s?(_?ur[li]s?)?")
_IMAGE_NAME = re.compile(r"(image|img)s?(_?(path|file|url)s?)?")
_IMAGE_BYTES = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP", re.DOTALL)
# They match "name:value".
_NOT_IMAGES = {
    "video": re.compile(r"^[^:]*(video|clip)|\.(mp4|avi|mov|mkv|webm)(['\"?#]|\s*$)|data:video/", re.IGNORECASE),
    "audio": re.compile(
        r"^[^:]*(audio|speech|wav)|\.(wav|mp3|m4a|flac|ogg|opus)(['\"?#]|\s*$)|data:audio/", re.IGNORECASE
    ),
}


def media_kind(name: str, value: Any, *, takes_images: bool = False) -> str | None:
    """Either "image", "audio" or "video", if an unused column or message key holds one. `name` is in lower case.

    To a model that `takes_images`, any text under a name such as `image` is a path. To another, it must look like one.
    """
    if is_image_content(value):
        return "image"
    is_path = takes_images and isinstance(value, str) and value.strip() and _IMAGE_NAME.fullmatch(name)
    if not (is_path or _has_media(name, value)):
        return None
    described = f"{name}:{str(value[:300] if isinstance(value, str | bytes) else value)[:300]}"
    return next((kind for kind, pattern in _NOT_IMAGES.items() if pattern.search(described)), "image")


def is_image_content(value: Any) -> bool:
    value = value[0] if isinstance(value, list) and value else value
    value = value.get("bytes") if isinstance(value, dict) else value
    return isinstance(value, bytes) and bool(_IMAGE_BYTES.match(value))


def is_media_name(name: str) -> bool:
    return bool(_MEDIA_NAME.search(name))


def _has_media(name: str, value: Any) -> bool:
    if isinstance(value, str):
        if _LINK_NAME.fullmatch(name) and value.startswith(("http://", "https://", "s3://", "gs://", "data:")):
            return True
        return bool(_MEDIA_NAME.search(name) and _MEDIA_FILE.search(value))
    if isinstance(value, bytes):
        return bool(value and _MEDIA_NAME.search(name))
    if name in _USUAL_NAMES:
        return bool(value)
    if isinstance(value, dict):
        outer = name if _MEDIA_NAME.search(name) else ""
        return any(_has_media(outer or key.lower(), item) for key, item in value.items())
    return isinstance(value, list) and any(_has_media(name, item) for item in value[:8])
