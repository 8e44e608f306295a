"""Small copies of images, for the terminal and for pages."""

import base64
import io

import numpy as np
from markupsafe import Markup
from rich.text import Text

from sft_app.data.images.files import ImageFile, open_image

_COLUMNS, _PAGE_PIXELS = 28, 160
_SHADES = " .:-=+*#%@"


def terminal_thumbnail(file: ImageFile, *, in_colour: bool) -> Text:
    """A character is two pixels high. Without colour, it shows their brightness."""
    scale = _COLUMNS / max(file.width, file.height)
    size = max(1, round(file.width * scale)), 2 * max(1, round(file.height * scale / 2))
    pixels, text = np.asarray(open_image(file).resize(size)), Text()
    for upper, lower in zip(pixels[::2].tolist(), pixels[1::2].tolist(), strict=True):
        for above, below in zip(upper, lower, strict=True):
            if in_colour:
                text.append("▀", "rgb({},{},{}) on rgb({},{},{})".format(*above, *below))
            else:
                text.append(_SHADES[sum(above + below) * len(_SHADES) // (6 * 256)])
        text.append("\n")
    return text


def page_thumbnail(file: ImageFile) -> Markup:
    image, content = open_image(file), io.BytesIO()
    image.thumbnail((_PAGE_PIXELS, _PAGE_PIXELS))
    image.save(content, "JPEG", quality=85)
    tag = Markup('<img class="thumbnail" alt="An image of {} × {} pixels" src="data:image/jpeg;base64,{}">')
    return tag.format(file.width, file.height, base64.b64encode(content.getvalue()).decode())
