"""Writes the corpus cache that a release makes of a few rows, and the samples that the release read from it.

    git archive RELEASE sft_app | tar -x -C COPY
    PYTHONPATH=COPY:. python tests/data/make_released_corpus.py tests/data/corpus_RELEASE

50c931a wrote format 1, and 6c44cae format 2. The tokenizer is that of tests/checkpoint/frozen_run.
"""

import hashlib
import json
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from sft_app.config import Config
from sft_app.data.prepare import prepare_data
from tests.data.views import END, chat, growing, ids_of

MODEL = Path(__file__).absolute().parents[1] / "checkpoint" / "frozen_run" / "model"
# Today's code splits the first otherwise, and reads each of the others as other samples.
PATHS = ("chats.jsonl", "formatted.jsonl", "cells.csv", "folder")


def write_inputs():
    def write(name, rows):
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    with_notices = [chat("q", f"a {END}"), chat("q", ""), {"prompt": "p", "chosen": "a", "rejected": "b", "id": "r1"}]
    write("chats.jsonl", [*(row for number in range(8) for row in growing(number)), *with_notices, {"bad": "row"}])
    write("formatted.jsonl", [{"text": f"<|im_start|>user\nq{END}\n<|im_start|>assistant\na{END}"}])
    Path("cells.csv").write_text("prompt,ok\nq,0\n")
    Path("folder").mkdir()
    write("folder/rows.jsonl", [chat("q", "a")])
    Path("folder/more.txt").write_text("A file that format 1 ignored.")
    Path("folder/more.xls").touch()


def config_for(path):
    config = Config()
    config.model.name = str(MODEL)
    data = config.data
    data.path, data.cache_dir, data.bad_rows, data.max_length = path, "cache", "skip", 2048
    data.val_fraction = 0.3 if path == "chats.jsonl" else 0
    if path == "cells.csv":
        data.format.response = "{{ 'y' if ok else 'n' }}"
    return config


def samples(data):
    """Each split's sample ids, and hashes of its tokens, its flags and the rows that it came from."""

    def describe(corpus):
        def hashed(values):
            return hashlib.sha256(repr(list(map(values, range(len(corpus))))).encode()).hexdigest()[:16]

        return {
            "ids": " ".join(ids_of(corpus)),
            "tokens": hashed(lambda index: corpus.tokens(index).tolist()),
            "flags": hashed(lambda index: corpus.flags(index).tolist()),
            "origins": hashed(lambda index: vars(corpus.origin(index))),
            "supervised": int(corpus.supervised.sum()),
        }

    rejected = [[row.line, row.record] for row in data.train.stored[0].store.rejections()]
    return {"train": describe(data.train), "validation": describe(data.validation), "rejected": rejected}


def main(target):
    from sft_app.data import store

    is_format_1 = hasattr(store, "FORMAT_VERSION")  # its `store` was one module
    with tempfile.TemporaryDirectory() as name, chdir(name):
        write_inputs()
        expected = {}
        # 50c931a had no `data.format`, and 6c44cae read a folder as today's code does.
        for path in (path for path in PATHS if path != ("cells.csv" if is_format_1 else "folder")):
            config = config_for(path)
            data = prepare_data(config) if is_format_1 else prepare_data(config.data, config.model)
            lengths = hashlib.sha256(data.train.lengths.astype("<i4").tobytes()).hexdigest()
            identity = data.identity | {"data.max_length": "2048", "sample lengths": lengths}  # as a run adds them
            expected[path] = {"identity": identity, "samples": samples(data)}
        shutil.copytree("cache", target / "cache", ignore=shutil.ignore_patterns("*.lock"))
        (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
