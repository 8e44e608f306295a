"""report.html and profile.html, as a browser sees them."""

import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from matplotlib.image import imread

from sft_app import main
from tests.helpers import read_jsonl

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


@pytest.mark.parametrize("name", ["report.html", "profile.html"])
def test_a_page_draws_itself_with_no_network_and_shows_markup_as_text(watched_run, tmp_path, name):
    if CHROMIUM is None:
        pytest.skip("Chromium is not installed")
    if name == "profile.html":
        assert main(["profile", *watched_run.words[1:]]) == 0
    picture = tmp_path / "page.png"
    command = [CHROMIUM, "--headless", "--disable-gpu", f"--user-data-dir={tmp_path}", *NO_NETWORK]
    command += ["--no-sandbox"] * (os.geteuid() == 0)  # Chromium does not start as root otherwise
    command += ["--enable-logging=stderr", "--window-size=1200,4400", f"--screenshot={picture}", "--dump-dom"]
    browser = subprocess.run(
        [*command, (watched_run.run_dir / name).as_uri()], capture_output=True, text=True, timeout=120, check=True
    )

    page = Page(browser.stdout)
    assert ":CONSOLE" not in browser.stderr  # where blocked loads and malformed SVG are reported
    assert watched_run.markup in page.texts and not {"img", "script"} & set(page.tags)
    assert all(value.startswith(("#", "data:")) for key, value in page.attributes if key.endswith(("href", "src")))
    assert page.tags.count("svg") == page.tags.count("figure") >= 3
    pixels = (imread(picture)[..., :3] * 255).round()
    assert (pixels == [0x00, 0x72, 0xB2]).all(-1).sum() > 1000  # the plots' first colour


def test_the_report_tells_the_whole_run(watched_run):
    page = Page((watched_run.run_dir / "report.html").read_text(encoding="utf-8"))
    first, *_, last = watched_run.metrics
    assert "Finished after step 24 of 24." in page.texts
    assert f"{first['val/loss']:.2f} → {last['val/loss']:.2f}" in page.texts
    assert f"{last['tokens/total']:,}" in page.texts
    captions = ["Loss", "Training loss per domain", "Validation loss per domain", "Gradient norm, before clipping"]
    captions += ["Tokens per second", "Tokens per step", "Fill distribution, from step 5 on"]
    assert {*captions, "Target against actual mix"} <= set(page.texts)
    assert f"\npets\n60.0%\n{last['domain_share/pets']:.1%}\n{last['domain_share/pets']:.1%}\n" in page.text
    assert "\npets\n144\n1\n" in page.text  # samples, and how many were dropped
    spike = read_jsonl(watched_run.run_dir / "spikes.jsonl")[-1]["samples"][0]
    assert f"{spike['id']}\n{spike['file']} line {spike['line']}\ngarbled {watched_run.markup}" in page.text
    assert [text.strip() for text in page.texts].count("the cat sleeps") >= 2  # in the data, and after training


def test_the_report_has_the_warnings_of_the_start_but_spikes_only_in_their_table(watched_run):
    page = Page((watched_run.run_dir / "report.html").read_text(encoding="utf-8"))
    assert "A planted warning." in page.texts and "Loss spike at step" not in page.text


def test_a_stop_writes_a_report_too(watched_run):
    page = Page(watched_run.stopped_page)
    assert "Stopped after step 4 of 24." in page.texts
    assert "Loss" in page.texts and "These are made when the run finishes." in page.texts
