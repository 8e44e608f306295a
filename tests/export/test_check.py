"""An export is the trained model, and one that is not is refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import sft_app
from sft_app.export import check, export, loss_check
from tests.helpers import CHAT_TEMPLATE, random_chats, read_jsonl, save_tiny_model, write_jsonl
from tests.large_scores import save_with_large_scores
from tests.published import edit_json
from tests.training.faults import before_step
from tests.training.support import Run
from tests.training.test_outcomes import with_val_losses

TUNED = ("optimizer.lr=2e-2", "trainer.max_steps=3")


def export_again(run, *words):
    return sft_app.main(["export", f"run_dir={run.folder}", *words])


@torch.no_grad()
def stock_loss(folder, path):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    chats = [tokenizer.apply_chat_template(row["messages"], return_tensors="pt").input_ids for row in read_jsonl(path)]
    total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in chats)
    return total / sum(ids.numel() - 1 for ids in chats)


@pytest.fixture
def held_out(tmp_path):
    return write_jsonl(tmp_path / "held_out.jsonl", random_chats(4, seed=9))


@pytest.mark.parametrize(
    "words",
    [
        (),
        ("lora=default",),
        ("lora=default", "lora.target_modules=[q_proj,lm_head]"),
        ("lora=default", "lora.target_modules=[embed_tokens]"),
        ("model.add_tokens=[cat dog]",),
        ("lora=default", "model.add_tokens=[cat dog]"),
        ("trainer=fsdp",),
    ],
    ids=lambda words: " ".join(words) or "full",
)
def test_the_export_has_the_last_validation_loss(run, held_out, words):
    run = run.at("run", *TUNED, f"data.val_path={held_out}", "data.val_fraction=0", "data.train_on=all", *words)
    assert run.train_on_ranks(2) == [0, 0] if "trainer=fsdp" in words else run.train() == 0
    first, *_, last = run.series("val/loss")
    assert abs(first - last) > 0.01
    assert stock_loss(run.folder / "export", held_out) == pytest.approx(last, abs=1e-4)
    assert "Export checked" in (run.folder / "export" / "README.md").read_text()


@pytest.fixture(scope="module")
def lora_run(base_words, tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("lora") / "run", (*base_words, *TUNED, "lora=default"))
    assert run.train() == 0
    return run


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def unmerged_layer(folder, base):
    name = "model.layers.1.self_attn.k_proj.weight"
    weights = load_file(folder / "model.safetensors") | {name: load_file(base / "model.safetensors")[name]}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def changed_tensors(change):
    def fault(folder, base):
        weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        change(weights)
        save_file(weights, folder / "model.safetensors", {"format": "pt"})

    return fault


def other_stop(folder, base):
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token_id": 0}))


FAULTS = {
    "merge": (unmerged_layer, "k_proj.weight is not the trained one"),
    "untrained": (lambda folder, base: shutil.copy(base / "model.safetensors", folder), "is not the trained one"),
    "dropped": (
        changed_tensors(lambda weights: weights.pop("model.norm.weight")),
        "lacks the base's tensor model.norm",
    ),
    "frozen": (changed_tensors(lambda weights: weights["model.norm.weight"].mul_(1 + 1e-6)), "was not trained"),
    "extra": (changed_tensors(lambda weights: weights.update(more=torch.ones(1))), "that the base lacks, more"),
    "settings": (lambda folder, _: edit_json(folder / "generation_config.json", top_p=0.5), "has in generation_config"),
    "rope": (lambda folder, _: edit(folder / "config.json", "10000.0", "500.0"), "its loss on a few samples"),
    "template": (lambda folder, _: edit(folder / "chat_template.jinja", "|>\n", "|>"), "its chat template writes"),
    "stop": (other_stop, "its stop tokens are <|endoftext|>"),
    "eos": (
        lambda folder, _: edit(folder / "tokenizer_config.json", '"eos_token": "<|im_end', '"eos_token": "<|im_start'),
        "its eos_token is <|im_start|>",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught_and_nothing_is_lost(lora_run, run, tiny_model, monkeypatch, capsys, name):
    fault, cause = FAULTS[name]
    shutil.copytree(lora_run.folder, run.folder)

    def check_export(folder, *arguments):
        fault(folder, tiny_model)
        return check.check_export(folder, *arguments)

    monkeypatch.setattr(export, "check_export", check_export)
    assert export_again(run) == 1
    assert cause in " ".join(capsys.readouterr().err.split())
    assert run.checkpoints() == lora_run.checkpoints()
    torch.testing.assert_close(run.weights(), lora_run.weights(), rtol=0, atol=0)


def test_the_check_needs_no_data_and_can_leave_the_layers_on_the_disk(run, chat_file, tmp_path, monkeypatch, capsys):
    data = shutil.copy(chat_file, tmp_path / "gone.jsonl")
    assert run.train(f"data.path={data}", f"data.cache_dir={tmp_path / 'cache'}", *TUNED) == 0
    data.unlink()
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setattr(check, "_IN_MEMORY_BYTES", 0)
    capsys.readouterr()
    assert export_again(run) == 0
    assert "tokens of the training data" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("kind", ["chats", "raw text"])
def test_the_template_is_checked_whichever_rows_are_kept(run, tmp_path, capsys, kind):
    rows = random_chats(30) if kind == "chats" else [{"text": f"the cat {n}"} for n in range(30)]
    path = write_jsonl(tmp_path / "rows.jsonl", [row | {"n": n} for n, row in enumerate(rows)])
    assert run.train(f"data.path={path}", "data.filter='n > 9'", "trainer.max_steps=1") == 0
    assert ("4 of the data's chats" if kind == "chats" else "a built-in chat") in capsys.readouterr().out


@pytest.mark.parametrize(
    "words",
    [
        ("lora.target_modules=[lm_head]", "model.add_tokens=[cat dog]"),
        ("export.merge_lora=false", "model.config.rope_theta=500"),
    ],
)
def test_what_no_export_could_hold_is_refused_before_training(run, words):
    assert run.train("lora=default", *words) == 2 and not run.checkpoints()


def test_a_few_wrong_stop_tokens_do_not_hide_in_half_precisions_tolerance(lora_run, run, monkeypatch, capsys):
    def token_losses(model, samples):
        pairs = zip(samples, original(model, samples), strict=True)
        return [torch.tensor(losses) + 0.25 * (torch.tensor(ids[1:]) == 2) for ids, losses in pairs]

    shutil.copytree(lora_run.folder, run.folder)
    original = loss_check.token_losses
    monkeypatch.setattr(loss_check, "_NOISE_FACTOR", 1)  # a tenth of these short chats are stop tokens
    monkeypatch.setattr(loss_check, "_LEAST_TOLERANCE", 0.15)
    monkeypatch.setattr(loss_check, "token_losses", token_losses)
    assert export_again(run, "export.dtype=bfloat16") == 1
    assert "its loss on the stop tokens" in " ".join(capsys.readouterr().err.split())


def test_training_that_half_precision_would_round_away_is_exported_in_fp32(run, tmp_path, monkeypatch, capsys):
    base = save_tiny_model(tmp_path / "base", dtype="bfloat16")
    assert run.train(f"model.name={base}", "optimizer.lr=2e-5") == 0
    assert "The export is in float32" in capsys.readouterr().err
    assert export_again(run, "export.dtype=bfloat16") == 1
    assert "rounding leaves only" in " ".join(capsys.readouterr().err.split())
    assert {weight.dtype for weight in run.weights().values()} == {torch.float32}


@pytest.mark.long
@pytest.mark.parametrize("lora", ["none", "default"])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("scores", [pytest.param("usual", marks=pytest.mark.slow), "large"])
def test_a_right_export_passes_in_every_pair_of_precisions(run, tiny_model, tmp_path, scores, precision, lora):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    if scores == "large":
        save_with_large_scores(tiny_model, base)
    words = (f"model.name={base}", f"trainer.precision={precision}", f"lora={lora}", "data.val_fraction=0")
    assert run.train(*words, "trainer.max_steps=2") == 0
    assert [export_again(run, f"export.dtype={dtype}") for dtype in ("bfloat16", "float16")] == [0, 0]


def test_an_export_that_never_got_a_tiny_training_fails(run, monkeypatch, capsys):
    """The writer itself is at fault here, so only the losses can tell, and they moved by less than the tolerance."""
    assert run.train("lora=default", "optimizer.lr=1e-6", "trainer.max_steps=2") == 0
    monkeypatch.setattr("peft.tuners.lora.Linear.merge", lambda self: None)
    assert export_again(run) == 1
    assert "those from before the training" in " ".join(capsys.readouterr().err.split())


def test_weights_that_are_not_finite_are_not_exported(run, monkeypatch, capsys):
    def spoil(module, step):
        module.model.model.get_input_embeddings().weight.data[-1] = torch.inf

    untied = save_tiny_model(run.folder.with_name("base"), tie_word_embeddings=False)
    before_step(monkeypatch, spoil)
    assert run.train(f"model.name={untied}", "trainer.max_steps=1") == 1
    assert "finite" in capsys.readouterr().err and not (run.folder / "export").exists()


def test_a_model_that_got_worse_on_held_out_rows_is_exported_with_a_warning(run, monkeypatch, capsys):
    with_val_losses(monkeypatch, 4, 5)
    assert run.train("trainer.max_steps=2", "logger.report=true") == 0
    pages = [(run.folder / name).read_text() for name in ("report.html", "export/README.md")]
    assert all("The validation loss rose" in text for text in ("".join(capsys.readouterr()), *pages))


def test_a_template_with_its_own_end_marker_sets_the_eos_token(run, tmp_path):
    template = "{{ eos_token }}" + CHAT_TEMPLATE
    base = save_tiny_model(tmp_path / "base", template=template, eos_token_id=0)
    edit(base / "tokenizer_config.json", '"eos_token": "<|im_end|>"', '"eos_token": "<|endoftext|>"')
    (base / "tokenizer.model").write_bytes(b"pieces")
    assert run.train(f"model.name={base}", "trainer.max_steps=1") == 0
    before, after = (AutoTokenizer.from_pretrained(folder) for folder in (base, run.folder / "export"))
    chat = random_chats(1)[0]["messages"]
    assert after.eos_token == "<|im_end|>"
    assert after.apply_chat_template(chat).input_ids == before.apply_chat_template(chat).input_ids
    assert (run.folder / "export" / "tokenizer.model").read_bytes() == b"pieces"


def test_lora_trains_the_stop_token_that_a_base_model_never_learned(run, tmp_path, capsys):
    base = save_tiny_model(tmp_path / "base")
    weights = load_file(base / "model.safetensors")
    rows = weights["model.embed_tokens.weight"]
    rows[2] = rows[0]  # <|im_end|>, and a token that the data does not use
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    assert run.train(f"model.name={base}", "lora=default", *TUNED) == 0
    assert "The rows of <|im_end|> are trained too" in capsys.readouterr().out
    older = run.at("older", f"model.name={base}", "lora=default", "export.merge_lora=false", "trainer.max_steps=1")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sft_app.run.vocabulary.untrained_rows", lambda *_: [])
        assert older.train() == 0
    assert run.at("next").train(f"model.name={older.folder / 'export'}", "trainer.max_steps=1") == 0
    assert (run.weights()["model.embed_tokens.weight"] != rows).any(1).nonzero().flatten().tolist() == [2]


@pytest.mark.parametrize("more", [(), ("model.add_tokens=[cat dog]",)], ids=["plain", "added token"])
def test_training_goes_on_from_an_adapter(run, more):
    assert run.train("lora=default", "lora.rank=4", "export.merge_lora=false", *TUNED, *more) == 0
    second = run.at("second", f"model.name={run.folder / 'export'}", "trainer.max_steps=3")
    assert second.train("lora.rank=8") == 2
    assert second.train() == 0
    assert second.series("val/loss")[0] == pytest.approx(run.series("val/loss")[-1], rel=1e-5)
    assert second.series("val/loss")[-1] < second.series("val/loss")[0]
