"""`export.path`."""

import pytest
import torch
from safetensors.torch import load_file

import sft_app


def test_an_export_goes_elsewhere_and_replaces_only_an_export(run, tiny_model, tmp_path, capsys):
    folder = tmp_path / "models" / "mine"
    assert run.train(f"export.path={folder}", "trainer.max_steps=2") == 0
    assert not (run.folder / "export").exists()
    again = ["export", f"run_dir={run.folder}", "export.dtype=bfloat16"]
    assert sft_app.main(again) == 0
    assert {weight.dtype for weight in load_file(folder / "model.safetensors").values()} == {torch.bfloat16}

    (folder / "notes.txt").write_text("mine")
    for path in (folder, folder / "notes.txt", tiny_model, run.folder, tmp_path):
        assert sft_app.main([*again, f"export.path={path}"]) == 2
        assert "export.path=" in capsys.readouterr().err
    assert (folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["config.json", "thesis.tex"])
def test_a_folder_in_use_is_refused_before_training(run, tmp_path, name):
    (folder := tmp_path / "theirs").mkdir()
    (folder / name).write_text("{}")
    assert run.train(f"export.path={folder}") == 2
    assert not run.checkpoints() and [path.name for path in folder.iterdir()] == [name]
