"""`verify`: compare packed with unpacked training, on the user's model and data."""

import json
from collections.abc import Sequence

from sft_app.checkpoint.run_folder import require_writable
from sft_app.config import Config
from sft_app.console import say
from sft_app.distributed.parallelism import choose_parallelism
from sft_app.errors import RunError
from sft_app.evaluation.verify import verify
from sft_app.model.packed_lm import PackedLM
from sft_app.report.verdict import show_verification
from sft_app.run.inputs import prepare_inputs
from sft_app.run.job import start_job
from sft_app.run.spec import RunSpec, build_model, choose_precision, make_spec
from sft_app.run.vocabulary import with_trained_rows
from sft_app.storage.ownership import write_json

_RESULT = "verify.json"


def run(config: Config, argv: Sequence[str]) -> None:
    with start_job(config, argv) as ranks:
        kind = choose_parallelism(config.trainer, ranks.world_size)
        precision = ranks.share_errors(lambda: choose_precision(config.trainer.precision, kind, ranks.device.type))
        spec, _ = make_spec(*prepare_inputs(config, ranks), ranks, kind, precision)
        ranks.on_rank_zero(lambda: require_writable(config.run_folder, _RESULT))
        spec, _ = with_trained_rows(spec)
        model = build_model(spec)
        ranks.share_errors(lambda: _verify_and_report(spec, model))


def _verify_and_report(spec: RunSpec, model: PackedLM) -> None:
    verification = verify(spec, model)
    path = spec.config.run_folder / _RESULT
    if spec.ranks.rank == 0:
        show_verification(verification)
        # Through loads, so that NaN and infinity, which JSON lacks, become null.
        strict = json.loads(json.dumps(verification.as_dict()), parse_constant=lambda _: None)
        write_json(path, strict)
    if verification.failure:
        raise RunError(
            f"verify failed. {verification.failure.complaint} Details: {spec.config.shown(path)}"
            if spec.ranks.rank == 0
            else ""
        )
    if spec.ranks.rank == 0:
        say(
            f"Passed: training equals the reference model on one sample at a time. Details: {spec.config.shown(path)}",
            style="green",
        )
