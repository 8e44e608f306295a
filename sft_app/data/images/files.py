"""Image files: identifying one by its content, and decoding it. Only this module hands bytes to Pillow."""

import hashlib
import io
import stat
import uuid
import warnings
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageOps, UnidentifiedImageError

from sft_app.data.conversation import BadRow
from sft_app.errors import InputError

MAX_PIXELS = 80_000_000
MAX_BYTES = 2**27
TOO_LARGE = f"is over the limit of {MAX_BYTES // 2**20} MiB"
# Pillow knows more, but hands some of those to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_TOO_MANY_PIXELS = f"is over the limit of {MAX_PIXELS:,} pixels; scale it down"


class ImageFile(NamedTuple):
    path: str
    hash: str  # of the file's bytes
    width: int  # this and the height are after EXIF rotation
    height: int


class PlacedImage(NamedTuple):
    """An image, and the tokens that the processor wrote for it."""

    start: int
    end: int
    file: ImageFile
    pixel_values: int = 0  # how many numbers the tower gets for it


class BadImage(BadRow):
    """The message completes "the image ..."."""


def content_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def read_file(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise BadImage("is a folder, a pipe or a device")
        if status.st_size > MAX_BYTES:
            raise BadImage(TOO_LARGE)
        return path.read_bytes()
    except FileNotFoundError:
        raise BadImage("does not exist") from None
    except (OSError, ValueError) as error:
        raise BadImage(f"cannot be read ({getattr(error, 'strerror', None) or error})") from None


def decode(content: bytes) -> Image.Image:
    """The image as a viewer shows it: upright, in RGB, and on white where it is transparent."""
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise BadImage(_TOO_MANY_PIXELS)
        # A phone's JPEG may hold a depth map as a further frame.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise BadImage("has several frames or pages, and video cannot be trained on; save each as an image")
        upright = ImageOps.exif_transpose(image)
    except BadImage:
        raise
    except Image.DecompressionBombError:
        raise BadImage(_TOO_MANY_PIXELS) from None
    except UnidentifiedImageError:
        raise BadImage(f"is no image in a known format ({', '.join(_FORMATS)})") from None
    except Exception as error:  # each decoder raises different errors
        raise BadImage(f"is corrupt or cut short ({type(error).__name__})") from None
    if upright.mode in ("I", "F"):
        raise BadImage("has 32 bits for each pixel, and no known range; save it with 8 or 16")
    if upright.mode.startswith("I;16"):  # converting would clip it at 255
        upright = upright.convert("I").point(lambda value: value / 257)
    if upright.has_transparency_data:
        upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
    return upright.convert("RGB")


def checked_bytes(file: ImageFile) -> bytes:
    """The file's content, which has to be what it was when the data was prepared."""
    try:
        content = read_file(Path(file.path))
        if content_hash(content) != file.hash:
            raise BadImage("has changed")
    except BadImage as error:
        raise InputError(
            f"The image {file.path} {error}, and was whole when the data was prepared. "
            "Put it back, and run the same command again."
        ) from None
    return content


def open_image(file: ImageFile) -> Image.Image:
    return decode(checked_bytes(file))


def png_bytes(image: Image.Image) -> bytes:
    """Encodes an image that the user's code holds, with no loss."""
    upright = ImageOps.exif_transpose(image.convert("RGB") if image.mode == "CMYK" else image)
    upright.save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def keep_copy(content: bytes, cache: Path) -> Path:
    """Saves an image that has no file of its own, such as one in a Parquet file. Many processes may do so at once."""
    name = content_hash(content)
    path = cache / "images" / name[:2] / name
    if not (path.is_file() and path.read_bytes() == content):
        path.parent.mkdir(parents=True, exist_ok=True)
        (partial := path.with_name(f".{uuid.uuid4().hex}")).write_bytes(content)
        partial.replace(path)
    return path
