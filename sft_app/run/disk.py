"""Refuses a run that would fill its disk, before any weights load."""

import shutil
from pathlib import Path

from sft_app.autotune.host import Disk, checkpoint_bytes, disk_needs, export_bytes
from sft_app.autotune.job import GIB
from sft_app.checkpoint.checkpoints import checkpoint_folders
from sft_app.checkpoint.run_folder import CHECKPOINTS
from sft_app.errors import InputError
from sft_app.export.destinations import export_location
from sft_app.notices import Notice, warning
from sft_app.run.spec import RunSpec
from sft_app.storage.mirror import working_folder
from sft_app.storage.urls import Location, location

_FIX = "Free some space, use another run_dir or export.path, or set checkpoint.keep=1 checkpoint.keep_best=false."


def check_disk(spec: RunSpec, step: int) -> list[Notice]:
    """Raises if what is sure to be written after `step` does not fit, and warns if what may be written does not."""
    job, run_dir, notices = spec.job, location(spec.config.run_dir), []
    held, export = len(checkpoint_folders(run_dir)), export_bytes(job)
    needs = disk_needs(job, spec.plan, validates=bool(len(spec.data.validation)), after=step, held=held)
    if not isinstance(run_dir, Path):  # each rank uploads its shard, and then deletes it
        needs = (Disk(0, 0), Disk(0, 0))
    for_saves, for_export = _existing(run_dir / CHECKPOINTS), _existing(export_location(spec.config))
    is_one_disk = for_saves.stat().st_dev == for_export.stat().st_dev
    for is_sure, disk in zip((True, False), needs, strict=True):
        together = {for_saves: max(disk.while_training, disk.at_the_end + export)}
        for folder, needed in (
            together if is_one_disk else {for_saves: disk.while_training, for_export: export}
        ).items():
            total, _, free = shutil.disk_usage(folder)
            if not total or needed <= free:  # some mounts give no size
                continue
            text = (
                f"The run {'needs' if is_sure else 'may need'} {needed / GIB:,.1f} GiB on the disk of {folder}, which "
                f"has {free / GIB:,.1f} GiB free. A checkpoint takes {checkpoint_bytes(job) / GIB:,.1f} GiB, and the "
                f"export {export / GIB:,.1f}. {_FIX}"
            )
            if is_sure:
                raise InputError(text)
            notices.append(warning("disk", text))
    return notices


def _existing(place: Location) -> Path:
    """The nearest folder that exists, on the way up from where `place` is written."""
    path = (place if isinstance(place, Path) else working_folder(place)).resolve()
    return next(folder for folder in (path, *path.parents) if folder.exists())
