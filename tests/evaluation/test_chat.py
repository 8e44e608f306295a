"""`chat` answers as plain transformers does for a client of the export."""

import io

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sft_app
from sft_app import console
from sft_app.report import chat as view
from tests.training.support import Run


@pytest.fixture(scope="module")
def tuned(base_words, tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("chat") / "run", (*base_words, "data.system=over the hill", "optimizer.lr=1e-2"))
    assert run.train("lora=default") == 0
    return run


def talk(monkeypatch, capsys, lines, *words):
    capsys.readouterr()
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    code = sft_app.main(["chat", "chat.max_new_tokens=6", *words])
    return code, capsys.readouterr().out.replace(" … (cut off)", "")


@torch.no_grad()
def served(weights, export, *questions):
    tokenizer, model = AutoTokenizer.from_pretrained(export), AutoModelForCausalLM.from_pretrained(weights)
    messages, answers = [], ""
    for question in questions:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        assert "system\nover the hill" in tokenizer.decode(prompt.input_ids[0])
        written = model.generate(**prompt, max_new_tokens=6)[0, prompt.input_ids.shape[1] :]
        messages.append({"role": "assistant", "content": tokenizer.decode(written).removesuffix("<|im_end|>")})
        answers += console.printable(messages[-1]["content"]) + "\n"
    return answers


def test_a_chat_keeps_its_history_until_it_is_reset(tuned, monkeypatch, capsys):
    export = tuned.folder / "export"
    wanted = served(export, export, "red cat", "blue dog") + served(export, export, "blue dog")
    lines = ["red cat", "", "blue dog", "/reset", "blue dog", "/exit", "never asked"]
    assert talk(monkeypatch, capsys, lines, f"run_dir={tuned.folder}") == (0, wanted)
    assert talk(monkeypatch, capsys, lines, f"model.name={export}", "trainer.precision=32-true") == (0, wanted)


def test_the_base_gets_the_same_prompt(tuned, tiny_model, monkeypatch, capsys):
    export = tuned.folder / "export"
    before, after = served(tiny_model, export, "red cat"), served(export, export, "red cat")
    assert before != after
    both = talk(monkeypatch, capsys, ["red cat"], f"run_dir={tuned.folder}", "chat.model=both")
    assert both == (0, f"base:\n{before}tuned:\n{after}")
    assert talk(monkeypatch, capsys, ["red cat"], f"model.name={export}", "chat.model=both")[0] == 2


@pytest.mark.parametrize("labels", [["tuned"], ["base", "tuned"]])
def test_a_terminal_shows_each_piece_at_once_and_as_text(monkeypatch, capsys, labels):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    seen = []

    def answer(label, show):
        show(f"[bold]{label}\x07")
        seen.append(capsys.readouterr().out)
        return True

    view.show_answers(labels, answer)
    assert any(all(f"[bold]{label}\\x07" in line for label in labels) for line in seen[-1].splitlines())
