import json

import pytest
import torch
from safetensors.torch import load_file

from sft_app import main
from sft_app.model.attention import portable
from sft_app.model.checks import isolation
from sft_app.model.losses import chunking
from tests import faults
from tests.families import tiny_family_model
from tests.helpers import random_chats, read_jsonl, tiny_tokenizer, write_jsonl
from tests.training.support import Run

PRECISIONS = ["32-true", "bf16-mixed"]
FAULTS = faults.BATCH_FAULTS | faults.KERNEL_FAULTS


def save_family(folder, family, **settings):
    tiny_family_model(family, **settings).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return f"model.name={folder}"


@pytest.fixture
def verify(overrides, tmp_path):
    def run(*more):
        code = main(["verify", *overrides, "verify.packs=1", *more])
        return code, json.loads((tmp_path / "run" / "verify.json").read_text())

    return run


def checks_of(report, verdict=0):
    return {check["name"]: check for check in report["verdicts"][verdict]["checks"]}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    "more",
    [[], ["packing=pad", "batch.tokens_per_micro_batch=400"], ["lora=default", "model.gradient_checkpointing=true"]],
)
def test_a_sound_run_passes(verify, precision, more):
    code, report = verify(f"trainer.precision={precision}", *more)
    assert (code, report["passed"], report["mode"]) == (0, True, "packed")
    checks = checks_of(report)
    assert checks.keys() >= {
        "labels",
        "tokens",
        "positions",
        "cu_seqlens",
        "isolation",
        "control",
        "logits",
        "gradient",
    }
    assert checks["kernel"]["value"] == 2  # one call in each layer
    assert checks["control"]["value"] > 0.01
    assert len(report["verdicts"][0]["samples"]) > 1


@pytest.mark.parametrize("precision", PRECISIONS)
def test_shared_prefixes_are_replayed(verify, precision, tmp_path):
    data = write_jsonl(tmp_path / "shared.jsonl", random_chats(60, system="the red cat runs over the hill " * 4))
    code, report = verify(
        f"data.path={data}", "data.max_length=256", "batch.tokens_per_step=2048", f"trainer.precision={precision}"
    )
    assert (code, report["share_prefixes"]) == (0, True)
    assert sum(sample["tokens"] for sample in report["verdicts"][0]["samples"]) > 256


def test_wrong_lean_layers_fail_verify_and_train_goes_on_without_them(verify, overrides, monkeypatch, capsys):
    faults.wrong_lean_norm(monkeypatch)
    code, report = verify()
    assert code == 1
    assert "model.lean_layers=false" in report["failure"]
    assert verify("model.lean_layers=false")[0] == 0
    capsys.readouterr()
    assert main(["train", *overrides, "trainer.max_steps=1", "verify.at_start=true", "packing.require=true"]) == 0
    assert "The lean norms failed" in "".join(capsys.readouterr())


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_and_is_named(verify, monkeypatch, capsys, fault, precision):
    fault(monkeypatch)
    code, report = verify(f"trainer.precision={precision}")
    assert (code, report["passed"]) == (1, False)
    assert FAULTS[fault] in report["failure"]
    assert "First at sample data:" in report["failure"]
    assert FAULTS[fault] in capsys.readouterr().err


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_lost_window_is_named(verify, monkeypatch, tmp_path, precision):
    words = save_family(tmp_path / "mistral", "mistral", sliding_window=12), f"trainer.precision={precision}"
    assert verify(*words)[0] == 0
    faults.lost_window(monkeypatch)
    code, report = verify(*words)
    assert code == 1
    assert "the sliding window of 12 tokens is lost" in report["failure"]


def test_a_wrong_backward_pass_in_the_loss_is_named(verify, monkeypatch):
    monkeypatch.setattr(chunking, "_add_product", lambda _, left, right: 1.05 * left @ right)
    assert "gradient: " in verify()[1]["failure"]


def test_a_wrong_backward_pass_in_the_kernel_cannot_hide_in_the_rounding_of_experts(verify, monkeypatch, tmp_path):
    monkeypatch.setattr(portable, "_add_to_columns", lambda *_: None)
    _, report = verify(save_family(tmp_path / "mixtral", "mixtral"), "trainer.precision=bf16-mixed")
    assert "wrong backward pass in the portable kernel" in report["failure"]


@pytest.mark.slow
def test_a_crash_on_one_sharded_rank_ends_the_job_and_does_not_hang_it(overrides, tmp_path):
    run = Run(tmp_path / "run", tuple(overrides))
    codes = run.train_on_ranks(2, "trainer=fsdp", fault=faults.crash_on_rank_one)
    assert all(codes), "every rank has ended, and with a failure"
    assert "only on this rank" in run.output(1)


def test_a_blind_isolation_test_does_not_pass(verify, monkeypatch):
    monkeypatch.setattr(isolation, "position_errors", lambda found, _: torch.zeros(len(found)))
    assert "blind" in verify()[1]["failure"]


def test_a_model_that_falls_back_passes_with_no_control(verify, tmp_path):
    code, report = verify(save_family(tmp_path / "bloom", "bloom"))
    assert (code, report["mode"]) == (0, "rows")
    assert "control" not in checks_of(report)
    assert "attention interface" in " ".join(report["notes"])


@pytest.mark.parametrize(("fault", "code"), [(None, 0), (faults.kernel_off_by_one, 1)])
def test_under_fsdp_with_bf16_and_gradient_checkpointing(overrides, tmp_path, fault, code):
    words = ["trainer=fsdp", "trainer.precision=bf16-mixed", "model.gradient_checkpointing=true", "verify.packs=1"]
    run = Run(tmp_path / "run", tuple(overrides), command="verify")
    assert run.train_on_ranks(2, *words, "packing.share_prefixes=true", fault=fault) == [code, code]
    report = json.loads((run.folder / "verify.json").read_text())
    assert (report["passed"], report["sharded"], report["ranks"]) == (code == 0, True, 2)


def losses(overrides, run_dir, *more):
    assert main(["train", *overrides, f"run_dir={run_dir}", "trainer.max_steps=3", "optimizer.lr=1e-3", *more]) == 0
    return [line["train/loss"] for line in read_jsonl(run_dir / "metrics.jsonl") if line["step"]]


def test_a_multimodal_model_gets_no_vision_adapter_and_keeps_its_processor(overrides, tmp_path):
    model = save_family(tmp_path / "gemma3", "gemma3")
    (tmp_path / "gemma3" / "preprocessor_config.json").write_text("{}")
    run_dir = tmp_path / "run"
    losses(overrides, run_dir, model, "lora=default")
    assert (run_dir / "export" / "preprocessor_config.json").is_file()
    assert main(["export", f"run_dir={run_dir}", "export.merge_lora=false"]) == 0
    assert {"language_model" in name for name in load_file(run_dir / "export" / "adapter_model.safetensors")} == {True}


def test_the_start_up_check_leaves_the_run_untouched(overrides, tmp_path):
    unchecked = losses(overrides, tmp_path / "a", "model.dropout=0.1", "verify.at_start=false")
    assert losses(overrides, tmp_path / "b", "model.dropout=0.1") == unchecked


def test_training_falls_back_from_a_leak_and_gets_the_right_losses(overrides, tmp_path, monkeypatch, capsys):
    sound = losses(overrides, tmp_path / "a")
    faults.kernel_ignores_boundaries(monkeypatch)
    assert losses(overrides, tmp_path / "b") == pytest.approx(sound, rel=1e-5)
    assert "Falling back to one sample per row" in "".join(capsys.readouterr())
    assert main(["train", *overrides, "packing.require=true"]) == 2
    assert "packing.require=false" in capsys.readouterr().err


def test_dropout_turns_sharing_off_or_is_an_error(overrides, tmp_path, capsys):
    losses(overrides, tmp_path / "a", "model.dropout=0.1")
    assert "Prefixes are not shared: with dropout" in "".join(capsys.readouterr())
    assert main(["train", *overrides, "model.dropout=0.1", "packing.share_prefixes=true"]) == 2


@pytest.mark.slow
def test_the_auxiliary_loss_is_logged_and_no_layout_changes_it(overrides, tmp_path):
    model = save_family(tmp_path / "mixtral", "mixtral", router_aux_loss_coef=0.5)
    found = []
    for layout in ("bfd", "pad"):
        losses(overrides, tmp_path / layout, model, f"packing={layout}")
        found.append(
            [line["train/aux_loss"] for line in read_jsonl(tmp_path / layout / "metrics.jsonl") if line["step"]]
        )
    assert found[0] == pytest.approx(found[1], rel=1e-4)
    assert min(found[0]) > 1


@pytest.mark.gpu
@pytest.mark.parametrize("attention", ["auto", "varlen", "portable"])
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_verify_passes_on_a_gpu(verify, attention, precision):
    words = [f"model.attention={attention}", f"trainer.precision={precision}", "trainer.devices=1"]
    code, report = verify(*words, "packing.share_prefixes=true", "model.gradient_checkpointing=true")
    assert (code, report["mode"]) == (0, "packed")


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_pretrained_models_pass(verify, model, precision, tmp_path):
    exchanges = [("Add 2 and 3.", "5"), ("Name a colour.", "Blue."), ("Say hello.", "Hello there!")]
    data = write_jsonl(tmp_path / "few.jsonl", [{"prompt": prompt, "response": answer} for prompt, answer in exchanges])
    words = [f"model.name={model}", f"data.path={data}", "data.val_fraction=0", "model.chat_template=chatml"]
    code, report = verify(*words, f"trainer.precision={precision}")
    assert (code, report["mode"]) == (0, "packed")
