"""What is read, and which tokens carry loss."""

from dataclasses import dataclass, field

from sft_app.config.fields import option


@dataclass
class SourceConfig:
    path: str | None = option(None, "A file, folder, glob or Hub id.")
    weight: float | None = option(None, "The source's share of the tokens.", above=0)


@dataclass
class DataConfig:
    path: str | None = option(None, "One file, folder, glob or Hub id. Replaces `data.sources`.")
    sources: dict[str, SourceConfig] = field(default_factory=dict)
    max_length: int = option(2048, "The longest sample, and the size of a pack, in tokens.", at_least=2)
    cache_dir: str | None = option(None, "Where tokenized corpora are kept.")
    val_fraction: float = option(0.02, "Share held out for validation; 0 turns validation off.", at_least=0, below=1)
    exclude: list[str] = option([], "Sample ids, taken out after planning, so other steps stay as they are.")


@dataclass
class PreviewConfig:
    samples: str = option("5", "How many samples `preview` shows: a number, or `all`.")
