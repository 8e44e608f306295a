"""Models and data sets from a mock Hub, in one process."""

import json
import logging
import shutil
import socket

import pytest
import torch
from huggingface_hub import hf_hub_download

from sft_app import main
from sft_app.config.data import DataConfig
from sft_app.config.model import ModelConfig
from sft_app.data.prepare import prepare_data
from sft_app.data.sources.files import find_sources
from sft_app.errors import InputError, NetworkError
from sft_app.hub import calls
from sft_app.hub.models import fetch_model, model_folder
from sft_app.model.weights.loading import load_model
from sft_app.notices import texts
from tests.data.views import END, supervised
from tests.hub.mock_hub import Client


@pytest.fixture
def prepare(hub, tmp_path):
    def run(path, **settings):
        data = DataConfig(path=path, cache_dir=str(tmp_path / "cache"), val_fraction=0, **settings)
        return prepare_data(data, ModelConfig("owner/tiny"))

    return run


def test_a_data_set_is_pinned_and_its_cells_are_not_retyped(prepare, hub):
    files = [{"split": "train", "path": "a.csv"}, {"split": "test", "path": "b.csv"}]
    card = f"---\nconfigs: {json.dumps([{'config_name': 'main', 'data_files': files}])}\n---\n"
    content = {"README.md": card, "a.csv": "question,answer\nq,007\n", "b.csv": "question,answer\nr,008\n"}
    commit = hub.push("dataset", "owner/set", content, branch="v1")
    hub.push("dataset", "owner/set", content | {"a.csv": "question,answer\nq,newer\n"})
    data = prepare("owner/set", config="main", revision="v1", val_path="owner/set")
    assert (supervised(data), len(data.validation)) == ([["007" + END]], 1)
    assert data.revisions == {"data": commit, "validation": commit}
    with pytest.raises(InputError, match="one of: train, test"):
        prepare("owner/set", config="main", split="dev")
    with pytest.raises(InputError, match=r"could not be loaded as a Hub data set"):
        prepare("owner/set", config="other")


def test_what_datasets_converts_never_comes_from_another_revision(prepare, hub, tmp_path, monkeypatch):
    hub.push("dataset", "owner/set", {"train.txt": "red cat\nblue dog\n"})
    assert supervised(prepare("owner/set")) == [[" cat" + END], [" dog" + END]]
    with monkeypatch.context() as patch:
        Client(hub.url, shutil.copytree(tmp_path / "hf", tmp_path / "mounted", symlinks=True), offline=True)(patch)
        assert supervised(prepare("owner/set")) == [[" cat" + END], [" dog" + END]]

    hub.push("dataset", "owner/set", {"train.txt": "green bird\n"})
    hub.fault = lambda number, call: 503 if "datasets/owner/set/tree" in call else None
    with pytest.raises(NetworkError):
        prepare("owner/set")
    hub.fault = lambda number, call: None
    assert supervised(prepare("owner/set")) == [[" bird" + END]]


@pytest.mark.parametrize("layout", ["shards", "card"])
def test_whichever_call_for_a_data_set_fails_once_the_files_are_the_same(hub, layout, tmp_path, monkeypatch):
    if layout == "card":
        configs = [{"config_name": "default", "data_files": [{"split": "train", "path": ["a/x.jsonl", "b/*"]}]}]
        files = dict.fromkeys(["a/x.jsonl", "b/y.jsonl", "other.jsonl"], "{}\n")
        hub.push("dataset", "owner/chats", files | {"README.md": f"---\nconfigs: {json.dumps(configs)}\n---\n"})

    def fetch(failing):
        hub.calls.clear()
        hub.fault = lambda number, call: (429, 503)[failing % 2] if number == failing else None
        Client(hub.url, tmp_path / f"hf{failing}")(monkeypatch)
        [source] = find_sources(DataConfig(path="owner/chats", cache_dir=str(tmp_path / f"cache{failing}")))
        return {name: path.read_bytes() for name, path in source.files.items()}

    expected, count = fetch(0), len(hub.calls)
    assert len(expected) == 2
    for failing in range(1, count + 1):
        assert fetch(failing) == expected, hub.calls[failing - 1]


def test_whichever_call_for_a_model_fails_once_it_is_whole(hub, tiny_model, tmp_path, monkeypatch):
    def fetch(failing):
        hub.calls.clear()
        hub.fault = lambda number, call: 429 if number == failing else None
        Client(hub.url, tmp_path / f"hf{failing}")(monkeypatch)
        fetch_model(ModelConfig("owner/tiny"), weights=True)
        return {path.name: path.read_bytes() for path in (tmp_path / f"hf{failing}").glob("hub/*/snapshots/*/*")}

    expected = {path.name: path.read_bytes() for path in tiny_model.iterdir()}
    assert fetch(0) == expected
    for failing in range(1, len(hub.calls) + 1):
        assert fetch(failing) == expected


def test_while_the_hub_is_down_a_cache_that_transformers_filled_is_used(hub, tiny_model):
    commit = hub.push("model", "owner/cached", tiny_model)
    for path in tiny_model.iterdir():
        hf_hub_download("owner/cached", path.name)
    hub.fault = lambda number, call: 503
    assert fetch_model(ModelConfig("owner/cached"), weights=True) == commit


@pytest.mark.parametrize("more", [{}, {"additional_chat_templates/tool_use.jinja": b"{{ tools }}"}])
def test_further_templates_are_fetched_and_their_absence_is_not_reported(hub, tiny_model, more, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    files = {path.name: path.read_bytes() for path in tiny_model.iterdir()}
    hub.push("model", "owner/tools", files | more | {"onnx/config.json": "{}"})
    folder = model_folder(ModelConfig("owner/tools"))
    assert {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob("*/*")} == more
    assert "No files matched" not in caplog.text


def test_a_mirror_whose_api_names_a_commit_that_it_lacks_serves_its_files(hub, tiny_model):
    commit, hub.claimed_commit = hub.push("model", "owner/mirrored", tiny_model), "1" * 40
    assert fetch_model(ModelConfig("owner/mirrored"), weights=True) == commit


@pytest.mark.parametrize("file", ["model-q4.gguf", "adapter_config.json"])
def test_a_repository_that_is_no_whole_model_is_named_as_such(hub, file):
    hub.push("model", "owner/part", {file: "{}"})
    with pytest.raises(InputError, match=r"(?s)config\.json.*whole model"):
        fetch_model(ModelConfig("owner/part"))


def test_of_several_sets_of_weights_only_one_is_fetched(hub, tiny_model, tmp_path):
    whole = load_model(ModelConfig(str(tiny_model)), dtype=torch.float32)
    whole.save_pretrained(tmp_path / "sharded", max_shard_size="50KB")
    files = {path.name: path.read_bytes() for path in (tmp_path / "sharded").iterdir()}
    unwanted = ["consolidated.safetensors", "pytorch_model.bin", "onnx/config.json", "modeling.py"]
    hub.push("model", "owner/sharded", files | dict.fromkeys(unwanted, "x"))
    loaded = load_model(ModelConfig("owner/sharded"), dtype=torch.float32)
    torch.testing.assert_close(loaded.state_dict(), whole.state_dict())
    assert loaded.name_or_path == "owner/sharded"  # an adapter names its base by this
    assert [call for _, call in hub.calls if call.endswith(tuple(unwanted))] == []


@pytest.mark.parametrize("home", ["owner/coded", "owner/library"])
def test_remote_code_is_pinned_and_may_be_borrowed(home, hub, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    files = {path.name: path.read_bytes() for path in tiny_model.iterdir()}
    reference = "own.Own" if home == "owner/coded" else f"{home}--own.Own"
    files["config.json"] = json.dumps(
        json.loads(files["config.json"]) | {"auto_map": {"AutoModelForCausalLM": reference}}
    )
    code = "from transformers import LlamaForCausalLM\nclass Own(LlamaForCausalLM):\n    version = {}\n"
    hub.push("model", "owner/library", {"own.py": code.format(1)})
    commit = hub.push("model", "owner/coded", files | {"own.py": code.format(1)})
    hub.push("model", "owner/coded", files | {"own.py": code.format(2)})
    options = ModelConfig("owner/coded", revision=commit, trust_remote_code=True)
    assert load_model(options, dtype=torch.float32, empty=True).version == 1
    assert [call for _, call in hub.calls if "coded/resolve/main" in call] == []


FAILURES = {
    "data.path=owner/nothing": (2, "could not be loaded as a Hub data set"),
    "data.revision=nothing": (2, "data.revision"),
    "data.val_path=owner/nothing": (2, "data.val_path"),
    "model.name=owner/nothing": (2, "could not be fetched from the Hub"),
    "model.revision=nothing": (2, "model.revision"),
    "gated owner/chats": (2, "gated"),
    "gated owner/tiny": (2, "gated"),
    "down datasets/owner/chats": (1, "could not be reached for owner/chats"),
    "down train-00001": (1, "could not be reached for owner/chats"),
    "down models/owner/tiny": (1, "could not be reached for owner/tiny"),
    "down config.json": (1, "could not be reached for owner/tiny"),
    "down chat_template.jinja": (1, "could not be reached for owner/tiny"),
    "down model.safetensors": (1, "could not be reached for owner/tiny"),
    "closed": (1, "could not be reached"),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_network_fault_exits_1_and_a_wrong_name_2(failure, hub, overrides, tmp_path, monkeypatch, capsys):
    words = [*overrides, "model.name=owner/tiny", "data.path=owner/chats", "prepare.weights=true"]
    kind, _, subject = failure.partition(" ")
    with socket.socket() as refusing:
        if kind == "gated":
            hub.gated.add(subject)
        elif kind == "down":
            hub.fault = lambda number, call: 503 if subject in call else None
        elif kind == "closed":
            refusing.bind(("127.0.0.1", 0))
            Client(f"http://127.0.0.1:{refusing.getsockname()[1]}", tmp_path / "hf")(monkeypatch)
        else:
            words.append(failure)
        code, message = FAILURES[failure]
        assert main(["prepare", *words]) == code
    assert message in capsys.readouterr().err


def test_while_the_hub_is_down_what_was_fetched_is_used_with_a_warning(prepare, hub):
    before = prepare("owner/chats")
    hub.fault = lambda number, call: 500
    after = prepare("owner/chats")
    assert (after.identity, after.revisions) == (before.identity, before.revisions)
    assert any(before.revisions["data"] in warning for warning in texts(after.notices, warnings=True))


@pytest.mark.parametrize(
    ("headers", "wait"), [({}, 2), ({"Retry-After": "7"}, 7), ({"RateLimit": '"api";r=0;t=55'}, 55)]
)
def test_a_retry_waits_as_long_as_the_hub_asks(headers, wait, monkeypatch):
    class Limited(OSError):
        response = type("Response", (), {"status_code": 429, "headers": headers})

    def call():
        if not waits:
            raise Limited
        return "answer"

    waits = []
    monkeypatch.setattr(calls.time, "sleep", waits.append)
    monkeypatch.setattr(calls, "is_offline", lambda: False)
    assert (calls.with_retries(call, "owner/set"), waits) == ("answer", [wait])
