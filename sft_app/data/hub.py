"""Hub data sets, fetched through `datasets` as local files."""

from pathlib import Path

from sft_app.config.data import SourceConfig
from sft_app.errors import InputError

# `datasets` would retype the cells of these: 007 to 7, NA to null, dates to timestamps.
_TEXT_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".jsonl.gz", ".json.gz", ".csv.gz", ".tsv.gz")


def fetch(options: SourceConfig, splits: tuple[str, ...], key: str) -> tuple[dict[str, Path], str | None]:
    """The local files of the first of `splits` that exists, by display name, and the commit they come from."""
    import datasets

    datasets.disable_progress_bars()
    try:
        commit = _commit(str(options.path), options.revision)
        builder = datasets.load_dataset_builder(options.path, options.config, revision=commit or options.revision)
        remote = builder.config.data_files or {}
        available = [str(name) for name in remote or builder.info.splits or ()]
        split = next((name for name in splits if name in available), None)
        if split is None:
            raise InputError(
                f"{options.path} has no split '{splits[0]}'. Set {key}.split to one of: {', '.join(available)}."
            )
        urls = [str(url) for url in remote.get(split, ())]
        plain = urls and all(url.endswith((*_TEXT_SUFFIXES, ".parquet")) for url in urls)
        if plain and not getattr(builder.config, "field", None):
            paths = datasets.DownloadManager().download(urls)
        else:
            builder.download_and_prepare()
            paths = [entry["filename"] for entry in builder.as_dataset(split).cache_files]
            urls = paths
    except InputError:
        raise
    except Exception as error:  # the Hub client, fsspec and `datasets` share no narrower base
        cause = " ".join(str(error).split())[:400]
        raise InputError(
            f"{options.path} is not a file or folder, and could not be loaded as a Hub data set: {cause}\n"
            f"Check {key}.path, {key}.config and {key}.revision. A private or gated data set needs `hf auth login`."
        ) from error
    return {url: Path(path) for url, path in zip(urls, paths, strict=True)}, commit


def _commit(name: str, revision: str | None) -> str | None:
    from huggingface_hub import HfApi, constants

    return None if constants.HF_HUB_OFFLINE else HfApi().dataset_info(name, revision=revision, timeout=30).sha
