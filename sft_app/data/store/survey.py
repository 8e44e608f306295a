"""Whether a run's answers have reasoning. A thinking template has to know before the first row is tokenized."""

import contextlib
from collections.abc import Sequence
from typing import get_args

from sft_app.config.data import DataConfig
from sft_app.console import ProgressCallback
from sft_app.data.chat.serving import Answers
from sft_app.data.chat.thoughts import has_reasoning
from sft_app.data.conversation import BadRow, Conversation, SkippedRow
from sft_app.data.hashing import digest
from sft_app.data.readers.reading import Batch
from sft_app.data.sources.files import VALIDATION_SOURCE, Source, cache_folder
from sft_app.data.store.cache import batch_results, record_reader
from sft_app.data.store.format import FORMAT_VERSION
from sft_app.data.transform import Transform
from sft_app.errors import InputError

_KINDS: tuple[Answers, ...] = get_args(Answers)


def survey_answers(
    sources: Sequence[Source],
    closing: list[str],
    options: DataConfig,
    transform: Transform,
    progress: ProgressCallback | None,
) -> Answers:
    """Scans the training sources for answers with reasoning. `closing` are the markers that end a reasoning block."""
    trained = (source for source in sources if source.name != VALIDATION_SOURCE)
    return _KINDS[max(_survey_source(source, closing, options, transform, progress) for source in trained)]


def _survey_source(
    source: Source, closing: list[str], options: DataConfig, transform: Transform, progress: ProgressCallback | None
) -> int:
    """The source's kind of answers, as an index into `_KINDS`. It is cached in a file."""
    key = digest(source.fingerprint, options.special_tokens, closing)
    path = cache_folder(options) / f"v{FORMAT_VERSION}-{key}.answers"
    with contextlib.suppress(OSError, ValueError):
        if not transform:  # a transform's code may have changed since
            return _KINDS.index(path.read_text(encoding="utf-8"))
    reader, kind = record_reader(source, options), 0

    def row_kind(value: object) -> int:
        try:
            chat = reader.read(value, []).example
        except (BadRow, SkippedRow, InputError):  # tokenizing will report it
            return 0
        if not isinstance(chat, Conversation):
            return 0
        return 1 + any(
            turn.wants_loss and (turn.reasoning or has_reasoning(turn.content, closing)) for turn in chat.messages
        )

    def batch_kind(batch: Batch, _: bytes) -> int:
        return max((row_kind(row.value) for row in batch.rows), default=0)

    with contextlib.closing(
        batch_results(source, transform, batch_kind, f"Reading {source.name}", progress)
    ) as results:
        for found in results:
            if (kind := max(kind, found)) == len(_KINDS) - 1:
                break
    with contextlib.suppress(OSError):
        if not transform:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(_KINDS[kind], encoding="utf-8")
    return kind
