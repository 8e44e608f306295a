"""Nodes that do not see the same thing are refused before any weights load."""

import hashlib
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from sft_app import cli
from sft_app.distributed import agreement
from tests.distributed.nodes import as_node
from tests.helpers import random_chats, write_jsonl
from tests.training.faults import no_weights


@dataclass
class OwnFolders:
    """Each of two nodes works in a folder of its own, so a relative path names a local copy."""

    root: Path
    more_words: tuple[str, ...] = ()  # for the second node

    def __call__(self, patch):
        node = as_node(patch, 2)
        patch.chdir(self.root / f"node{node}")
        patch.setattr(agreement, "VISIBLE_WITHIN_SECONDS", 0)
        patch.setattr("sft_app.main", lambda argv: cli.main([*argv, *(self.more_words if node else ())]))
        no_weights(patch)
        file_digest = hashlib.file_digest

        def counted(file, algorithm):
            print(f"hashed {Path(file.name).name}", flush=True)
            return file_digest(file, algorithm)

        patch.setattr(hashlib, "file_digest", counted)


@pytest.fixture
def second_node(tiny_model, chat_file, tmp_path):
    for node in ("node0", "node1"):
        shutil.copytree(tiny_model, tmp_path / node / "model")
        shutil.copy2(chat_file, tmp_path / node / "local.jsonl")
    return tmp_path / "node1"


def refusal(run, *words, more_words=()):
    fault = OwnFolders(run.folder.parent, more_words)
    assert run.train_on_ranks(2, "trainer.devices=1", *words, fault=fault) == [2, 2]
    assert not (run.folder / "run.json").exists()
    return run.output()


def test_a_copy_with_the_same_size_and_date_and_one_other_word_is_noticed(run, second_node):
    path = second_node / "local.jsonl"
    stat, content = path.stat(), path.read_bytes()
    middle = len(content) // 2
    path.write_bytes(content[:middle] + content[middle:].replace(b"cat", b"dog", 1))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    output = refusal(run, "data.path=local.jsonl")
    assert "Rank 1, on " in output and "other data than rank 0:\n  data of source 'data'" in output


def test_a_file_that_one_node_lacks_is_reported_with_the_node(run, second_node):
    (second_node / "local.jsonl").unlink()
    assert "(rank 1), unlike on rank 0: data.path=local.jsonl does not exist" in refusal(run, "data.path=local.jsonl")


def test_another_config_is_refused(run, second_node):
    output = refusal(run, more_words=("seed=5", "name=other", "run_dir=other"))
    assert "another config than rank 0:\n  seed: 5, and on rank 0 0\nStart every node" in output


def test_another_model_is_refused(run, second_node):
    path = second_node / "model" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"rms_norm_eps": 0.1}))
    assert "another model, corpus or plan than rank 0:\n  model: " in refusal(run, "model.name=model")


def test_equal_copies_pass_a_shared_file_is_hashed_once_and_an_unshared_run_dir_is_refused(run, second_node):
    for node in second_node.parent.glob("node*"):
        write_jsonl(node / "local.jsonl", random_chats(5, seed=9))
    output = refusal(run, "model.name=model", "data.val_path=local.jsonl", "data.val_fraction=0", "run_dir=unshared")
    assert "does not see what rank 0 writes to" in output and "Put run_dir on a disk that all nodes share" in output
    hashed = [[line for line in run.output(rank).splitlines() if line.startswith("hashed")] for rank in range(2)]
    assert hashed == [["hashed chats.jsonl", "hashed local.jsonl"], ["hashed local.jsonl"]]
    assert not list(second_node.parent.glob("node*/unshared/.shared-*"))
