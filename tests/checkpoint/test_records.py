"""`run.json` and `state.json` are refused if they are damaged, newer, or another program's."""

import json
from pathlib import Path

import pytest

from sft_app.checkpoint.checkpoints import CorruptCheckpointError, read_checkpoint
from sft_app.checkpoint.run_folder import RunRecord, read_record, write_record
from sft_app.errors import InputError

RECORD = {"run_id": "abc", "identity": {}}
WITHOUT_CHECKSUM = Path(__file__).parent / "frozen_run/run/checkpoints/step-00000003/state.json"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (RECORD | {"novelty": 1}, "newer version"),
        (RECORD | {"novelty": 1, "finished_step": [1]}, "newer version"),
        ({"run_id": "abc", "novelty": 1}, "is corrupt"),
        (RECORD | {"run_id": "../abc"}, "is corrupt"),
        (RECORD | {"run_id": "abc\n"}, "is corrupt"),
        (RECORD | {"identity": 3}, "is corrupt"),
        ([], "is corrupt"),
    ],
)
def test_a_bad_run_record_is_refused_with_its_cause(tmp_path, content, words):
    (tmp_path / "run.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=words):
        read_record(tmp_path)


def test_a_run_record_keeps_a_path_that_is_not_utf8(tmp_path):
    write_record(tmp_path, record := RunRecord("abc", {"data \udce9": "1"}, branched_from="/runs/caf\udce9"))
    assert read_record(tmp_path) == record


def test_a_value_of_the_wrong_type_is_corruption(tmp_path):
    state = json.loads(WITHOUT_CHECKSUM.read_text())
    state["progress"]["schedule"]["total_steps"] = None
    (tmp_path / "state.json").write_text(json.dumps(state))
    with pytest.raises(CorruptCheckpointError):
        read_checkpoint(tmp_path)
