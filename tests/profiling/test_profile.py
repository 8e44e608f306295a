import json
import re
import shlex
from collections import Counter
from html.parser import HTMLParser

import numpy as np
import pytest

from sft_app import main
from sft_app.config.compose import compose_config
from sft_app.data.prepare import prepare_data
from sft_app.profiling import layouts as profile_layouts
from sft_app.profiling.profile import SHARING, profile_run
from tests.families import tiny_family_model
from tests.helpers import WORDS, random_chats, tiny_tokenizer, write_jsonl
from tests.training.support import Run

HOSTILE = "<script>alert(1)</script> $x^$ [red]\x1b[31m"


def run_profile(overrides, tmp_path, *changes):
    assert main(["profile", *overrides, *changes]) == 0
    return json.loads((tmp_path / "run" / "profile.json").read_text())


def profile_of(overrides, *changes):
    config = compose_config([*overrides, *changes])
    return profile_run(
        config, prepare_data(config.data, config.model, keep_long=config.packing.cuts_samples, enforce_limits=False)
    )


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = Counter(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags[tag] += 1
        self.links += [value for name, value in attrs if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def test_the_figures_equal_an_independent_count(overrides, tmp_path, capsys):
    chats = random_chats(60, system=" ".join(WORDS))
    chats += chats[:6]
    rows = [chat | {"topic": ("plain", HOSTILE)[i % 2], "task": f"t{i % 3}"} for i, chat in enumerate(chats)]
    changes = [f"data.path={write_jsonl(tmp_path / 'rows.jsonl', rows)}", "data.columns.domain=topic"]
    changes += ["profile.group_by=[task]", "data.max_length=80", "data.val_fraction=0", "trainer.epochs=1"]
    profile = run_profile(overrides, tmp_path, *changes)

    tokenizer = tiny_tokenizer()
    tokens = [tuple(tokenizer.apply_chat_template(row["messages"], return_dict=False)) for row in rows]
    answers = [
        sum(len(tokenizer.encode(turn["content"])) + 1 for turn in row["messages"] if turn["role"] == "assistant")
        for row in rows
    ]
    groups = [("overall", "all", slice(None)), ("source", "data", slice(None)), ("domain", HOSTILE, slice(1, None, 2))]
    for key, name, members in [*groups, ("column:task", "t2", slice(2, None, 3))]:
        group, samples = profile["groups"][key][name], tokens[members]
        lengths = sorted(map(len, samples))
        over = [length for length in lengths if length > 80]
        assert over and (group["samples"], group["longest"]) == (len(samples), lengths[-1])
        for share in (50, 90, 95, 99):
            assert group[f"p{share}"] == lengths[-(-len(lengths) * share // 100) - 1]
        assert group["over_max_length"] == pytest.approx(len(over) / len(samples))
        assert group["supervised_tokens"] == sum(answers[members]) == sum(lengths) - group["prompt_tokens"]
        assert group["duplicates"] == len(samples) - len(set(samples))
        repeated = 1 - len({row[: end + 1] for row in samples for end in range(len(row))}) / sum(lengths)
        assert repeated - 8 / np.mean(lengths) < group["shared_prefix_share"] <= repeated + 1e-9
        bfd, split, pad = (group["strategies"][strategy] for strategy in ("bfd", "bfd_split", "pad"))
        assert (bfd["dropped_tokens"], bfd["effective_tokens"]) == (sum(over), sum(lengths) - sum(over))
        assert (split["dropped_tokens"], split["cut_samples"]) == (0, len(over))
        assert split["cut_tokens"] == sum(over) - 80 * len(over)
        assert pad["computed_tokens"] == bfd["effective_tokens"] + pad["padded_tokens"]
    for strategy, row in profile["strategies"].items():
        of_all = profile["groups"]["overall"]["all"]["strategies"][strategy]
        assert all(of_all[key] == row[key] for key in row if key.endswith(("_tokens", "_samples")))
    assert profile["strategies"][SHARING]["token_utilization"] > 1 == profile["strategies"]["bfd"]["token_utilization"]

    page, printed = Page(tmp_path / "run" / "profile.html"), capsys.readouterr().out
    assert page.tags["svg"] == 6 and not page.tags["script"]
    assert all(link.startswith(("#", "data:")) for link in page.links)
    for text in (page.text, printed):
        assert "<script>alert(1)</script>" in text and "\x1b" not in text and "Lengths by task" in text


@pytest.mark.parametrize(
    "changes",
    [
        ["packing=pad", "batch.tokens_per_micro_batch=200"],
        [f"data.system={' '.join(WORDS)}", "data.max_length=256", "batch.length_buckets=auto", "trainer.devices=2"],
        ["packing=wrapped", "packing.allow_split=true", "data.max_length=48", "data.exclude=[data:1,data:2]"],
    ],
)
def test_what_profile_predicts_is_what_train_logs(overrides, tmp_path, changes):
    sources = [write_jsonl(tmp_path / f"{seed}.jsonl", random_chats(20, seed=seed)) for seed in (1, 2)]
    changes = [*changes, f"data.path={sources[0]}", "data.val_fraction=0", "trainer.max_steps=5"]
    if "packing=pad" in changes:
        changes += ["data.path=null", *(f"data.sources.s{n}.path={path}" for n, path in enumerate(sources))]
        changes += ["data.sources.s0.weight=3", "data.sources.s1.weight=1"]
    predicted = run_profile(overrides, tmp_path, *changes)["run"]
    run = Run(tmp_path / "run", (*overrides, *changes))
    assert run.train_on_ranks(2) == [0, 0] if "trainer.devices=2" in changes else run.train() == 0

    logged = [line for line in run.lines() if line["step"]]
    assert len(logged) == predicted["steps"] == 5
    for line, expected in zip(logged, predicted["per_step"], strict=True):
        assert {key: line[key] for key in expected} == expected
    assert logged[-1]["tokens/total"] == predicted["effective_tokens"]
    assert sum(line["tokens/computed_per_step"] for line in logged) == predicted["computed_tokens"]
    for row in predicted["mix"]:
        assert logged[-1][f"domain_share/{row['name']}"] == pytest.approx(row["planned_share"])
    assert "data.max_length=256" not in changes or predicted["token_utilization"] > 1.15


def test_the_gain_from_sharing_is_for_the_configured_ranks(overrides):
    changes = [f"data.system={' '.join(WORDS * 10)}", "data.max_length=512", "batch.tokens_per_step=2048"]
    one = profile_of(overrides, *changes)
    many = profile_of(overrides, *changes, "trainer.devices=8", "trainer.num_nodes=2")
    assert one.run.share_prefixes and one.run.sharing_gain > 2
    assert many.ranks == 16 and not many.run.share_prefixes and many.run.sharing_gain < 1.02
    assert "fillers" in [notice.kind for notice in many.notices]
    assert not profile_of(overrides, *changes, "model.dropout=0.1").run.share_prefixes


def test_a_long_run_is_estimated_from_some_of_its_steps(overrides, monkeypatch):
    exact = profile_of(overrides, "trainer.epochs=3").strategies["pad"]
    monkeypatch.setattr(profile_layouts, "_LAID_OUT_SAMPLES", 200)
    estimate = profile_of(overrides, "trainer.epochs=3").strategies["pad"]
    assert exact.steps == exact.steps_laid_out == estimate.steps > 2 * estimate.steps_laid_out
    assert estimate.effective_tokens == exact.effective_tokens
    assert estimate.computed_tokens == pytest.approx(exact.computed_tokens, rel=0.05)


def test_it_needs_no_weights_and_its_advice_rescues_a_max_length_that_keeps_nothing(
    overrides, tiny_model, tmp_path, capsys
):
    (tmp_path / "model").mkdir()
    for file in tiny_model.iterdir():
        if file.suffix != ".safetensors":
            (tmp_path / "model" / file.name).write_bytes(file.read_bytes())
    changes = [f"model.name={tmp_path / 'model'}", "data.max_length=8", "batch.tokens_per_step=16"]
    changes += ["batch.tokens_per_micro_batch=8", "trainer.max_steps=2"]
    profile = run_profile(overrides, tmp_path, *changes)
    assert profile["run"] is None and profile["groups"]["overall"]["all"]["over_max_length"] == 1
    advice = shlex.split(re.search("Recommended: (.*)", capsys.readouterr().out).group(1))
    rescued = profile_of(overrides, *changes, *advice)
    assert rescued.run.dropped_tokens == 0 and rescued.run.fill_rate > 0.99


def test_long_plain_text_is_advised_to_be_split_at_the_model_s_context(overrides, tmp_path):
    path = write_jsonl(tmp_path / "text.jsonl", [{"text": " ".join(WORDS * 400) + word} for word in WORDS[:3]])
    advice = profile_of(overrides, f"data.path={path}").recommendation.overrides
    assert advice[:3] == ["data.max_length=4096", "packing=bfd_split", "packing.allow_split=true"]
    assert profile_of(overrides, f"data.path={path}", *advice).run.dropped_tokens == 0


@pytest.mark.parametrize(
    ("family", "words"), [("lfm2", "in plain PyTorch"), ("llama", None), ("deepseek_v32", "for plain attention")]
)
def test_layers_that_are_not_plain_attention_get_a_warning_about_the_estimates(overrides, tmp_path, family, words):
    tiny_family_model(family).save_pretrained(tmp_path / family)
    tiny_tokenizer().save_pretrained(tmp_path / family)
    notices = profile_of(overrides, f"model.name={tmp_path / family}").notices
    assert [words in notice.text for notice in notices if notice.kind == "hybrid_estimate"] == [True] * bool(words)
