"""The model that a run distils from: what rules it out before any weights load, and its frozen weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sft_app.config import Config
from sft_app.data.chat.tokenizer import read_tokenizer
from sft_app.data.prepare import PreparedData
from sft_app.errors import InputError
from sft_app.hub.models import cached_arguments
from sft_app.model.packability import ruled_out_modes
from sft_app.model.traits import max_positions
from sft_app.model.weights.loading import load_model
from sft_app.model.weights.streaming import MatrixSink


def load_teacher(config: Config, dtype: torch.dtype, *, empty: bool = False, take: MatrixSink | None = None) -> Any:
    assert config.teacher
    with naming_the_teacher():
        return load_model(config.teacher, dtype=dtype, empty=empty, take=take).requires_grad_(False).eval()


def usable_teacher(config: Config, data: PreparedData, longest: int) -> Any:
    """The teacher without its weights, or None if the run has none."""
    if (options := config.teacher) is None:
        return None
    subject = f"distill.teacher={options.name}"
    if data.processor or config.trainer.context_parallel > 1:
        raise InputError(f"{subject} works neither with images nor with trainer.context_parallel. Leave one out.")
    with naming_the_teacher():
        theirs = read_tokenizer(options.name, options, **cached_arguments(options)).get_vocab()
    ours = data.tokenizer.get_vocab()
    if differing := sorted((index, token) for token, index in ours.items() if theirs.get(token) != index):
        index, token = differing[0]
        raise InputError(
            f"{subject} has another vocabulary: {len(differing):,} of this run's {len(ours):,} tokens have other ids "
            f"there, or none, such as {token!r} ({index}). Name a teacher of the same family, and add no tokens."
        )
    teacher = load_teacher(config, torch.float32, empty=True)
    if longest > (context := max_positions(teacher.config.get_text_config()) or longest):
        raise InputError(
            f"{subject} has a context of {context}, and a sample {longest}. Set data.max_length={context}."
        )
    pack_length = config.planning.tokens_per_whole_micro_batch
    if reason := ruled_out_modes(teacher, longest=longest, pack_length=pack_length).get("packed"):
        raise InputError(f"{subject} cannot be packed: {reason}. Name another teacher.")
    return teacher


@contextmanager
def naming_the_teacher() -> Iterator[None]:
    """The errors of loading name the student's keys."""
    try:
        yield
    except InputError as error:
        error.args = (
            str(error).replace("model.name", "distill.teacher").replace("model.revision", "distill.revision"),
        )
        raise
