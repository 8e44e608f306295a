"""`verify`: packed against unpacked, on the user's model and data."""

import json
from collections.abc import Sequence
from pathlib import Path

from sft_app.config import Config
from sft_app.console import say, tokenizing_progress
from sft_app.errors import RunError
from sft_app.evaluation.verify import verify
from sft_app.report.verdict import show_verification
from sft_app.training.run import with_runtime
from sft_app.training.runtime import Runtime


def run(config: Config, argv: Sequence[str]) -> None:
    with tokenizing_progress() as progress:
        with_runtime(config, _verify_and_report, argv=argv, progress=progress)


def _verify_and_report(runtime: Runtime) -> None:
    verification = verify(runtime)
    path = Path(runtime.config.run_dir) / "verify.json"
    if runtime.rank == 0:
        show_verification(verification)
        path.parent.mkdir(parents=True, exist_ok=True)
        # Through loads, so that NaN and infinity, which JSON lacks, become null.
        strict = json.loads(json.dumps(verification.as_dict()), parse_constant=lambda _: None)
        path.write_text(json.dumps(strict, indent=2), encoding="utf-8")
    if verification.failure:
        raise RunError(f"verify failed. {verification.failure.complaint} Details: {path}" if runtime.rank == 0 else "")
    if runtime.rank == 0:
        say(f"Passed: training equals the stock model on one sample at a time. Details: {path}", style="green")
