"""Images as people store them give one sample, and a bad one gives a bad row that names its place."""

import base64
import io
import json
import os
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import datasets
import numpy as np
import pytest
from PIL import Image
from transformers import AutoProcessor

from sft_app.config.compose import compose_config
from sft_app.data.images.files import decode, open_image
from sft_app.data.prepare import prepare_data
from sft_app.data.sources.in_memory import with_rows
from sft_app.errors import InputError
from tests.helpers import write_jsonl

QUESTION, ANSWER = "the red cat", "a dog"


def picture(seed=0, size=(24, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def saved(image, kind="PNG", **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


PNG = saved(picture())
BASE64 = base64.b64encode(PNG).decode()
URI = f"data:image/png;base64,{BASE64}"
TEXT = {"type": "text", "text": QUESTION}


def chat(*parts, **columns):
    return {"messages": [{"role": "user", "content": list(parts)}, {"role": "assistant", "content": ANSWER}], **columns}


def pair(question=QUESTION, **columns):
    return {"question": question, "answer": ANSWER, **columns}


@pytest.fixture
def prepare(vision_model, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    (tmp_path / "b.png").write_bytes(saved(picture(1)))

    def prepared(rows, *words, family="idefics3", in_memory=None):
        path = write_jsonl(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        base = [f"model.name={vision_model(family)}", f"data.path={path}", f"data.cache_dir={tmp_path / 'cache'}"]
        config = compose_config([*base, "data.val_fraction=0", *words])
        return prepare_data(config.data if in_memory is None else with_rows(config.data, in_memory), config.model)

    return prepared


@pytest.fixture
def assert_plain_sample(vision_model):
    def check(corpus):
        processor = AutoProcessor.from_pretrained(vision_model("idefics3"))
        text = processor.apply_chat_template(chat({"type": "image"}, TEXT)["messages"])
        wanted = processor(text=[text], images=[[picture()]])["input_ids"][0]
        for index in range(len(corpus)):
            assert corpus.tokens(index).tolist() == list(wanted)
            assert processor.decode(corpus.tokens(index)[corpus.loss_mask(index)]) == f"{ANSWER}<|im_end|>"
            assert [open_image(image.file).tobytes() for image in corpus.images(index)] == [picture().tobytes()]

    return check


@pytest.fixture
def server(tmp_path):
    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as httpd:
        threading.Thread(target=partial(httpd.serve_forever, 0.01), daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()


def test_every_layout_gives_the_processors_tokens(prepare, assert_plain_sample, tmp_path, server):
    turns = [{"from": "human", "value": f"<image>\n{QUESTION}"}, {"from": "gpt", "value": ANSWER}]
    source = {"type": "base64", "media_type": "image/png", "data": BASE64}
    answer = {"role": "assistant", "content": ANSWER}
    (tmp_path / "clip.mp4").mkdir()
    (tmp_path / "clip.mp4/no_suffix").write_bytes(PNG)
    rows = [
        {"id": "7", "image": "a.png", "conversations": turns},  # LLaVA
        chat({"type": "text", "text": f"<image>{QUESTION}"}, images=[str(tmp_path / "a.png")]),  # LLaMA-Factory
        {"query": f"<image>{QUESTION}", "response": ANSWER, "images": [{"path": "a.png", "bytes": None}]},  # ms-swift
        chat({"type": "image", "text": None, "index": 0}, TEXT, images=["a.png"]),  # TRL
        chat({"type": "image", "image": f"file://{tmp_path}/a.png"}, TEXT),  # Qwen
        chat({"type": "image_url", "image_url": {"url": URI, "detail": "low"}}, TEXT),
        chat({"type": "input_image", "image_url": f"{server}/a.png"}, TEXT),
        chat({"type": "image", "source": source}, TEXT),  # Anthropic
        chat({"inlineData": {"mimeType": "image/png", "data": BASE64}}, TEXT),  # Gemini
        chat({"image": {"format": "png", "source": {"bytes": BASE64}}}, TEXT),  # Bedrock
        {"messages": [{"role": "user", "content": QUESTION, "images": [BASE64]}, answer]},  # Ollama
        pair(image_path="a.png"),
        pair(file_name="a.png"),
        pair(image="clip.mp4/no_suffix"),
        chat({"type": "image"}, {"type": "text", "text": f"<image>\n{QUESTION}"}, image="a.png"),
        pair(images='["a.png"]'),
    ]
    data = prepare(rows)
    assert len(data.train) == len(rows)
    assert_plain_sample(data.train)
    assert [notice.text for notice in data.notices if notice.is_warning] == []


def test_tables_and_datasets(prepare, assert_plain_sample, tmp_path, server, monkeypatch):
    features = datasets.Features(question=datasets.Value("string"), answer=datasets.Value("string"))
    one = datasets.Dataset.from_list([pair(image={"bytes": PNG})], datasets.Features(features, image=datasets.Image()))
    several = datasets.Dataset.from_list(
        [pair(images=[picture()])], datasets.Features(features, images=datasets.List(datasets.Image()))
    )
    for number, dataset in enumerate((one, several, datasets.Dataset.from_list([pair(image=PNG)]))):
        dataset.to_parquet(path := tmp_path / f"{number}.parquet")
        assert_plain_sample(prepare(path).train)
        assert_plain_sample(prepare(path, in_memory=dataset).train)
    monkeypatch.chdir(tmp_path)
    assert_plain_sample(prepare(path, in_memory=[pair(image=picture()), pair(image="a.png")]).train)
    (tmp_path / "rows.csv").write_text(f"Image,question,answer\na.png,{QUESTION},{ANSWER}\n")
    assert_plain_sample(prepare(tmp_path / "rows.csv").train)
    assert_plain_sample(prepare(f"{server}/rows.csv").train)
    stores = (tmp_path / "cache").glob("v3-*/*")
    assert not any(PNG[40:80] in path.read_bytes() for path in stores)


def test_images_go_where_their_marks_and_parts_are(prepare):
    rows = [
        pair("<image> and <image>?", images=["b.png", "a.png"]),
        chat({"type": "image", "index": 1}, TEXT, {"type": "image", "index": 0}, images=["a.png", "b.png"]),
        pair("an <image> tag", images=[]),
        chat({"type": "image", "path": "b.png"}, {"type": "image", "path": "a.png"}, images=["a.png", "b.png"]),
    ]
    corpus = prepare(rows, "data.train_on=all").train
    names = [[image.file.path[-5:] for image in corpus.images(index)] for index in range(4)]
    assert names == [["b.png", "a.png"], ["b.png", "a.png"], [], ["b.png", "a.png"]]
    assert not any(corpus.loss_mask(0)[image.start : image.end].any() for image in corpus.images(0))


def test_an_image_is_decoded_as_a_viewer_shows_it(prepare, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    (tmp_path / "turned.png").write_bytes(saved(picture().transpose(Image.Transpose.ROTATE_90), exif=exif))
    corpus = prepare([pair(image="turned.png"), pair(image="a.png")]).train
    assert corpus.tokens(0).tolist() == corpus.tokens(1).tolist()
    assert open_image(corpus.images(0)[0].file).tobytes() == picture().tobytes()
    assert decode(saved(Image.new("RGBA", (2, 2), (0, 0, 0, 0)))).getpixel((0, 0)) == (255, 255, 255)
    assert decode(saved(Image.fromarray(np.full((2, 2), 100 * 257, np.uint16)))).getpixel((0, 0)) == (100, 100, 100)


def test_bad_rows_name_their_line_and_cause(prepare, tmp_path, server):
    (tmp_path / "cut.jpg").write_bytes(saved(picture(size=(64, 64)), "JPEG")[:-400])
    (tmp_path / "secret.png").write_text("PASSWORD=hunter2")
    (tmp_path / "huge.png").write_bytes(saved(Image.new("1", (10_000, 9_000))))
    (tmp_path / "moving.gif").write_bytes(saved(picture(), "GIF", save_all=True, append_images=[picture(1)]))
    (tmp_path / "program.png").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")
    os.mkfifo(tmp_path / "pipe.png")
    in_answer = {"role": "assistant", "content": [{"type": "image", "path": "a.png"}]}
    causes = [
        (pair(image="gone.png"), "does not exist. If relative paths start elsewhere, set data.image_root"),
        (pair(image="scans/0042"), "does not exist"),
        (chat({"type": "image", "path": "a.png"}, TEXT, edited_image="b.png"), "name different images"),
        (pair(image="cut.jpg"), "corrupt or cut short"),
        (pair(image="secret.png"), "no image in a known format"),
        (pair(image="program.png"), "no image in a known format"),
        (pair(image="huge.png"), "80,000,000 pixels"),
        (pair(image="moving.gif"), "video cannot"),
        (pair(image="pipe.png"), "a pipe"),
        (pair(image=f"{server}/gone.png?token=hunter2"), "HTTP 404"),
        (pair(image=f"{server}/secret.png"), "no image in a known format"),
        (pair(image=f"zip://a.png::{server}/a.png"), "is not http"),
        (pair("<image><image>", image="a.png"), "has 1 image, and its <image> marks or image parts ask for 2"),
        (chat({"type": "image"}, TEXT), "has 0 images"),
        (pair("<image>\nWhat?"), "mark and no image"),
        (pair(image="a.png", image_2="b.png"), "'image' and 'image_2'"),
        (pair(video_path="clips/3.mp4"), "has video in 'video_path'"),
        (pair(file="talk.wav"), "has audio in 'file'"),
        (chat({"type": "video", "path": "a.mp4"}, TEXT), "type 'video'"),
        (chat({"inline_data": {"mime_type": "audio/wav", "data": "AAAA"}}, TEXT), "type 'audio'"),
        ({"messages": [{"role": "user", "content": QUESTION}, in_answer]}, "only be in a user's turn"),
        ({"text": QUESTION, "image": "a.png"}, "which is the prompt"),
    ]
    data = prepare([*(row for row, _ in causes), pair()], "data.bad_rows=skip")
    found = {row.line: row.cause for row in data.rendered.stored[0].store.rejections()}
    assert [cause for line, (_, cause) in enumerate(causes, 1) if cause not in found[line]] == []
    assert "hunter2" not in json.dumps(found)
    assert not (tmp_path / "cache" / "images").exists()
    with pytest.raises(InputError, match=r"rows\.jsonl:1: the image .*gone\.png does not exist"):
        prepare([pair(image="gone.png")])


def test_settings_that_cannot_work_are_named(prepare, tiny_model):
    rows = [pair(image="a.png")]
    with pytest.raises(InputError, match="takes none"):
        prepare(rows, f"model.name={tiny_model}")
    assert not prepare(rows, f"model.name={tiny_model}", "data.columns.images=").train.has_images
    assert len(prepare([pair("<image> in SVG?", image="python:3.11")], f"model.name={tiny_model}").train) == 1
    with pytest.raises(InputError, match=r"processor_args\.max_pixel is not an argument"):
        prepare(rows, "model.processor_args.max_pixel=5")
    with pytest.raises(InputError, match=r"no place for an image|drops or changes"):
        prepare(rows, "model.chat_template=chatml")


def test_the_cache_follows_the_images_their_folder_and_the_processor(prepare, tmp_path, capsys):
    rows = [pair(image="a.png"), pair(image="late.png")]
    first = prepare(rows, "data.bad_rows=skip")
    built = first.train.stored[0].store.folder.stat().st_ino
    time.sleep(0.01)
    (tmp_path / "a.png").write_bytes(PNG)
    assert prepare(rows, "data.bad_rows=skip").train.stored[0].store.folder.stat().st_ino == built

    (tmp_path / "late.png").write_bytes(PNG)
    whole = prepare(rows, "data.bad_rows=skip")
    assert len(whole.train) == 2
    assert "late.png is not as it was" in " ".join(capsys.readouterr().err.split())
    (other := tmp_path / "other").mkdir()
    for name in ("a.png", "late.png"):
        (other / name).write_bytes(saved(picture(2)))
    assert prepare(rows, f"data.image_root={other}").identity["images"] != whole.identity["images"]
    smaller = prepare(rows, "model.processor_args.size={longest_edge:16}")
    assert smaller.train.lengths[0] < whole.train.lengths[0]


def test_rows_that_differ_only_in_their_image_are_not_copies(prepare, tmp_path):
    for number in range(40):
        (tmp_path / f"{number}.png").write_bytes(saved(picture(number)))
    rows = [pair(question, image=f"{number}.png") for number in range(40) for question in ("red", "blue", "red")]
    data = prepare(rows, "data.dedupe=true", "data.val_fraction=0.3")
    assert len(data.kept) == 80
    trained, held_out = ({part.images(n)[0].file for n in range(len(part))} for part in (data.train, data.validation))
    assert held_out
    assert not trained & held_out
    write_jsonl(tmp_path / "held.jsonl", rows[:1])
    assert len(prepare(rows, f"data.val_path={tmp_path / 'held.jsonl'}").train) == 117


def test_rows_with_any_image_in_common_stay_on_one_side_unless_it_is_a_logo(prepare, tmp_path):
    for number in range(60):
        (tmp_path / f"{number}.png").write_bytes(saved(picture(number + 2)))
    sets = [[n] for n in range(60)] + [[n, n + 1] for n in range(60) if n % 3 < 2]
    data = prepare(
        [pair(images=["a.png", *(f"{n}.png" for n in numbers)]) for numbers in sets], "data.val_fraction=0.4"
    )
    trained, held_out = (
        {image.file.path for n in range(len(part)) for image in part.images(n)}
        for part in (data.train, data.validation)
    )
    assert trained & held_out == {str(tmp_path / "a.png")}
    assert len(set(data.kept.numbers("group"))) == 20


def test_bytes_under_any_name_and_a_download_that_works_later(prepare, assert_plain_sample, tmp_path, server):
    datasets.Dataset.from_list([pair(chart={"bytes": PNG})]).to_parquet(tmp_path / "charts.parquet")
    assert_plain_sample(prepare(tmp_path / "charts.parquet").train)
    rows = [pair(image=f"{server}/late.png?token=hunter2"), pair(image="a.png")]
    assert len(prepare(rows, "data.bad_rows=skip").train) == 1
    (tmp_path / "late.png").write_bytes(PNG)
    assert len(prepare(rows, "data.bad_rows=skip").train) == 1
    assert len(prepare(rows).train) == 2
    assert not any(b"hunter2" in path.read_bytes() for path in (tmp_path / "cache").glob("v3-*/*"))


def test_truncating_never_cuts_an_image(prepare):
    row = {"messages": 2 * chat({"type": "image", "path": "a.png"}, TEXT)["messages"]}
    whole = prepare([row]).train
    first, second = whole.images(0)
    for limit in range(second.start - 1, second.end + 1):
        corpus = prepare([row], f"data.max_length={limit}", "data.overflow=truncate").train
        assert corpus.images(0) == ([first, second] if limit == second.end else [first])
        assert corpus.lengths[0] <= second.start or limit == second.end
