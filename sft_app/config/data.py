"""Settings for reading data, and for which tokens carry loss."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from sft_app.config.fields import Auto, option

ALL_SHEETS = "*"


@dataclass
class ColumnsConfig:
    """Column names. Case and outer spaces do not matter, `a.b` names a nested field, and "" means none."""

    messages: str | None = option(None, "Column with the message list.")
    prompt: str | None = option(None, "Column with the user's turn.")
    input: str | None = option(None, "Column appended to the prompt.")
    response: str | None = option(None, "Column with the answer.")
    reasoning: str | None = option(None, "Column with the answer's reasoning.")
    system: str | None = option(None, "Column with the system prompt.")
    tools: str | None = option(None, "Column with tool definitions.")
    documents: str | None = option(None, "Column with documents for the chat template.")
    images: str | None = option(None, "Column with the images. Empty: ignore media columns.")
    text: str | None = option(None, "Column of raw text, trained without a template.")
    domain: str | None = option(None, "Column with the row's domain.")
    id: str | None = option(None, "Column with your row id. Default: `id`.")
    group: str | None = option(
        None, "Rows with equal values stay on one side of the validation split. Default: a chat's id."
    )
    weight: str | None = option(None, "Column with the row's loss weight.")


@dataclass
class FormatConfig:
    """Jinja templates over a row's columns. They run in a sandbox."""

    prompt: str | None = option(None, "Jinja for the prompt, such as `{{ title }}: {{ body }}`.")
    response: str | None = option(None, "Jinja for the answer.")


@dataclass
class ReadingConfig:
    """The options that `data.path` and each of `data.sources` have in common."""

    path: str | None = option(None, "File, folder, glob, URL or Hub id. It replaces `data.sources`.")
    kind: str = option(
        "records", "`python` reads `.py` files, by default the standard library.", choices=("records", "python")
    )
    config: str | None = option(None, "Hub dataset configuration.")
    split: str | None = option(None, "Split of a Hub dataset or folder. Default: `train`.")
    revision: str | None = option(None, "Hub dataset branch, tag or commit.")
    domain: str | None = option(None, "The rows' domain. Default: the source's name.")
    system: str | None = option(None, "System prompt for every row: text or a file.")
    raw: bool = option(False, "Join prompt and response without a chat template.")
    columns: ColumnsConfig = field(default_factory=ColumnsConfig)
    image_root: str | None = option(None, "Where relative image paths start. Default: the data file's folder.")
    encoding: str | None = option(None, "Text encoding, such as `cp1250`. Default: detected.")
    sheet: str | None = option(None, "Workbook sheet, or `*` for all.")
    hidden_rows: str | None = option(None, "What to do with a sheet's hidden rows.", choices=("skip", "keep"))
    filter: str | None = option(None, "Jinja condition for keeping a row, such as `score >= 4`.")
    format: FormatConfig = field(default_factory=FormatConfig)
    fraction: float | None = option(None, "Keep this fixed, random fraction of rows.", above=0)
    max_rows: int | None = option(None, "Keep at most this many random rows.", at_least=1)

    def problems(self) -> Iterator[str]:
        if (self.fraction or 0) > 1:
            yield f"fraction={self.fraction} is over 1. To repeat a source, give it a weight, or set trainer.epochs."
        for role in ("prompt", "response"):
            if getattr(self.format, role) is not None and getattr(self.columns, role):
                yield f"format.{role} and columns.{role} are both set. Leave one of them out."
        if self.columns.text and self.format != FormatConfig():
            yield "format makes a prompt and a response, and columns.text raw text. Leave one of them out."
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            yield f"encoding={self.encoding} is not known. Use one of Python's, such as utf-8, cp1250 or shift_jis."


@dataclass
class SourceConfig(ReadingConfig):
    weight: float | None = option(None, "The source's share of tokens. Set all or none.", above=0, below=float("inf"))


@dataclass
class DataConfig(ReadingConfig):
    sources: dict[str, SourceConfig] = field(default_factory=dict)
    transform: dict[str, Any] = option({}, "`_target_`: a function that returns a row, or `None` to drop it.")
    dedupe: bool = option(False, "Drop rows that repeat another's tokens and loss mask.")
    decontaminate: list[str] = option([], "Test files. Rows that overlap them are dropped.")
    max_length: int | Auto = option(
        "auto", "Longest sample in tokens. `auto` keeps all that fit the model.", at_least=2, below=2**31
    )
    overflow: str = option(
        "drop", "What to do with a longer sample.", choices=("drop", "trim_turns", "truncate", "error")
    )
    max_dropped_fraction: float = option(
        0.2,
        "Stop if a source loses more than this to `max_length` or `val_path`, or if more, and over half, of its rows "
        "have no answer. 1 never stops.",
        at_least=0,
    )
    bad_rows: str = option("error", "`skip` lists unreadable rows in `rejected.jsonl`.", choices=("error", "skip"))
    train_on: str = option("assistant", "Which tokens carry loss.", choices=("assistant", "last_answer", "all"))
    train_on_eos: bool = option(True, "Train the token that ends an answer.")
    special_tokens: str = option(
        "escape",
        "Special tokens spelled out in the data become text, tokens or an error.",
        choices=("escape", "parse", "error"),
    )
    cache_dir: str | None = option(None, "Cache of tokenized data. Default: `~/.cache/sft_app`.")
    val_fraction: float | Auto = option("auto", "Fraction held out for validation; 0 for none.", at_least=0, below=1)
    val_path: str | None = option(None, "Validation data, in place of `val_fraction`.")
    val_revision: str | None = option(None, "Hub revision of `val_path`.")
    val_max_samples: int | None = option(None, "Limit on validation samples.", at_least=1)
    val_sets: dict[str, SourceConfig] = field(default_factory=dict)
    exclude: list[str] = option([], "Sample ids to skip. Other steps stay unchanged.")

    @property
    def has_default_source(self) -> bool:
        """Whether `data.path` (or `data.kind=python`, which needs no path) replaces `data.sources`."""
        return self.path is not None or self.kind == "python"

    def default_source(self) -> SourceConfig:
        """The source that the keys directly under `data` describe."""
        return SourceConfig(**{spec.name: getattr(self, spec.name) for spec in fields(ReadingConfig)})

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        for name, source in self.val_sets.items():
            if not re.fullmatch(r"[\w-]+", name) or name in ("loss", "token_accuracy", "drift"):
                yield f"data.val_sets.{name}: use a name of letters, digits, _ and - that is not a metric's."
            if source.path is None and source.kind != "python":
                yield f"data.val_sets.{name} has no path. Set data.val_sets.{name}.path=FILE."
            if source.weight is not None or source.columns.weight:
                yield f"data.val_sets.{name} has a weight, and is not trained on. Leave that out."
        if self.has_default_source or not self.sources:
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
    weights: bool = option(False, "Also download the model's weights, to train offline.")


@dataclass
class PreviewConfig:
    samples: str = option("5", "Samples to show: a number, or `all`.")

    def problems(self) -> Iterator[str]:
        if not re.fullmatch(r"all|[1-9][0-9]{0,17}", self.samples):
            yield f"preview.samples={self.samples} is not known. Use a number from 1, or all."
