"""From the config to a tokenized training and validation corpus."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, cast

import numpy as np

from sft_app.config.data import DataConfig
from sft_app.config.model import ModelConfig
from sft_app.console import ProgressCallback
from sft_app.data.chat.chat_format import ChatFormat, load_chat_format, serve_system_prompt, without_stops
from sft_app.data.chat.encoding import INNER_STOP, Encoder
from sft_app.data.chat.serving import Answers
from sft_app.data.corpus import Corpus, StoredSource
from sft_app.data.hashing import digest
from sft_app.data.images.processor import Processor
from sft_app.data.overflow import DroppedTokens, apply_max_length, check_overflow, choose_max_length, count_dropped
from sft_app.data.records.expressions import RowExpressions
from sft_app.data.selection import Selection
from sft_app.data.sources.files import VALIDATION_SOURCE, Source, find_sources
from sft_app.data.split import split_samples
from sft_app.data.store.cache import cached_store
from sft_app.data.store.earlier_formats import (
    FORMAT,
    LENGTHS,
    MASKS,
    SourceStore,
    format_of,
    require_same_samples,
    source_key,
    store_of_saved_run,
)
from sft_app.data.store.format import EXAMPLES, FORMAT_VERSION
from sft_app.data.store.groups import chat_groups
from sft_app.data.store.row_summary import describe_rows, require_answers
from sft_app.data.store.survey import survey_answers
from sft_app.data.transform import Transform, output_name
from sft_app.data.val_sets import find_val_sets, read_val_set
from sft_app.errors import InputError
from sft_app.notices import Notice
from sft_app.storage.ownership import write_owned

TOKEN_IDS = "token ids"  # an entry of a run's identity. Runs of version 0.1 lack it
ANSWERS = "kind of answers"  # an entry of a run's identity, if the chat template depends on it
# Notices of these kinds stop a new run. For a resumed run they are only warnings.
_FATAL_DATA_NOTICES = ("unread_data",)
_FATAL_SETTING_NOTICES = ("literal_newline", "unused_template_argument", "stop_stays_inside_answer")


@dataclass(frozen=True)
class PreparedData:
    """What `prepare_data` returns: the corpora, the tokenizer that made them, and what became of the rows."""

    train: Corpus
    validation: Corpus  # may be empty
    val_sets: dict[str, Corpus]  # those of `data.val_sets`
    rendered: Corpus  # every sample of both splits, before any is dropped or cut
    kept: Corpus  # the same after `data.overflow`
    max_length: int  # this and the next are the config's values, with `auto` resolved
    val_fraction: float
    chat: ChatFormat
    tokenizer: Any  # with the template in use, the tokens added for it, and a pad token
    processor: Processor | None  # if any sample has an image
    stop_ids: tuple[int, ...]
    new_token_ids: tuple[int, ...]  # tokens that the model has never been trained on
    token_pieces: dict[int, list[int]]  # for each of `model.add_tokens`, the ids that spelled it before
    template_hash: str
    system: str | None  # the prompt that the tokenizer's template adds to a chat with none
    source_weights: dict[str, float] | None
    losses: dict[str, DroppedTokens]  # what `data.max_length` drops or cuts, by domain
    rows: dict[str, int]  # how many were read, and how many each stage dropped
    chat_examples: list[dict[str, Any]]  # for `apply_chat_template`, with the ids that it has to give
    dropped_token_ratio: float
    truncated_token_ratio: float
    notices: list[Notice]
    identity: dict[str, str]  # named fingerprints, so that a resume can say what differs
    sources: list[Source]
    revisions: dict[str, str]  # the commit of each Hub data set, by source
    replay_samples: int = 0  # how many at the end of `train` are those of `retain=replay`
    replay_answers: str = ""  # the same samples, as the run's folder keeps them

    @property
    def task(self) -> Corpus:
        """The training samples that come from the user's data. They have the same indices as in `train`."""
        count = len(self.train) - self.replay_samples
        return self.train.where(np.arange(len(self.train)) < count) if self.replay_samples else self.train

    @property
    def is_from_version_0_1(self) -> bool:
        """Whether the data are for a run that began under version 0.1, and so keeps that version's behaviour."""
        return FORMAT not in self.identity


def prepare_data(
    options: DataConfig,
    model: ModelConfig,
    *,
    context: int | None = None,
    keep_long: bool = False,
    progress: ProgressCallback | None = None,
    enforce_limits: bool = True,
    sources: list[Source] | None = None,
    transform: Transform | None = None,
    saved_identity: Mapping[str, str] = MappingProxyType({}),
    judged: Mapping[str, str] | None = None,
    with_val_sets: bool = True,
) -> PreparedData:
    """Tokenize what the cache lacks, apply `data.max_length`, and split. Many processes may call this at once.

    `context` is the model's context length. With `keep_long`, long samples stay whole, for a packing strategy that cuts
    them. Without `enforce_limits`, losing too many samples to `data.max_length` is a warning. `sources` and `transform`
    replace those of `options`, if the caller has already resolved or hashed them. `saved_identity` is the identity of
    the run that is resumed. `judged` is given when the rows are for evaluating a model, whose settings and template
    then stay as they are. It is the identity of that model's run, or is empty.
    """
    given = sources or find_sources(options)
    transform = Transform(options.transform) if transform is None else transform
    version, known = format_of(saved_identity), judged or saved_identity or transform.recorded

    def answers(closing: list[str]) -> Answers:
        if ANSWERS in known or judged is not None:
            return cast(Answers, known.get(ANSWERS, "none"))
        return survey_answers(given, closing, options, transform, progress)

    chat = load_chat_format(model, answers if format_of(judged or saved_identity) >= 3 else None)
    prompts = {source.system for source in given if source.name != VALIDATION_SOURCE and not source.options.raw}
    system, system_notices = serve_system_prompt(chat, prompts)
    selection = Selection(options, chat.tokenizer, progress)

    def read(encoder: Encoder) -> list[SourceStore]:
        if version < FORMAT_VERSION:
            return [store_of_saved_run(source, encoder, transform, progress, saved_identity) for source in given]
        return [SourceStore(source, *cached_store(source, encoder, transform, progress)) for source in given]

    stores = read(encoder := Encoder(chat, options))
    # Generation must not stop at a token that the template also writes inside answers.
    if inner_stops := {
        int(notice.kind.partition(":")[2])
        for entry in stores
        for notice in entry.store.notices.counts
        if notice.kind.startswith(INNER_STOP)
    }:
        before, chat = chat, without_stops(chat, inner_stops)
        if chat.tokenizer_hash != before.tokenizer_hash:
            stores = read(encoder := Encoder(chat, options))
    sources, notices = [entry.source for entry in stores], [*chat.notices, *system_notices]
    for source, store, _, format_notices in stores:
        notices += [*source.notices, *format_notices, *RowExpressions(source.options, source.key).notices]
        notices += describe_rows(source, store)
        if not saved_identity:
            notices += require_answers(source, store, options.max_dropped_fraction, enforce=enforce_limits)
    fatal = () if saved_identity else _FATAL_DATA_NOTICES if judged else _FATAL_DATA_NOTICES + _FATAL_SETTING_NOTICES
    if errors := [notice.text for notice in notices if notice.kind in fatal]:
        raise InputError("\n".join(dict.fromkeys(errors)))
    # Before format 3, the split grouped samples only by their prompts.
    groups = chat_groups([entry.store for entry in stores]) if version >= 3 else [None] * len(stores)
    stored = [
        StoredSource(source.name, source.domain, source.file_names, store, joined)
        for (source, store, *_), joined in zip(stores, groups, strict=True)
    ]

    rendered = limited = selection.apply(Corpus.of(stored), sources)
    notices += selection.notices
    max_length = choose_max_length(rendered, options, context)
    if not keep_long:
        limited = apply_max_length(rendered, max_length, options.overflow)
    notices += check_overflow(rendered, limited, options, context, enforce=enforce_limits)
    kept = limited.where(limited.supervised > 0)
    selection.count_too_long(rendered, kept)
    split = split_samples(kept, options, keep_overlap=bool(saved_identity) and TOKEN_IDS not in saved_identity)
    losses = count_dropped(rendered, limited)
    tokens = sum(loss.tokens for loss in losses.values())
    weights = {source.name: source.options.weight for source in sources if source.options.weight is not None}
    token_ids = digest([entry.store.fingerprint for entry in stores])
    identity = {
        **{source_key(source.name): source.fingerprint for source in sources},
        **({FORMAT: str(version)} if version >= 3 else {}),
        **({MASKS: digest([entry.store.masks for entry in stores])} if version >= 2 else {}),
        **({"images": digest([entry.store.images_hash for entry in stores])} if rendered.has_images else {}),
        **selection.identity,
        **{output_name(entry.source.name): entry.output for entry in stores if entry.output},
        # Not the cache's hash, which follows the library's file format: an upgrade must not forbid a resume.
        "tokenizer": digest(chat.tokenizer.get_vocab(), chat.stop_ids),
        "chat template": chat.template_hash,
        **({ANSWERS: chat.answers} if chat.answers else {}),
        **{f"data.{key}": str(value) for key, value in encoder.mask_options.items()},
        "data.overflow": options.overflow,
        "validation split": digest(options.val_path is not None or split.fraction, options.val_max_samples),
        # A tokenizer may keep its vocabulary, and still give a text other ids.
        **({TOKEN_IDS: token_ids} if TOKEN_IDS in saved_identity or not saved_identity else {}),
    }
    if version < FORMAT_VERSION:
        sizes = {LENGTHS: split.train.lengths_hash, "data.max_length": str(max_length)}
        require_same_samples(stores, identity | sizes, saved_identity)
    val_sets = {}
    for source in find_val_sets(options, system) if with_val_sets and judged is None else ():
        val_sets[source.name], found = read_val_set(source, encoder, transform, split.train, max_length, progress)
        notices += found
    return PreparedData(
        train=split.train,
        validation=split.validation,
        val_sets=val_sets,
        rendered=rendered,
        kept=kept,
        max_length=max_length,
        val_fraction=split.fraction,
        chat=chat,
        tokenizer=chat.tokenizer,
        processor=chat.processor if rendered.has_images else None,
        stop_ids=chat.stop_ids,
        new_token_ids=chat.new_token_ids,
        token_pieces=chat.token_pieces,
        template_hash=chat.template_hash,
        system=system,
        source_weights=weights or None,
        losses=losses,
        rows=dict(selection.rows),
        chat_examples=[example for entry in stores for example in entry.store.examples][:EXAMPLES],
        dropped_token_ratio=sum(loss.dropped_tokens for loss in losses.values()) / tokens,
        truncated_token_ratio=sum(loss.truncated_tokens for loss in losses.values()) / tokens,
        notices=notices + split.notices,
        identity=identity,
        sources=sources,
        revisions={source.name: source.revision for source in sources if source.revision is not None},
    )


def write_rejected(data: PreparedData, run_dir: str | Path) -> Path:
    """List the rows that `data.bad_rows=skip` skipped."""
    path = Path(run_dir) / "rejected.jsonl"

    def lines() -> Iterator[str]:
        for source in data.rendered.stored:
            for row in source.store.rejections():
                place = {"id": f"{source.name}:{row.record}", "file": source.files[row.file], "line": row.line}
                yield json.dumps(place | {"cause": row.cause}) + "\n"

    write_owned(path, lines())
    return path
