"""Expands overrides in Hydra's sweep grammar into jobs."""

import hashlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from sft_app.config.compose.overrides import is_file, key_of, parse
from sft_app.errors import InputError
from sft_app.internals.hydra import isolated_hydra
from sft_app.redaction import masked

_MAX_JOBS = 10_000
_MAX_NAME = 120
_TOO_MANY = f"The sweep is over the limit of {_MAX_JOBS:,} jobs. Check its ranges, or split it."


def sweep_jobs(words: Sequence[str], folders: Sequence[Path]) -> dict[str, list[str]]:
    """Returns each job's words by its folder's name. A name holds the swept values, so a wider sweep reuses it."""
    options = [_options(word, folders) for word in words]
    swept = [index for index, word in enumerate(words) if options[index] != [word]]
    _refuse_lost_jobs(words, options, swept)
    count = math.prod(map(len, options))
    if count > _MAX_JOBS:
        raise InputError(_TOO_MANY)
    if not count:
        raise InputError("The sweep has no job: one of its ranges or globs is empty. Check them.")
    jobs = itertools.product(*options)
    return {_folder_name(sorted(job[index].lstrip("+") for index in swept)): list(job) for job in jobs}


def _refuse_lost_jobs(words: Sequence[str], options: Sequence[list[str]], swept: Sequence[int]) -> None:
    """Refuses a repeated value, and a sweep that a later override of the same key would replace."""
    last = {key_of(word): word for word in words if not is_file(word)}
    # With nothing swept, `-m seed=1 seed=2` is meant as a sweep.
    for index in swept or [index for index, word in enumerate(words) if "=" in word and not is_file(word)]:
        key = key_of(word := words[index])
        if last[key] != word or (swept and words.count(word) > 1):
            raise InputError(
                f"The sweep has {key} twice, and {last[key]} would replace {word}. "
                f"Give all of its values in one word, as in {key}=A,B,C."
            )
        if repeated := next((option for option, count in Counter(options[index]).items() if count > 1), None):
            raise InputError(f"The sweep has {repeated} twice, which is one job. List each value once.")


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
    span: Any = found.value()
    # Hydra builds the whole list to shuffle a range.
    if found.is_range_sweep() and abs(span.stop - span.start) > _MAX_JOBS * abs(span.step):
        raise InputError(_TOO_MANY)
    values: list[str] = []
    try:
        for folder in folders if value.startswith("glob") else folders[:1]:
            with isolated_hydra(folder):
                (sweep,) = OverridesParser.create(GlobalHydra.instance().config_loader()).parse_overrides([word])
                values += itertools.islice(sweep.sweep_string_iterator(), _MAX_JOBS + 1)
    except HydraException as error:
        raise InputError(f"{word} cannot be swept: {error}") from error
    # A glob may find one name in several folders.
    return [f"{key}={entry}" for entry in (dict.fromkeys(values) if value.startswith("glob") else values)]


def _folder_name(swept: Sequence[str]) -> str:
    written = ",".join(swept) or "0"
    name = re.sub(r"[^A-Za-z0-9_.,=+-]", "_", ",".join(map(masked, swept)) or "0")[:_MAX_NAME]
    return name if name == written else f"{name}-{hashlib.sha256(ascii(written).encode()).hexdigest()[:8]}"
