"""Notices images, audio and video beside a row's text. Without them, the answer would be trained as a guess."""

import re
from typing import Any

_USUAL_NAMES = frozenset(("image", "images", "audio", "audios", "video", "videos"))
_MEDIA_NAME = re.compile(
    r"(?<![a-z])(image|img|pic|picture|photo|screenshot|figure|frame|audio|speech|wav|video|clip|media|attachment|file)"
    r"s?(_?(path|url|uri|file|name|data|bytes|base64)s?)*(?![a-z])|^paths?$"
)
_MEDIA_FILE = re.compile(
    r"\.(jpe?g|png|gif|webp|bmp|tiff?|heic|avif|wav|mp[34]|m4a|flac|ogg|opus|avi|mov|mkv|webm)(['\"\]\s]*$|[?#])"
    r"|^data:(image|audio|video)/|^(/9j/|iVBORw0KGgo|R0lGOD|UklGR)",
    re.IGNORECASE,
)
_LINK_NAME = re.compile(r"(image|img|photo|audio|video)s?(_?ur[li]s?)?")
_NOT_IMAGES = {
    "video": re.compile(r"^[^:]*(video|clip)|\.(mp4|avi|mov|mkv|webm)\b|data:video/", re.IGNORECASE),
    "audio": re.compile(r"^[^:]*(audio|speech|wav)|\.(wav|mp3|m4a|flac|ogg|opus)\b|data:audio/", re.IGNORECASE),
}


def media_kind(name: str, value: Any) -> str | None:
    """Either "image", "audio" or "video", if an unused column or message key holds one. `name` is in lower case."""
    if not _has_media(name, value):
        return None
    described = f"{name}:{str(value[:300] if isinstance(value, str | bytes) else value)[:300]}"
    return next((kind for kind, pattern in _NOT_IMAGES.items() if pattern.search(described)), "image")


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
