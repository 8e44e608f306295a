"""Builds every causal-LM type in the installed transformers tiny, and says how each is trained.

The start-up check chooses the mode. The loss and gradient of that mode are then compared, on other samples, with a copy
of the model that this package never touched.

    python -m benchmarks.architectures [--write benchmarks/architectures.csv] [TYPE ...]
"""

import argparse
import copy
import csv
import logging
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from sft_app.errors import InputError
from sft_app.model.checks.compare import judge, make_reference
from sft_app.model.checks.path_choice import choose_path
from sft_app.model.checks.replay import SHORT_SAMPLE
from sft_app.model.packed_lm import PackedLM
from sft_app.model.patches.registry import PATCHES
from sft_app.packing.step import Sample
from tests.families import VOCABULARY, tiny_family_model
from tests.reference import errors, packed_lm, packs_for, random_samples, reference_step, training_step

TOLERANCE = 1e-4
ROUNDING = "error over 1e-4, but below the reference model's own fp32 error against fp64"
OUTCOMES = {"packed": "packed", "rows": "falls back to rows", "single": "falls back to single samples"}


def examine(model_type: str) -> tuple[str, str, float]:
    """The outcome, its reason, and the larger of the relative errors in loss and gradient."""
    samples = random_samples([31, 9, 44, 20], prefix=8)
    try:
        model = tiny_family_model(model_type)
        wanted = reference_step(copy.deepcopy(model), samples)
    except Exception as error:
        return "not built", f"{type(error).__name__}: {str(error)[:150]!r}", 0.0
    trained = packed_lm(model)
    try:
        choice = choose_path(trained, np.arange(3, VOCABULARY), longest=64, pack_length=128, share=True)
    except InputError as error:
        return "refused", _cause(str(error).removesuffix(". Set model.name to a causal language model.")), 0.0
    if choice.mode != "packed" and _unchecked_mode(model_type) == "packed":
        return "WRONG", "packed under verify.at_start=false", 0.0
    error = max(
        max(errors(training_step(trained, packs_for(choice.mode, samples, share)), wanted))
        for share in {False, choice.can_share}
    )
    reason = choice.dropped.get("packed") or choice.dropped.get("sharing", "")
    if not reason and any(patch.name in choice.dropped for patch in PATCHES):
        reason = "without some lean layers, which fail the check"
    if error <= TOLERANCE:
        if failure := _long_sample_failure(trained):
            return "WRONG", f"verify fails: {failure}", error
        return OUTCOMES[choice.mode], _cause(reason), error
    # A random model can amplify rounding so much that it differs from itself by more than the tolerance.
    exact = tiny_family_model(model_type).double()
    exact.set_experts_implementation("eager")
    if error <= max(errors(wanted, reference_step(exact, samples))):
        return OUTCOMES[choice.mode], "; ".join(filter(None, [_cause(reason), ROUNDING])), error
    return "WRONG", _cause(reason), error


def _long_sample_failure(model: PackedLM) -> str | None:
    """Beyond `SHORT_SAMPLE`, the reference of `verify` takes another route through the model's code."""
    samples = [Sample(*sample) for sample in random_samples([SHORT_SAMPLE + 2])]
    failure = judge(model, packs_for(model.mode, samples), make_reference(model, samples), "").failure
    return failure and failure.complaint


def _unchecked_mode(model_type: str) -> str:
    model, tokens = packed_lm(tiny_family_model(model_type)), np.arange(3, VOCABULARY)
    return choose_path(model, tokens, longest=64, pack_length=128, share=False, compare=False).mode


def _cause(complaint: str) -> str:
    return complaint.rpartition("Likely cause: ")[2]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--write", type=Path, help="a CSV file for the outcomes")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    rows, worst = [], 0.0
    for model_type in args.types:
        try:
            outcome, reason, error = examine(model_type)
        except Exception as crash:
            outcome, reason, error = "WRONG", f"{type(crash).__name__}: {str(crash)[:150]!r}", 0.0
        print(f"{model_type:28} {outcome:30} {error:8.1e} {reason}", flush=True)
        rows.append((model_type, outcome, "" if outcome == "not built" else reason))
        worst = max(worst, error)
    counts = Counter(outcome for _, outcome, _ in rows)
    print(f"With transformers {transformers.__version__}, the largest error in a loss or gradient is {worst:.0e}.")
    print(", ".join(f"{outcome}: {count}" for outcome, count in counts.most_common()))
    if args.write:
        with args.write.open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([("model_type", "outcome", "reason"), *rows])
    return int("WRONG" in counts)


if __name__ == "__main__":
    raise SystemExit(main())
