"""No secret reaches a file of the run or the terminal, and no text reaches W&B."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from lightning.pytorch import Callback

import sft_app
from sft_app.redaction import masked, masked_values
from tests.checkpoint.test_resume import stop_at
from tests.helpers import random_chats, write_jsonl
from tests.report.wandb_helpers import isolated_wandb, logged_runs, records

IN_ENVIRONMENT, IN_URL, TYPED, EXPANDED = "kiwi-7d1e40aa", "fig-93bc55e1", "lime-0a6f72cd", "pear-58e2b9f4"
MARKED = "zanzibar"


class Notifier(Callback):
    received = ()

    def __init__(self, **arguments):
        Notifier.received = arguments


@pytest.fixture
def served(tmp_path):
    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    (folder := tmp_path / "served").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_secrets_and_text_stay_out_of_the_run_and_of_wandb(run, served, tmp_path, monkeypatch, capsys):
    chats = random_chats(40)
    for message in (message for chat in chats for message in chat["messages"]):
        message["content"] += f" {MARKED}"
    write_jsonl(served[0] / "chats.jsonl", [*chats, {"messages": 1}])
    data = f"data.path={served[1]}/chats.jsonl?X-Amz-Signature={IN_URL}"
    hook = [f"callbacks.hook._target_={__name__}.Notifier", "callbacks.hook.channel=${oc.env:HOOK}"]
    hook += [f"callbacks.hook.api_key={TYPED}", f"callbacks.hook.header=Bearer {EXPANDED}"]
    words = [data, "data.bad_rows=skip", f"data.system=Say {MARKED}.", *hook, "trainer.max_steps=2"]
    run = run.at("run", *words, "logger=wandb", "logger.report=true", "logger.generations=1")
    monkeypatch.setattr("sys.argv", ["sft-app", *run.argv()])
    with isolated_wandb(tmp_path, WANDB_MODE="offline", HOOK=IN_ENVIRONMENT, SERVICE_TOKEN=EXPANDED):
        stop_at(run, 1)
        assert sft_app.main(["train", f"run_dir={run.folder}", hook[0]]) == 2
        assert sft_app.main(["train", str(run.folder / "config.yaml"), data, hook[0], hook[2]]) == 0
        assert Notifier.received == {"channel": IN_ENVIRONMENT, "api_key": TYPED, "header": f"Bearer {EXPANDED}"}
        for command in (["trace", "step=1"], ["evaluate", "evaluate.max_new_tokens=2"], ["profile"]):
            assert sft_app.main([*command, *run.argv()[1:]]) == 0

    files = {path: path.read_bytes() for path in run.folder.rglob("*") if path.is_file()}
    assert {"report.html", "README.md", "evaluation.json", "rejected.jsonl"} <= {path.name for path in files}
    assert [logged.history[-1]["_step"] for logged in logged_runs(run.folder)][-1] == 2
    # A record may be split over the log's blocks.
    logs = b"".join(record.SerializeToString() for path in files if path.suffix == ".wandb" for record in records(path))
    for secret in (IN_ENVIRONMENT, IN_URL, TYPED, EXPANDED):
        assert [path for path, content in files.items() if secret.encode() in content] == []
        assert secret.encode() not in logs
    said = "".join(capsys.readouterr())
    assert not any(secret in said for secret in (IN_ENVIRONMENT, IN_URL, TYPED, EXPANDED))
    assert MARKED.encode() in files[run.folder / "report.html"]
    assert MARKED.encode() not in logs + b"".join(content for path, content in files.items() if "wandb" in path.parts)


def test_what_is_no_secret_stays(monkeypatch, tmp_path):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path))
    for name, value in {"SORT_KEY": "name", "VAULT_AUTH_METHOD": "token-file", "DB_PASSWORD": "postgres"}.items():
        monkeypatch.setenv(name, value)
    values = {"eos_token": "<|im_end|>", "key": "question", "add_tokens": ["<a>"], "path": f"{tmp_path}/name.csv"}
    values["texts"] = ["psql -U postgres token-file", "https://host/a?zipcode=10001", "abfs://files@account/a"]
    assert masked_values(values) == values


def test_masking_twice_changes_nothing(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "long enough")
    once = masked("https://me:long enough@host/a?sig=abc&v=1")
    assert once == masked(once) == "https://me:${oc.env:DB_PASSWORD}@host/a?sig=***&v=1"
