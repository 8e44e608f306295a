"""The jobs of a sweep, in Hydra's sweep grammar."""

import hashlib
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from sft_app.config.compose.groups import own_hydra
from sft_app.config.compose.overrides import is_file, key_of, parse
from sft_app.errors import InputError

_MAX_JOBS = 10_000
_MAX_NAME = 120


def sweep_jobs(words: Sequence[str], folders: Sequence[Path]) -> dict[str, list[str]]:
    """Each job's words, by the name of its folder. A name holds the swept values, so it survives a wider sweep."""
    last = {key_of(word): index for index, word in enumerate(words)}
    # As in Hydra, the last word for a key decides.
    options = [
        _options(word, folders) if last[key_of(word)] == index else [word]
        for index, word in enumerate(words)
        if last[key_of(word)] == index or _options(word, folders) == [word]
    ]
    jobs = {}
    for job in itertools.islice(itertools.product(*options), _MAX_JOBS + 1):
        swept = [word.lstrip("+") for word, choices in zip(job, options, strict=True) if choices[0] not in words]
        jobs[_folder_name(sorted(swept))] = list(job)
    if len(jobs) > _MAX_JOBS:
        raise InputError(f"The sweep has over {_MAX_JOBS:,} jobs. Check its ranges, or split it.")
    if not jobs:
        raise InputError("The sweep has no job: one of its ranges or globs is empty. Check them.")
    return jobs


def _options(word: str, folders: Sequence[Path]) -> list[str]:
    key, equals, value = word.partition("=")
    if not equals or is_file(word):
        return [word]
    if not re.search(r"""[][(){}'"]""", value):
        # Hydra's parser would refuse a path such as é.jsonl, and read 1.10 as 1.1.
        parts = re.split(r"(?<!\\),", value)
        return [word] if len(parts) == 1 else [f"{key}={part.strip()}" for part in parts]
    found = parse(word)
    if found is None or not found.is_sweep_override():
        return [word]
    if not found.is_discrete_sweep():
        raise InputError(f"{word} needs a sweeper plug-in, and none is supported. List the values, or use range().")
    values: list[str] = []
    try:
        for folder in folders if value.startswith("glob") else folders[:1]:
            with own_hydra(folder):
                (sweep,) = OverridesParser.create(GlobalHydra.instance().config_loader()).parse_overrides([word])
                values += itertools.islice(sweep.sweep_string_iterator(), _MAX_JOBS + 1)
    except HydraException as error:
        raise InputError(f"{word} cannot be swept: {error}") from error
    return [f"{key}={entry}" for entry in values]


def _folder_name(swept: Sequence[str]) -> str:
    written = ",".join(swept) or "0"
    name = re.sub(r"[^A-Za-z0-9_.,=+-]", "_", written)[:_MAX_NAME]
    return name if name == written else f"{name}-{hashlib.sha256(ascii(written).encode()).hexdigest()[:8]}"
