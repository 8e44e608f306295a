"""From the config to a tokenized training and validation corpus."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sft_app.config.data import DataConfig
from sft_app.config.model import ModelConfig
from sft_app.console import ProgressCallback
from sft_app.data.chat.chat_format import load_chat_format
from sft_app.data.chat.encoding import Encoder
from sft_app.data.corpus import Corpus, StoredSource
from sft_app.data.notices import describe_rows
from sft_app.data.overflow import DroppedTokens, apply_max_length, check_overflow, count_dropped
from sft_app.data.sources.files import Source, find_sources
from sft_app.data.split import split_samples
from sft_app.data.store.cache import cached_store
from sft_app.data.store.format import digest
from sft_app.data.transform import Transform, output_name
from sft_app.errors import InputError
from sft_app.notices import Notice


@dataclass(frozen=True)
class PreparedData:
    """What `prepare_data` returns: the corpora, the tokenizer that made them, and what became of the rows."""

    train: Corpus
    validation: Corpus  # may be empty
    rendered: Corpus  # every sample of both splits, before any is dropped or cut
    kept: Corpus  # the same after `data.overflow`
    tokenizer: Any  # with the template in use, the tokens added for it, and a pad token
    stop_ids: tuple[int, ...]
    new_token_ids: tuple[int, ...]  # tokens that the model has never been trained on
    token_pieces: dict[int, list[int]]  # for each of `model.add_tokens`, the ids that spelled it before
    template_hash: str
    source_weights: dict[str, float] | None
    losses: dict[str, DroppedTokens]  # to `data.max_length`, by domain
    dropped_token_ratio: float
    truncated_token_ratio: float
    notices: list[Notice]
    identity: dict[str, str]  # named fingerprints, so that a resume can say what differs
    revisions: dict[str, str]  # the commit of each Hub data set, by source


def prepare_data(
    options: DataConfig,
    model: ModelConfig,
    *,
    keep_long: bool = False,
    progress: ProgressCallback | None = None,
    enforce_limits: bool = True,
    sources: list[Source] | None = None,
    transform: Transform | None = None,
) -> PreparedData:
    """Tokenize what the cache lacks, apply `data.max_length`, and split. Many processes may call this at once.

    With `keep_long`, long samples stay whole, for a packing strategy that cuts them. Without `enforce_limits`, losing
    too many samples to `data.max_length` is a warning. `sources` and `transform` are those of `options`, if more is
    known about them already.
    """
    sources = sources or find_sources(options)
    transform = Transform(options.transform) if transform is None else transform
    chat = load_chat_format(model)
    encoder = Encoder(chat, options)

    stored, notices, outputs = [], [*chat.notices], {}
    for source in sources:
        store, output = cached_store(source, encoder, options, transform, progress)
        if output:
            outputs[output_name(source.name)] = output
        notices += [*source.notices, *describe_rows(source, store)]
        stored.append(StoredSource(source.name, source.domain, source.file_names, store))

    rendered = limited = Corpus.of(stored)
    if not keep_long:
        limited = apply_max_length(rendered, options.max_length, options.overflow)
    notices += check_overflow(rendered, limited, options, enforce=enforce_limits)
    kept = limited.where(limited.supervised > 0)
    train, validation, split_notices = split_samples(kept, options)
    losses = count_dropped(rendered, limited)
    tokens = sum(loss.tokens for loss in losses.values())
    weights = {source.name: source.options.weight for source in sources if source.options.weight is not None}
    return PreparedData(
        train=train,
        validation=validation,
        rendered=rendered,
        kept=kept,
        tokenizer=chat.tokenizer,
        stop_ids=chat.stop_ids,
        new_token_ids=chat.new_token_ids,
        token_pieces=chat.token_pieces,
        template_hash=chat.template_hash,
        source_weights=weights or None,
        losses=losses,
        dropped_token_ratio=sum(loss.dropped_tokens for loss in losses.values()) / tokens,
        truncated_token_ratio=sum(loss.truncated_tokens for loss in losses.values()) / tokens,
        notices=notices + split_notices,
        identity={
            **{f"data of source '{source.name}'": source.fingerprint for source in sources},
            **outputs,
            # Not the cache's hash, which follows the library's file format: an upgrade must not forbid a resume.
            "tokenizer": digest(chat.tokenizer.get_vocab(), chat.stop_ids),
            "chat template": chat.template_hash,
            **{f"data.{key}": str(value) for key, value in encoder.mask_options.items()},
            "data.overflow": options.overflow,
            "validation split": digest(options.val_path is not None or options.val_fraction, options.val_max_samples),
        },
        revisions={source.name: source.revision for source in sources if source.revision is not None},
    )


def write_rejected(data: PreparedData, run_dir: str | Path) -> Path:
    """List the rows that `data.bad_rows=skip` skipped."""
    path = Path(run_dir) / "rejected.jsonl"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8") as out:
            for source in data.rendered.stored:
                for row in source.store.rejections():
                    place = {"id": f"{source.name}:{row.record}", "file": source.files[row.file], "line": row.line}
                    out.write(json.dumps(place | {"cause": row.cause}) + "\n")
    except OSError as error:
        raise InputError(f"{path} cannot be written ({error.strerror}). Choose another run_dir.") from error
    return path
