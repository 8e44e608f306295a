"""A run's folder may be someone else's, so a transform that only its saved config names is never imported."""

import re
import shlex
from collections.abc import Sequence

from sft_app.checkpoint.run_folder import read_record
from sft_app.config import Config
from sft_app.config.compose.consent import targets_in
from sft_app.config.saved import read_saved
from sft_app.config.slots import TARGET
from sft_app.data.transform import KEY, Transform


def allowed_transform(config: Config, argv: Sequence[str]) -> Transform:
    """The run's transform. Unless `argv` names its `_target_`, it is not imported, and only cached rows are used."""
    run_dir, slot = config.run_folder, config.data.transform
    saved = ((read_saved(run_dir) or {}).get("data") or {}).get("transform") or {}
    typed = {name for word in argv for name in re.findall(rf"{TARGET}\s*[=:]\s*['\"]?([\w.]+)", word)}
    missing = [f"{key}={target}" for key, target in targets_in(KEY, slot) if str(target) not in typed]
    if not (saved and missing):
        return Transform(slot)
    refusal = (
        f"The run in {run_dir} uses {KEY}, and the cache does not hold its output for this data and these settings. "
        f"Code that only a run's folder names is not imported. If you trust it, add: {shlex.join(missing)}"
    )
    if any(word.startswith("data.path=") for word in argv):
        refusal += f"\nFor a file that needs no transform, add: {KEY}.{TARGET}=null"
    record = read_record(run_dir) if slot == saved else None
    return Transform(slot, record.identity if record else {}, refusal)
