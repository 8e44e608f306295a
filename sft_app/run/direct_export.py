"""Exports the weights that a run holds in memory, by way of a checkpoint that is thrown away."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from sft_app.checkpoint.checkpoints import Checkpoint, read_checkpoint, save_checkpoint
from sft_app.checkpoint.identity import changeable_settings, run_identity
from sft_app.checkpoint.run_folder import EXPORT
from sft_app.checkpoint.tensor_files import model_tensors
from sft_app.console import show
from sft_app.errors import InputError
from sft_app.export.export import export_checkpoint
from sft_app.run.run import Run
from sft_app.storage import writing


def export_current_weights(run: Run, folder: Path) -> None:
    """All ranks have to call this."""
    spec, config, ranks = run.spec, run.spec.config, run.spec.ranks

    def make_room() -> Path:
        if folder.exists():
            raise InputError(f"{folder} exists. Export into a new folder.")
        with writing(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))

    def export() -> None:
        temporary = replace(config, run_dir=str(run_dir), export=replace(config.export, path=None))
        export_checkpoint(temporary, read_checkpoint(checkpoint.folder), show)
        (run_dir / EXPORT).rename(folder)

    if not spec.parallelism.is_sharded:
        run.model.to(ranks.device)  # a Trainer leaves it on the host when it ends
    facts = run_identity(config, spec.data, spec.plan), changeable_settings(config, spec.plan)
    ids = list(spec.data.stop_ids), list(spec.vocabulary.new_ids)
    run_dir = ranks.on_rank_zero(make_room)
    checkpoint = Checkpoint(run_dir / "weights", *facts, *ids, run.state, spec.data.rows)
    try:
        with run.averaged():
            files = run.reference_losses.files(run.model)
            tensors = model_tensors(spec.parallelism.saved_model(run.model.model))
            save_checkpoint(checkpoint, tensors, spec.data.tokenizer, files, ranks)
        ranks.on_rank_zero(export)
    finally:
        if ranks.rank == 0:
            shutil.rmtree(run_dir, ignore_errors=True)
