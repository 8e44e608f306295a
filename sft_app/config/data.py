"""What is read, and which tokens carry loss."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from sft_app.config.fields import Auto, option

ALL_SHEETS = "*"


@dataclass
class ColumnsConfig:
    """Names of columns. Case and outer spaces do not matter, `a.b` reaches into an object, and "" means none."""

    messages: str | None = option(None, "The column with the list of messages.")
    prompt: str | None = option(None, "The column with the user's turn.")
    input: str | None = option(None, "A column that is added to the prompt, after a blank line.")
    response: str | None = option(None, "The column with the answer.")
    reasoning: str | None = option(None, "The column with the reasoning that leads to the answer.")
    system: str | None = option(None, "The column with the row's system prompt.")
    tools: str | None = option(None, "The column with tool definitions.")
    documents: str | None = option(None, "The column with documents, for a chat template that renders them.")
    images: str | None = option(None, "Only text is trained. Leave this empty to pass over columns that name media.")
    text: str | None = option(None, "A column to train on as raw text, with no chat template.")
    domain: str | None = option(None, "The column that names the row's domain.")
    id: str | None = option(None, "The column with your own id for the row. Default: `id`.")
    group: str | None = option(None, "Equal values stay on one side of the validation split. Default: a chat's id.")
    weight: str | None = option(None, "The column with a factor for the row's loss.")


@dataclass
class FormatConfig:
    """Sandboxed Jinja over a row's columns."""

    prompt: str | None = option(None, "Builds the user's turn from columns, as in `{{ title }}: {{ body }}`.")
    response: str | None = option(None, "Builds the answer in the same way.")


@dataclass
class ReadingConfig:
    """The options that `data.path` and each of `data.sources` have in common."""

    path: str | None = option(None, "One file, folder, glob, URL or Hub id. `data.path` replaces `data.sources`.")
    kind: str = option(
        "records",
        "`python` makes samples from a folder of `.py` files, by default the standard library.",
        choices=("records", "python"),
    )
    config: str | None = option(None, "The configuration of a Hub data set.")
    split: str | None = option(None, "The split of a Hub data set or of a folder. Default: `train`.")
    revision: str | None = option(None, "The branch, tag or commit of a Hub data set. A run saves the commit it used.")
    domain: str | None = option(None, "The domain of the rows. Default: the source's name.")
    system: str | None = option(None, "A system prompt for every row: the text, or a file that holds it.")
    raw: bool = option(False, "Join prompt and response as they are, with no chat template.")
    columns: ColumnsConfig = field(default_factory=ColumnsConfig)
    encoding: str | None = option(None, "Of text files, such as `cp1250`. Default: detected.")
    sheet: str | None = option(None, "The sheet of a workbook that has rows on several: its name, or `*` for all.")
    hidden_rows: str | None = option(None, "What becomes of a sheet's hidden rows.", choices=("skip", "keep"))
    filter: str | None = option(None, "Keep the rows for which this Jinja expression holds, such as `score >= 4`.")
    format: FormatConfig = field(default_factory=FormatConfig)
    fraction: float | None = option(None, "Keep a fixed, random share of the rows.", above=0)
    max_rows: int | None = option(None, "Keep a fixed, random choice of at most so many rows.", at_least=1)

    def problems(self) -> Iterator[str]:
        if (self.fraction or 0) > 1:
            yield f"fraction={self.fraction} is over 1. To repeat a source, give it a weight, or set trainer.epochs."
        for role in ("prompt", "response"):
            if getattr(self.format, role) is not None and getattr(self.columns, role):
                yield f"format.{role} and columns.{role} are both set. Leave one of them out."
        if self.columns.images:
            yield "columns.images names a column, and only text can be trained on. Leave it empty, or out."
        if self.columns.text and self.format != FormatConfig():
            yield "format makes a prompt and a response, and columns.text raw text. Leave one of them out."
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            yield f"encoding={self.encoding} is not known. Use one of Python's, such as utf-8, cp1250 or shift_jis."


@dataclass
class SourceConfig(ReadingConfig):
    weight: float | None = option(
        None, "The source's share of the tokens. Give one to all sources or to none.", above=0, below=float("inf")
    )


@dataclass
class DataConfig(ReadingConfig):
    sources: dict[str, SourceConfig] = field(default_factory=dict)
    transform: dict[str, Any] = option(
        {}, "`data.transform._target_` names a function from a row to a row, or to `None` to drop it."
    )
    dedupe: bool = option(False, "Drop rows whose tokens and loss mask are those of an earlier row.")
    decontaminate: list[str] = option([], "Test files. Rows that share a long run of words with one are dropped.")
    max_length: int | Auto = option(
        "auto", "The longest sample, in tokens. `auto` keeps all that fit the model's context.", at_least=2, below=2**31
    )
    overflow: str = option(
        "drop", "What happens to a sample over `max_length`.", choices=("drop", "trim_turns", "truncate", "error")
    )
    max_dropped_fraction: float = option(
        0.2,
        "Stop if a source loses more of its samples to `max_length` or `val_path`, or has more rows than this, and "
        "over half, with no answer; 1 allows any loss.",
        at_least=0,
    )
    bad_rows: str = option(
        "error", "Stop at rows that cannot be read, or list them in `rejected.jsonl`.", choices=("error", "skip")
    )
    train_on: str = option("assistant", "Which tokens carry loss.", choices=("assistant", "last_answer", "all"))
    train_on_eos: bool = option(True, "Whether the token that ends an answer carries loss.")
    special_tokens: str = option(
        "escape",
        "Special tokens spelled out in the data: keep them as text, read them as tokens, or refuse the row.",
        choices=("escape", "parse", "error"),
    )
    cache_dir: str | None = option(None, "Where tokenized corpora are kept. Default: `~/.cache/sft_app`.")
    val_fraction: float | Auto = option(
        "auto", "Share held out for validation: a larger one for a small file. 0 turns it off.", at_least=0, below=1
    )
    val_path: str | None = option(None, "Validation data, in place of `val_fraction`.")
    val_revision: str | None = option(
        None, "The branch, tag or commit of a Hub `val_path`. A run saves the commit it used."
    )
    val_max_samples: int | None = option(None, "Validate on at most this many samples.", at_least=1)
    exclude: list[str] = option([], "Sample ids, taken out after planning, so other steps stay as they are.")

    @property
    def has_own_source(self) -> bool:
        """Whether `data.path` (or `data.kind=python`, which needs no path) replaces `data.sources`."""
        return self.path is not None or self.kind == "python"

    def own_source(self) -> SourceConfig:
        return SourceConfig(**{spec.name: getattr(self, spec.name) for spec in fields(ReadingConfig)})

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.has_own_source or not self.sources:
            return
        for name, source in self.sources.items():
            if not re.fullmatch(r"[\w-]+", name):
                yield f"data.sources.{name}: a source's name may hold only letters, digits, _ and -."
            if source.path is None and source.kind != "python":
                yield f"data.sources.{name} has no path. Set data.sources.{name}.path=FILE."
        unweighted = [name for name, source in self.sources.items() if source.weight is None]
        if 0 < len(unweighted) < len(self.sources):
            yield f"Only some sources have a weight. Set data.sources.{unweighted[0]}.weight too, or remove them all."
        if self.val_path is None or len(self.sources) == 1:
            first, unset = next(iter(self.sources)), ReadingConfig()
            for spec in fields(ReadingConfig):
                if getattr(self, spec.name) != getattr(unset, spec.name):
                    yield f"data.{spec.name} applies to data.path only. Set data.sources.{first}.{spec.name} instead."


@dataclass
class PrepareConfig:
    weights: bool = option(False, "`prepare` downloads a Hub model's weights too, so that `train` can run offline.")


@dataclass
class PreviewConfig:
    samples: str = option("5", "How many samples `preview` shows: a number, or `all`.")

    def problems(self) -> Iterator[str]:
        if not re.fullmatch(r"all|[1-9][0-9]{0,17}", self.samples):
            yield f"preview.samples={self.samples} is not known. Use a number from 1, or all."
