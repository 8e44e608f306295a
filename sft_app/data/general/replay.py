"""The prompts of `retain=replay`, and the base model's answers to them as one more source of the corpus."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from sft_app.config.data import DataConfig, SourceConfig
from sft_app.data.chat.chat_format import ChatFormat
from sft_app.data.chat.encoding import Encoder
from sft_app.data.conversation import BadRow, Conversation, Message, RawText, SkippedRow
from sft_app.data.corpus import Corpus, StoredSource
from sft_app.data.hashing import digest
from sft_app.data.prepare import PreparedData
from sft_app.data.readers.reading import read_batches
from sft_app.data.records.reader import RecordReader
from sft_app.data.sources.files import Source, cache_folder, find_source
from sft_app.data.sources.folders import format_suffix
from sft_app.data.spacing import evenly_spaced
from sft_app.data.store.cache import cached_store, record_reader
from sft_app.data.store.earlier_formats import source_key
from sft_app.data.transform import Transform
from sft_app.data.values import as_record
from sft_app.errors import InputError
from sft_app.storage import write_atomically

REPLAY = "replay"  # the name of the source, and of its domain
PROMPTS = "prompts of retain=replay"  # an entry of a run's identity
MOST_PROMPTS = 4096
_SHIPPED = Path(__file__).with_name("replay_prompts.txt")
_FORMS = "Give each row a `prompt` or `messages`, or use a .txt file with a prompt on each line."


def replay_prompts(path: str | None, options: DataConfig, chat: ChatFormat, max_length: int) -> list[list[int]]:
    """The tokens of each prompt, up to where its answer starts. Those with no room for an answer are left out."""
    if not chat.is_known_to_model:
        raise InputError(
            f"retain=replay has {chat.model_name} answer prompts, and it has not been trained on this chat template. "
            "Name an instruction-tuned model, or add general text to data.sources in place of retain=replay."
        )
    chats, encoder = list(_read_chats(path or str(_SHIPPED), options)), Encoder(chat, DataConfig())
    prompts = []
    for place, asked in (chats[index] for index in evenly_spaced(len(chats), MOST_PROMPTS).tolist()):
        try:
            prompts.append(encoder.prompt(asked.messages, asked))
        except BadRow as error:
            raise InputError(f"{place} cannot be a prompt of retain=replay: {error}.") from error
    if not (fitting := [prompt for prompt in prompts if len(prompt) < max_length - 1]):
        problem = f"No prompt of retain=replay leaves room for an answer in data.max_length={max_length}. Raise that."
        raise InputError(problem if prompts else f"retain.path={path} has no prompts. {_FORMS}")
    return fitting


def _read_chats(path: str, options: DataConfig) -> Iterator[tuple[str, Conversation]]:
    """Each prompt's file and line, and its chat, up to the last turn of the user."""
    source = _source(path, options)
    reader = record_reader(source, options)
    for batch in read_batches(source):
        name = source.file_names[batch.file]
        for line, value, *_ in batch.rows:
            try:
                example = _example(reader, value)
            except (BadRow, InputError) as error:
                cause = "" if "retain." in str(error) else f": {error}"  # it would name keys that only `data` has
                raise InputError(f"{name}:{line} has no prompt for retain.path{cause}. {_FORMS}") from error
            if isinstance(example, RawText):
                texts = example.text.splitlines() if format_suffix(name) == "txt" else [example.text]
                asked = [Conversation([Message("user", text.strip())]) for text in texts if text.strip()]
            elif isinstance(example, Conversation) and not example.images:
                asked = [example]
            elif example:
                raise InputError(f"{name}:{line} has images or token ids, and retain.path takes text. {_FORMS}")
            else:
                continue
            yield from ((f"{name}:{line}", found) for one in asked if (found := _unanswered(one)))


def _example(reader: RecordReader, value: Any) -> Any:
    """The reader skips a row with no answer, so such a row is read again with one."""
    for more in ({}, {"response": "-"}):
        try:
            return reader.read(as_record(value) | more).example
        except SkippedRow:
            continue
    return None


def _unanswered(chat: Conversation) -> Conversation | None:
    asking = [index for index, message in enumerate(chat.messages) if message.role == "user" and message.content]
    return replace(chat, messages=chat.messages[: asking[-1] + 1]) if asking else None


def answers_as_text(prompts: Iterable[list[int]], answers: Iterable[Sequence[int]]) -> str:
    """One line of JSON for each prompt that has an answer."""
    pairs = ((prompt, answer) for prompt, answer in zip(prompts, answers, strict=True) if answer)
    rows = ({"input_ids": [*prompt, *answer], "labels": [*[-100] * len(prompt), *answer]} for prompt, answer in pairs)
    return "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)


def cached_file(options: DataConfig, name: str, content: Callable[[], str]) -> Path:
    """Made once, also by jobs that start side by side. A cache that has it may be read-only."""
    if (path := cache_folder(options) / name).is_file():
        return path
    lock = FileLock(path.with_suffix(".lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        held = lock.acquire()
    except OSError as error:
        problem = f"The cache in {path.parent} cannot be written ({error.strerror or error})"
        raise InputError(f"{problem}. Set data.cache_dir.") from error
    with held:
        if not path.is_file():
            write_atomically(path, content())
    return path


def prompts_fingerprint(path: str | None, options: DataConfig) -> str:
    """That of the shipped prompts is a constant, so that a run resumes after they change."""
    return _source(path, options).fingerprint if path else "shipped"


def _source(path: str | None, options: DataConfig) -> Source:
    return find_source(REPLAY, "retain", SourceConfig(path=path), options, None, validation=False)


def with_replay(data: PreparedData, options: DataConfig, answers: str, prompts: str) -> PreparedData:
    """Appends `answers`, from `answers_as_text`, to the training samples. `prompts` is a `prompts_fingerprint`."""
    source = _source(str(cached_file(options, f"replay-rows-{digest(answers)}.jsonl", lambda: answers)), options)
    store = cached_store(source, Encoder(data.chat, DataConfig(cache_dir=options.cache_dir)), Transform({}), None)[0]
    train = data.train.joined(Corpus.of([StoredSource(REPLAY, REPLAY, source.file_names, store)]))
    identity = data.identity | {source_key(REPLAY): store.fingerprint, PROMPTS: prompts}
    return replace(data, train=train, identity=identity, replay_answers=answers, replay_samples=len(store))
