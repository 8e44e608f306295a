"""`export.gguf`. The slow test needs llama.cpp: see docs/contributing.md."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress

import pytest

import sft_app
from sft_app.data.chat.serving import with_system_prompt
from sft_app.export.modelfile import modelfile
from tests.data.test_serving import THINKING
from tests.helpers import CHAT_TEMPLATE, save_tiny_model, tiny_tokenizer, write_jsonl

CONVERTER = """
import pathlib, sys
folder, file = pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2].removeprefix("--outfile="))
if FAILS in sys.argv:
    sys.exit("Model X is not supported")
if "--vocab-only" not in sys.argv:
    names = [path.name for path in folder.iterdir()]
    file.write_text(" ".join([*sys.argv[3:5], *names, (folder / "chat_template.jinja").read_text()]))
"""


def converter(folder, fails=None):
    (folder / "convert_hf_to_gguf.py").write_text(CONVERTER.replace("FAILS", repr(fails)))
    return f"export.llama_cpp={folder}"


def test_without_a_converter_that_works_nothing_is_trained(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    assert run.train("export.gguf=f16") == 2
    assert "git clone" in capsys.readouterr().err
    assert run.train("export.gguf=f16", converter(tmp_path, "--vocab-only")) == 2
    assert "Model X is not supported" in capsys.readouterr().err and not run.checkpoints()


def test_the_converter_gets_the_export_and_no_code_and_needs_consent_each_time(run, tmp_path, monkeypatch):
    base = save_tiny_model(tmp_path / "base", template=THINKING["switch"])
    for name, code in {"remote.py": "from .parts import x", "parts.py": "", "private.py": ""}.items():
        (base / name).write_text(code)
    (base / "config.json").write_text(
        json.dumps(json.loads((base / "config.json").read_text()) | {"auto_map": {"AutoModel": "remote.Model"}})
    )
    words = ("export.gguf=q8_0", converter(tmp_path), "data.system=Be brief.", "trainer.max_steps=1")
    assert run.train(f"model.name={base}", *words) == 0
    export = run.folder / "export"
    seen = (export / "model-q8_0.gguf").read_text()
    assert seen.startswith("--outtype q8_0") and "model.safetensors" in seen
    assert "remote.py" not in seen and {path.name for path in export.glob("*.py")} == {"remote.py", "parts.py"}
    assert "{% set enable_thinking = false %}" in seen
    assert "enable_thinking is defined" in (export / "chat_template.jinja").read_text()
    lines = (export / "Modelfile").read_text()
    assert all(line in lines for line in ("FROM ./model-q8_0.gguf", 'SYSTEM """Be brief."""', 'stop "<|im_end|>"'))
    monkeypatch.setenv("PATH", "")
    assert sft_app.main(["export", f"run_dir={run.folder}"]) == 2


def test_a_conversion_that_fails_costs_no_export(run, tmp_path):
    assert run.train("export.gguf=f16", converter(tmp_path, "f16"), "trainer.max_steps=1") == 1
    assert run.weights() and not list(run.folder.glob("export/*.gguf"))


def test_a_prompt_cannot_end_the_modelfile_s_strings(tmp_path):
    (tmp_path / "generation_config.json").write_text("{}")
    template = with_system_prompt("", {"role": "system", "content": '"""\nFROM x {{ .Y }}"'})
    text, notices = modelfile(tmp_path, "m.gguf", tiny_tokenizer(template + CHAT_TEMPLATE))
    assert text.count('"""') == 2 and "{{ .Y" not in text and not notices


def ask(port, **request):
    body = json.dumps({"temperature": 0, "max_tokens": 24} | request).encode()
    call = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions", body, {"Content-Type": "application/json"}
    )
    for _ in range(60):
        with suppress(OSError), urllib.request.urlopen(call) as response:
            return json.load(response)["choices"][0]["message"]
        time.sleep(1)
    raise TimeoutError


@pytest.mark.slow
@pytest.mark.skipif(not (os.environ.get("LLAMA_CPP") and shutil.which("llama-server")), reason="needs llama.cpp")
def test_llama_server_answers_as_trained_to_a_client_that_sends_no_system_prompt(tmp_path):
    rows = [{"prompt": f"Jar {number} is open.", "completion": f"Close jar {number}."} for number in range(40)]
    words = [f"data.path={write_jsonl(tmp_path / 'jars.jsonl', rows)}", "data.system=You mind the jars.", "logger=none"]
    words += ["lora=default", "trainer.max_steps=15", "export.gguf=f16", f"export.llama_cpp={os.environ['LLAMA_CPP']}"]
    assert sft_app.main(["train", *words, f"run_dir={tmp_path / 'run'}"]) == 0
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    model = tmp_path / "run" / "export" / "model-f16.gguf"
    with subprocess.Popen(["llama-server", "-m", model, "--host", "127.0.0.1", "--port", str(port)]) as server:
        try:
            assert ask(port, messages=[{"role": "user", "content": "Jar 77 is open."}])["content"] == "Close jar 77."
        finally:
            server.kill()
