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
    assert sft_app.main([*again, f"export.path={folder}"]) == 0
    assert {weight.dtype for weight in load_file(folder / "model.safetensors").values()} == {torch.bfloat16}

    (folder / "handler.py").write_text("mine")
    for path in (folder, folder / "handler.py", tiny_model, run.folder, tmp_path):
        assert sft_app.main([*again, f"export.path={path}"]) == 2
        assert "export.path=" in capsys.readouterr().err
    assert (folder / "handler.py").read_text() == "mine"


@pytest.mark.parametrize("name", ["config.json", "thesis.tex"])
def test_a_folder_in_use_is_refused_before_training(run, tmp_path, name):
    (folder := tmp_path / "theirs").mkdir()
    (folder / name).write_text("{}")
    assert run.train(f"export.path={folder}") == 2
    assert not run.checkpoints() and [path.name for path in folder.iterdir()] == [name]


def test_one_runs_export_is_not_taken_for_anothers(run, tmp_path, capsys):
    first, second = (run.at(name, f"export.path={tmp_path / 'shared'}", "trainer.max_steps=1") for name in "ab")
    assert first.at("sweep").train("-m", "seed=1,2") == 2
    assert first.train() == 0
    assert second.train("seed=1") == 2 and not second.checkpoints()
    assert "export.overwrite=true" in capsys.readouterr().err
    assert second.train("seed=1", "export.overwrite=true") == 0
    assert sft_app.main(["evaluate", f"run_dir={first.folder}"]) == 2
    assert "no exported model of its own" in " ".join(capsys.readouterr().err.split())
    assert second.train("seed=1", "export.dtype=float16") == 2
    assert f"sft-app export run_dir={second.folder} export.dtype=float16" in capsys.readouterr().err
