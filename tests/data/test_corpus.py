"""The cache, the validation split, and samples that are too long."""

import json
import os
import pickle
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sft_app.config.data import SourceConfig
from sft_app.config.fields import limit_problems
from sft_app.data.readers import reading
from sft_app.data.store import cache, workers
from sft_app.errors import InputError
from sft_app.notices import texts
from tests.data.views import END, chat, exchange, ids_of, marked, prepared, supervised
from tests.helpers import CHAT_TEMPLATE, random_chats, tiny_tokenizer, write_jsonl


@pytest.fixture
def builds(monkeypatch):
    """The folders that were tokenized into."""
    folders, real = [], cache.write_store
    monkeypatch.setattr(cache, "write_store", lambda folder, chunks: (folders.append(folder), real(folder, chunks)))
    return folders


def test_the_cache_is_reused_whatever_does_not_change_tokens(configure, builds, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", random_chats(20))
    first = prepared(configure(path))
    moved = prepared(configure(shutil.copy(path, tmp_path / "b.jsonl")))
    assert (moved.identity, moved.train.fingerprint) == (first.identity, first.train.fingerprint)
    assert moved.train.origin(0).file == str(tmp_path / "b.jsonl")
    config = configure(
        sources={"x": SourceConfig(path=str(path), weight=3, domain="d")}, max_length=500, val_fraction=0.3
    )
    config.seed, config.batch.tokens_per_step = 5, 999
    data = prepared(config)
    assert (data.source_weights, data.train.domains) == ({"x": 3}, ("d",))
    assert len(builds) == 1


def test_editing_the_file_template_or_tokenizer_in_place_rebuilds_the_cache(prepare, tmp_path):
    path, template, folder = write_jsonl(tmp_path / "a.jsonl", [chat("q", "xy")]), tmp_path / "t.jinja", tmp_path / "m"
    template.write_text(CHAT_TEMPLATE)
    tokenizer = tiny_tokenizer()
    tokenizer.save_pretrained(folder)
    results = [prepare(path, model__name=folder, model__chat_template=template)]

    def what_changed():
        results.append(prepare(path, model__name=folder, model__chat_template=template))
        assert results[-1].train.fingerprint != results[-2].train.fingerprint
        return [name for name, value in results[-1].identity.items() if value != results[-2].identity[name]]

    stat = path.stat()
    write_jsonl(path, [chat("q", "zz")])
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert what_changed() == ["data of source 'data'", "token ids"]
    template.write_text("Hi" + CHAT_TEMPLATE)
    assert what_changed() == ["loss masks", "chat template", "token ids"]
    tokenizer.add_tokens(["zz"])
    tokenizer.save_pretrained(folder)
    assert what_changed() == ["loss masks", "tokenizer", "token ids"]
    assert marked(results[-1]) == ["Hi" + exchange("q", "zz")]


def test_jobs_that_start_together_tokenize_once(configure, builds):
    config = configure(random_chats(300))
    with ThreadPoolExecutor(3) as pool:
        fingerprints = {data.train.fingerprint for data in pool.map(prepared, [config] * 3)}
    assert len(fingerprints) == len(builds) == 1


def test_an_interrupted_or_corrupt_cache_is_built_again(configure, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "BATCH_CHARS", 1000)
    config = configure(random_chats(300))

    def interrupt(label, done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepared(config, progress=interrupt)
    assert not [path for path in (tmp_path / "cache").iterdir() if path.is_dir()]
    expected = marked(prepared(config))
    next((tmp_path / "cache").glob("*/tokens.bin")).write_bytes(b"")
    assert marked(prepared(config)) == expected


def test_a_cache_that_cannot_be_written_names_the_key(prepare, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"data\.cache_dir"):
        prepare([chat("q", "a")], cache_dir=tmp_path / "file/cache")


def test_workers_give_what_one_process_gives(configure, tmp_path, monkeypatch):
    rows = random_chats(400)
    rows[250] = {"question": "q", "answer": {}}
    alone = prepared(configure(rows, bad_rows="skip"))
    monkeypatch.setattr(reading, "BATCH_CHARS", 2000)
    monkeypatch.setattr(workers, "_worker_count", lambda size: 2)
    reports = []
    config = configure(alone.train.origin(0).file, bad_rows="skip", cache_dir=tmp_path / "other")
    parallel = prepared(config, progress=lambda label, done, total: reports.append(done / total))
    assert (marked(parallel), ids_of(parallel.train)) == (marked(alone), ids_of(alone.train))
    assert parallel.notices == alone.notices
    assert len(reports) > 10 and reports == sorted(reports) and reports[-1] == 1
    with pytest.raises(InputError, match=r"jsonl:401: .*tool definitions"):
        prepared(configure([*rows, chat("q", "a", tools=[{"name": "f"}])]))


def test_a_corpus_is_not_copied_to_reach_another_process(prepare):
    corpus = prepare([chat("red " * 500, "a")] * 20).train
    assert len(pickle.dumps(corpus)) < corpus.lengths.sum()
    assert pickle.loads(pickle.dumps(corpus)).tokens(19).tolist() == corpus.tokens(19).tolist()


def numbered(count, answers="a"):
    return [{"id": f"q{n}", "question": f"q{n}", "answer": answer} for answer in answers for n in range(count)]


def user_ids(corpus):
    return {corpus.origin(index).user_id for index in range(len(corpus))}


def test_the_split_keeps_a_prompt_on_one_side_and_new_rows_move_none(prepare):
    small, large = prepare(numbered(300, "ab"), val_fraction=0.2), prepare(numbered(1000)[::-1], val_fraction=0.2)
    assert not user_ids(small.train) & user_ids(small.validation)
    assert user_ids(small.validation) <= user_ids(large.validation)
    assert user_ids(small.train) <= user_ids(large.train)
    assert 160 < len(large.validation) < 240 and len(large.train) + len(large.validation) == 1000


def test_the_split_holds_across_sources_and_by_a_group_column(prepare, tmp_path):
    rows = [row | {"author": number % 20} for number, row in enumerate(numbered(200))]
    path = str(write_jsonl(tmp_path / "a.jsonl", rows))
    data = prepare(sources={"a": SourceConfig(path, weight=1), "b": SourceConfig(path, weight=9)}, val_fraction=0.3)
    assert len(data.validation) and not user_ids(data.train) & user_ids(data.validation)
    data = prepare(path, columns__group="author", val_fraction=0.3)
    assert len(data.validation) and not set(data.train.column("author")) & set(data.validation.column("author"))


def test_validation_can_be_capped_or_come_from_a_file(prepare, tmp_path):
    whole, capped = (prepare(numbered(200), val_fraction=0.3, val_max_samples=cap) for cap in (None, 10))
    assert len(capped.validation) == 10 and user_ids(capped.validation) <= user_ids(whole.validation)
    assert ids_of(capped.train) == ids_of(whole.train)
    data = prepare(numbered(5), val_fraction=0.5, val_path=write_jsonl(tmp_path / "v.jsonl", numbered(7)[4:]))
    assert (len(data.train), ids_of(data.validation)) == (4, ["validation:1", "validation:2", "validation:3"])
    assert data.validation.domains == ("data",)
    assert user_ids(data.train) == {"q0", "q1", "q2", "q3"}


def test_validation_never_takes_a_whole_source(prepare):
    data = prepare(numbered(1), val_fraction=0.999)
    assert (len(data.train), len(data.validation)) == (1, 0)


def test_sources_are_checked(configure, prepare, tmp_path):
    good, empty = str(write_jsonl(tmp_path / "a.jsonl", numbered(2))), str(write_jsonl(tmp_path / "b.jsonl", []))
    with pytest.raises(InputError, match="Source 'b'"):
        prepare(sources={"a": SourceConfig(good), "b": SourceConfig(empty)})
    config = configure(sources={"a": SourceConfig(good, weight=1), "b": SourceConfig()}, system="ignored")
    problems = "\n".join(limit_problems(config))
    assert all(key in problems for key in ("sources.b.path", "sources.b.weight", "sources.a.system"))


LONG = " cat" * 100
# Of about 30, 120 and 110 tokens: one that fits, a long second answer, and a long prompt.
MIXED = [chat("q", "a", topic="short"), chat("q", "a", "r", LONG, topic="long"), chat(LONG, "a", topic="long")]


@pytest.mark.parametrize(
    ("overflow", "second"),
    [("drop", None), ("trim_turns", ["a" + END]), ("truncate", ["a" + END, " cat"])],
)
def test_overflow_and_its_counts(prepare, overflow, second):
    data = prepare(MIXED, max_length=40, overflow=overflow, max_dropped_fraction=1, columns__domain="topic")
    kept = [[re.sub("( cat)+", " cat", text) for text in sample] for sample in supervised(data)]
    assert kept == [["a" + END]] + ([second] if second else [])
    assert data.train.lengths.max() <= 40
    assert data.train.supervised.tolist() == [data.train.loss_mask(i).sum() for i in range(len(data.train))]

    _, middle, last = lengths = [len(data.tokenizer.apply_chat_template(r["messages"])["input_ids"]) for r in MIXED]
    loss, cut = data.losses["long"], middle - data.train.lengths[-1] if second else 0
    assert (loss.samples, loss.tokens) == (2, middle + last)
    assert (loss.dropped_samples, loss.dropped_tokens) == ((1, last) if second else (2, middle + last))
    assert (loss.truncated_samples, loss.truncated_tokens) == (bool(second), cut)
    assert data.dropped_token_ratio == loss.dropped_tokens / sum(lengths)
    assert data.truncated_token_ratio == cut / sum(lengths)
    assert data.losses["short"].dropped_samples == 0


def test_overflow_can_be_an_error_and_does_not_apply_where_packing_cuts(prepare):
    with pytest.raises(InputError, match=r"2 samples are longer[\s\S]*jsonl:3: "):
        prepare(MIXED, max_length=40, overflow="error")
    data = prepare(MIXED, max_length=40, packing__strategy="wrapped")
    assert data.train.lengths.tolist() == data.rendered.lengths.tolist()


def test_losing_over_a_fifth_stops_and_names_the_length_that_keeps_99_percent(configure, prepare):
    rows = [chat("q", "x" + " cat" * count) for count in range(200)]
    lengths = prepare(rows).train.lengths.tolist()
    assert len(prepare(rows, max_length=lengths[159]).train) == 160
    with pytest.raises(InputError, match=rf"lose 41 of its 200.*max_length={lengths[197]} keeps 99%"):
        prepare(rows, max_length=lengths[158])
    assert len(prepare(rows, max_length=lengths[0], max_dropped_fraction=1).train) == 1
    with pytest.raises(InputError, match="100%"):
        prepare(rows, max_length=2, max_dropped_fraction=1)
    assert "keeps 99%" in texts(prepared(configure(rows, max_length=2), enforce_limits=False).notices, warnings=True)[0]


def test_a_store_without_kinds_gives_the_same_notices(prepare):
    rows = [chat("q", "a <|im_end|>"), chat("q", ""), {"prompt": "q", "chosen": "a", "rejected": "b"}]
    data = prepare(rows)
    assert {notice.kind for notice in data.notices} == {"columns", "escaped_token", "no_answer", "preferred_only"}
    path = data.train.stored[0].store.folder / "store.json"
    path.write_text(json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key != "kinds"}))
    assert prepare(path=data.train.origin(0).file).notices == data.notices


def test_sources_hold_no_file_open(configure, tmp_path):
    config = configure()
    for number in range(20):
        path = write_jsonl(tmp_path / f"{number}.jsonl", [chat(f"q{number}", "a")])
        config.data.sources[f"s{number}"] = SourceConfig(path=str(path))
    before = len(list(Path("/dev/fd").iterdir()))
    data = prepared(config)
    assert len(list(Path("/dev/fd").iterdir())) < before + 10
    assert len({data.train.tokens(index).tobytes() for index in range(20)}) == 20
