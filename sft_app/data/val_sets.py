"""Further validation sets. They take no part in the plan, so a resumed run may add or drop one."""

from dataclasses import replace

from sft_app.config.data import DataConfig
from sft_app.console import ProgressCallback
from sft_app.data.chat.encoding import Encoder
from sft_app.data.corpus import Corpus, StoredSource
from sft_app.data.overflow import apply_max_length
from sft_app.data.selection import Selection
from sft_app.data.sources.files import Source, find_source
from sft_app.data.split import in_common
from sft_app.data.store.cache import cached_store
from sft_app.data.store.groups import chat_groups
from sft_app.data.store.row_summary import describe_rows
from sft_app.data.transform import Transform
from sft_app.errors import InputError
from sft_app.notices import Notice, warning


def find_val_sets(data: DataConfig, system: str | None) -> list[Source]:
    """A set with no system prompt gets `system`, with which the model is trained and served."""
    sources = []
    for name, options in data.val_sets.items():
        source = find_source(name, f"data.val_sets.{name}", options, data, None, validation=options.split is None)
        sources.append(replace(source, system=system) if options.system is None and not options.raw else source)
    return sources


def read_val_set(
    source: Source,
    encoder: Encoder,
    transform: Transform,
    train: Corpus,
    max_length: int,
    progress: ProgressCallback | None,
) -> tuple[Corpus, list[Notice]]:
    """The samples that fit `max_length`, less those that the run trains on."""
    store = cached_store(source, encoder, transform, progress)[0]
    stored = [*train.stored, StoredSource(source.name, source.domain, source.file_names, store)]
    if stored[0].groups is not None:  # a chat's group depends on the other chats, so both sides are grouped together
        groups = chat_groups([one.store for one in stored])
        stored = [replace(one, groups=found) for one, found in zip(stored, groups, strict=True)]
    corpus, train = Corpus.of(stored[-1:]), replace(train, stored=tuple(stored[:-1]))
    corpus = Selection(DataConfig(), None, None).apply(corpus, [source])
    if corpus.has_images and not train.has_images:
        raise InputError(f"{source.key} has images, and the training data has none. Score it with `evaluate`.")
    limited = apply_max_length(corpus, max_length, "drop")
    is_long = limited.supervised == 0
    is_trained = in_common(corpus, train) & ~is_long
    notices = [*source.notices, *describe_rows(source, store)]
    causes = [
        (is_long, f"are over data.max_length={max_length}", "Raise that to score them."),
        (is_trained, "have a prompt or a chat that is trained on", "To hold them out, add it to data.decontaminate."),
    ]
    for left_out, cause, fix in causes:
        if left_out.any():
            text = f"{left_out.sum():,} of the {len(corpus):,} samples of {source.key} {cause}, and are not scored."
            notices.append(warning("val_set", f"{text} {fix}"))
    if (is_long | is_trained).all():
        raise InputError(" ".join(notice.text for notice in notices if notice.kind == "val_set"))
    return corpus.where(~(is_long | is_trained)), notices
