"""report.html and profile.html, as a browser sees them."""

import pytest

from sft_app import main
from tests.helpers import read_jsonl
from tests.report.browser import Page, drawn


@pytest.mark.parametrize("name", ["report.html", "profile.html"])
def test_a_page_draws_itself_with_no_network_and_shows_markup_as_text(watched_run, tmp_path, name):
    if name == "profile.html":
        assert main(["profile", *watched_run.words[1:]]) == 0
    page = drawn(watched_run.run_dir / name, tmp_path)
    assert watched_run.markup in page.texts and page.tags.count("svg") >= 3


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
