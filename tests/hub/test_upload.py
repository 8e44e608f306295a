"""`export.hub_id`."""

import pytest

import sft_app


def uploaded(hub):
    return {
        name: data for name, data in hub.repositories["model", "owner/tuned"]["main"][1].items() if ".git" not in name
    }


def test_the_export_is_uploaded_privately_and_replaced_whole(hub, run):
    def exported():
        return {path.name: path.read_bytes() for path in (run.folder / "export").iterdir()}

    assert run.train("export.hub_id=owner/tuned", "lora=default", "trainer.max_steps=1") == 0
    assert hub.private == {"owner/tuned"} and uploaded(hub) == exported()
    assert sft_app.main(["export", f"run_dir={run.folder}", "export.merge_lora=false"]) == 0
    assert "model.safetensors" in uploaded(hub)  # a saved config does not upload
    assert (
        sft_app.main(["export", f"run_dir={run.folder}", "export.merge_lora=false", "export.hub_id=owner/tuned"]) == 0
    )
    assert "model.safetensors" not in uploaded(hub) and uploaded(hub) == exported()


@pytest.mark.parametrize(
    ("role", "name", "cause"),
    [
        (None, "tuned", "HF_TOKEN"),
        ("read", "tuned", "only read"),
        ("fineGrained", "tuned", "write access"),
        ("write", "tiny", "public"),
    ],
)
def test_an_upload_that_cannot_work_is_refused_before_training(hub, run, capsys, role, name, cause):
    hub.role = role
    assert run.train(f"export.hub_id=owner/{name}") == 2
    assert cause in " ".join(capsys.readouterr().err.split()) and not run.checkpoints()


def test_another_model_is_not_replaced(hub, run, capsys):
    assert run.train("export.hub_id=owner/tiny", "export.hub_private=false") == 2
    assert "is no export" in " ".join(capsys.readouterr().err.split())


def test_a_failed_upload_keeps_the_export_and_the_same_command_tries_again(hub, run):
    run = run.at("run", "export.hub_id=owner/tuned", "trainer.max_steps=1")
    hub.fault = lambda _, call: 403 if "/commit/" in call else None
    assert run.train() == 1
    assert run.weights() and not uploaded(hub)
    hub.fault = lambda *_: None
    assert run.train() == 0
    assert "model.safetensors" in uploaded(hub)


def test_another_runs_upload_and_the_users_files_are_kept(hub, run, capsys):
    first, second = (run.at(name, "export.hub_id=owner/tuned", "trainer.max_steps=1") for name in "ab")
    assert first.train() == 0
    mine = {"README.md": b"My own words", "extra.safetensors": b"mine"}
    hub.push("model", "owner/tuned", uploaded(hub) | mine)
    before = uploaded(hub)
    assert second.train("seed=1") == 2
    assert "export.overwrite=true" in capsys.readouterr().err and uploaded(hub) == before
    assert second.train("seed=1", "export.overwrite=true") == 0
    assert uploaded(hub).items() >= mine.items() and uploaded(hub)["model.safetensors"] != before["model.safetensors"]
