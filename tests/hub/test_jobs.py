"""Whole commands against a mock Hub."""

import os
from collections import Counter
from dataclasses import dataclass

import pytest
import yaml

from sft_app import main
from tests.distributed.nodes import as_node
from tests.hub.conftest import as_lines
from tests.hub.mock_hub import Client
from tests.training.faults import Signal
from tests.training.support import Run, assert_same_curve


@pytest.fixture
def run(hub, overrides, tmp_path):
    words = ["model.name=owner/tiny", "data.path=owner/chats", "data.val_path=owner/held"]
    return Run(tmp_path / "run", (*overrides, *words, "trainer.max_steps=2", "verify.at_start=false"))


def test_after_prepare_every_command_runs_offline(run, hub, tmp_path, monkeypatch, capsys):
    home = tmp_path / "hf"

    def offline(*words):
        with monkeypatch.context() as patch:
            Client(hub.url, home, offline=True)(patch)
            hub.calls.clear()
            code = main(words)
        assert hub.calls == []
        return code

    for fetched, missing in (("false", "model.name=owner/tiny"), ("true", "The weights of owner/tiny")):
        assert offline(*run.argv()) == 2
        error = capsys.readouterr().err
        assert missing in error and "prepare.weights=true" in error
        assert main(["prepare", *run.words, f"prepare.weights={fetched}"]) == 0
    assert offline(*run.argv("data.split=other")) == 2
    assert "no such data set has been fetched" in capsys.readouterr().err

    home = home.rename(tmp_path / "mounted")  # as in a container
    assert offline(*run.argv()) == 0
    for words in (["export"], ["trace", "step=1"], ["evaluate", "evaluate.max_new_tokens=0"]):
        assert offline(*words, f"run_dir={run.folder}") == 0
    assert "only trained steps are known" not in capsys.readouterr().err


def test_a_resume_keeps_the_commits_that_the_run_began_with(run, hub, tiny_model, monkeypatch):
    began = {name: revisions["main"][0] for (_, name), revisions in hub.repositories.items()}
    with monkeypatch.context() as patch:
        Signal(step=1)(patch)
        assert run.train() == 75
    hub.push("dataset", "owner/chats", {"train.jsonl": as_lines(30, 7)})
    hub.push("dataset", "owner/held", {"test.jsonl": as_lines(5, 8)})
    hub.push("model", "owner/tiny", {"config.json": "{}"})
    hub.calls.clear()
    assert run.train() == 0
    assert hub.calls == []
    saved = yaml.safe_load((run.folder / "config.yaml").read_text())
    assert [saved["model"]["revision"], saved["data"]["revision"], saved["data"]["val_revision"]] == [*began.values()]

    hub.push("dataset", "owner/other", {"test.jsonl": as_lines(3, 9)})
    assert main(["evaluate", f"run_dir={run.folder}", "data.val_path=owner/other", "evaluate.max_new_tokens=0"]) == 0


@dataclass
class Nodes:
    """Each node has a Hugging Face cache of its own, and each rank calls the Hub under its own name."""

    url: str
    homes: list

    def __call__(self, patch):
        node = as_node(patch, len(self.homes))
        Client(self.url, self.homes[node], resolves=os.environ["SLURM_PROCID"] == "0")(patch)
        patch.setenv("HF_TOKEN", f"rank-{os.environ['SLURM_PROCID']}")


@pytest.mark.long
def test_four_ranks_make_no_more_calls_than_one_and_a_node_without_the_files_gets_them(run, hub, tmp_path):
    assert run.train() == 0
    alone = len(hub.calls)
    hub.calls.clear()
    four = run.at("four", f"data.cache_dir={tmp_path / 'cache4'}")
    nodes = Nodes(hub.url, [tmp_path / "node0", tmp_path / "node1"])
    assert four.train_on_ranks(4, "trainer.devices=2", fault=nodes) == [0] * 4
    assert_same_curve(four, run)

    by_rank = Counter(token for token, _ in hub.calls)
    print(f"calls: {alone} alone, {dict(by_rank)} on two nodes")
    assert by_rank.keys() <= {"", "rank-0", "rank-2"} and by_rank["rank-2"]
    assert by_rank[""] + by_rank["rank-0"] <= alone  # the client's telemetry sends no token
    # The second node downloads files by commit, and resolves nothing.
    assert [call for token, call in hub.calls if token == "rank-2" and "/api/" in call and "/tree/" not in call] == []
