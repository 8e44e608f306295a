"""A page as a browser sees it."""

import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from matplotlib.image import imread

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
NO_NETWORK = [
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(source)
        self.text = "\n".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


def drawn(path, scratch):
    """Fails unless the page draws its plots with no network and no script."""
    if CHROMIUM is None:
        pytest.skip("Chromium is not installed")
    picture = scratch / "page.png"
    command = [CHROMIUM, "--headless", "--disable-gpu", f"--user-data-dir={scratch}", *NO_NETWORK]
    command += ["--no-sandbox"] * (os.geteuid() == 0)  # Chromium does not start as root otherwise
    command += ["--enable-logging=stderr", "--window-size=1200,4400", f"--screenshot={picture}", "--dump-dom"]
    browser = subprocess.run([*command, path.as_uri()], capture_output=True, text=True, timeout=120, check=True)

    page = Page(browser.stdout)
    assert ":CONSOLE" not in browser.stderr  # where blocked loads and malformed SVG are reported
    assert not {"img", "script"} & set(page.tags)
    assert all(value.startswith(("#", "data:")) for key, value in page.attributes if key.endswith(("href", "src")))
    assert page.tags.count("svg") == page.tags.count("figure")
    pixels = (imread(picture)[..., :3] * 255).round()
    assert (pixels == [0x00, 0x72, 0xB2]).all(-1).sum() > 100  # the plots' first colour
    return page
