"""Only files that the product wrote, and that are unchanged, are ever replaced or deleted."""

import json
import shutil
from pathlib import Path

import pytest

import sft_app
from sft_app.storage.ownership import RECORDS
from tests.training import faults
from tests.training.support import Run

MINE = b"My own notes.\n"
OPTIONS = ("data.bad_rows=skip", "logger=[csv,tensorboard]", "logger.report=true", "trainer.profiler=simple")
OPTIONS += ("trainer.max_steps=2", "checkpoint.keep=1", "verify.packs=1", "evaluate.max_new_tokens=0")
# By the first part of a file's name. `train` writes all the others.
WRITERS = {"preview": "preview", "profile": "profile", "verify": "verify", "trace-1": "trace", "evaluation": "evaluate"}


def command(run, name, *more):
    return sft_app.main([name, *run.argv(*more, *["step=1"] * (name == "trace"))[1:]])


@pytest.fixture(scope="module")
def complete(base_words, tmp_path_factory):
    """A run with every file that a command writes."""
    run = Run(tmp_path_factory.mktemp("complete") / "run", (*base_words, *OPTIONS))
    with pytest.MonkeyPatch.context() as patch:
        faults.InfiniteGradient((1,))(patch)
        faults.Signal(1)(patch)
        assert run.train("optimizer.lr=2e-3") == 75
    assert [command(run, name) for name in ("train", *WRITERS.values())] == [0] * 6
    return run


@pytest.fixture
def copy(complete, tmp_path):
    return Run(Path(shutil.copytree(complete.folder, tmp_path / "run", symlinks=True)), complete.words)


def names_in(folder):
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return sorted(name for name in names if "sft_app" not in name)


def test_the_users_files_under_every_name_are_left_alone(complete, tmp_path, monkeypatch):
    names = names_in(complete.folder)
    assert {"spikes.jsonl", "changes.jsonl", "csv/metrics.csv", "fit-profiler.txt", "export/README.md"} <= set(names)
    faults.no_weights(monkeypatch)
    for name in {name.partition("/")[0]: name for name in names}.values():
        (path := tmp_path / name.replace("/", "-") / name).parent.mkdir(parents=True)
        path.write_bytes(MINE)
        run = Run(tmp_path / name.replace("/", "-"), complete.words)
        assert command(run, WRITERS.get(name.partition(".")[0], "train")) == 2, name
        assert path.read_bytes() == MINE, name


def test_files_that_the_user_has_changed_are_left_alone(copy, monkeypatch):
    faults.no_weights(monkeypatch)
    names = [name for name in names_in(copy.folder) if name.count("/") == 0 and name != "fit-profiler.txt"]
    for name in (*names, "csv/metrics.csv", "export/README.md", "export/model.safetensors", "export/model.gguf"):
        path, writer = copy.folder / name, WRITERS.get(name.partition(".")[0], "train")
        written = path.read_bytes() if path.exists() else None
        path.write_bytes(MINE)
        assert command(copy, writer, *["trainer.max_steps=3"] * (writer == "train")) == 2, name
        assert not name.startswith("export/") or command(copy, "export") == 2
        assert path.read_bytes() == MINE, name
        path.unlink() if written is None else path.write_bytes(written)


@pytest.mark.parametrize("name", ["export", "checkpoints", "csv", "samples.jsonl", "report.html", RECORDS])
def test_a_link_is_neither_followed_nor_replaced(copy, tmp_path, name):
    outside = (copy.folder / name).rename(tmp_path / "outside")
    (copy.folder / name).symlink_to(outside)
    before = {path: path.stat().st_mtime_ns for path in (outside, *outside.rglob("*"))}
    assert copy.train("trainer.max_steps=3") == 2
    assert (copy.folder / name).is_symlink()
    assert {path: path.stat().st_mtime_ns for path in (outside, *outside.rglob("*"))} == before


def test_a_checkpoint_with_the_users_file_is_not_pruned_and_results_are_kept(copy):
    (notes := copy.folder / "checkpoints" / "step-00000002" / "notes.txt").write_bytes(MINE)
    first = (copy.folder / "evaluation.json").read_bytes()
    assert copy.train("trainer.max_steps=3") == command(copy, "evaluate", "trainer.max_steps=3") == 0
    assert notes.read_bytes() == MINE and copy.checkpoints() == [2, 3]
    assert (copy.folder / "evaluation.1.json").read_bytes() == first
    assert json.loads((copy.folder / "evaluation.json").read_text())["step"] == 3


def test_an_edited_config_is_used_and_kept(copy):
    path = copy.folder / "config.yaml"
    path.write_text(edited := "# A little longer.\n" + path.read_text().replace("max_steps: 2", "max_steps: 3"))
    assert sft_app.main(["train", f"run_dir={copy.folder}"]) == 0
    assert copy.series("step")[-1] == 3 and path.read_text() == edited


def test_what_cannot_be_shown_to_be_ours_is_kept_beside_the_new(copy):
    """As in a run of version 0.1, which kept no records."""
    shutil.rmtree(copy.folder / RECORDS)
    (copy.folder / "export" / ".sft_app.json").unlink()
    for name in ("report.html", "export/README.md"):
        (copy.folder / name).write_bytes(MINE)
    assert copy.train("trainer.max_steps=3") == 0
    assert [(copy.folder / name).read_bytes() for name in ("report.1.html", "export.1/README.md")] == [MINE, MINE]


def test_compare_keeps_a_page_that_is_not_its_own(complete, copy, tmp_path):
    words = ["compare", str(complete.folder), str(copy.folder), f"--output={tmp_path / 'page.html'}"]
    assert sft_app.main(words) == sft_app.main(words) == 0
    (tmp_path / "page.html").write_bytes(MINE)
    assert sft_app.main(words) == 2 and (tmp_path / "page.html").read_bytes() == MINE


def test_a_link_in_a_checkpoint_brings_no_private_file_into_the_export(copy, tmp_path):
    (tmp_path / "private").write_bytes(MINE)
    (copy.folder / "checkpoints" / "step-00000002" / "tokenizer" / "notes.txt").symlink_to(tmp_path / "private")
    assert command(copy, "export") == 0 and not (copy.folder / "export" / "notes.txt").exists()
