"""Every way to give an image makes the same example, and a bad one is named by its file and line."""

import base64
import contextlib
import functools
import io
import json
import re
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from moe_parallel import UsageError
from moe_parallel.cli import args, main
from moe_parallel.data.images import files as image_files
from moe_parallel.files.names import cache_folder
from moe_parallel.options.run import Options
from tests.building import data_of
from tests.data.reading import NOW, chat, write
from tests.vision_models import FAMILIES, draw, drawn_rows, plain_inputs, rows_of_paths

QUESTION = {"type": "text", "text": "What?"}


def asking(part, **columns):
    return chat({"role": "user", "content": [part, QUESTION]}, "a:Round.", **columns)


def llava(text, **columns):
    return {"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "Round."}], **columns}


@pytest.fixture
def read(vision_model, tmp_path):
    draw(1).save(tmp_path / "a.png")

    def read(rows, flags="", family="qwen3_vl"):
        path = write(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        return data_of(args.parse(Options, f"--data_path {path} {flags}".split()), vision_model(family), NOW)

    return read


def pixels(data, example):
    return data.images.inputs_for(example.images, torch.tensor(example.input_ids)[None])["pixel_values"]


def test_every_form_gives_the_same_example(read, tmp_path):
    raw = (tmp_path / "a.png").read_bytes()
    encoded = base64.b64encode(raw).decode()
    (tmp_path / "\u00e9.png").write_bytes(raw)
    rows = [
        asking({"type": "image", "image": "a.png"}),
        asking({"type": "image", "path": str(tmp_path / "a.png")}),
        asking({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}),
        asking({"type": "image", "source": {"type": "base64", "data": encoded}}),
        asking({"type": "image", "text": None, "index": 0}, images=["a.png"]),
        chat({"role": "user", "content": "What?", "images": [encoded]}, "a:Round."),
        chat("u:What?", "a:Round.", images=[f"file://{tmp_path}/a.png"]),
        llava("<image>\nWhat?", image="a.png"),
        llava("<image>\nWhat?", image=" .\\a.png"),
        llava("<image>\nWhat?", image="e\u0301.png"),
        asking({"image_url": {"url": "a.png"}}),
        chat({"role": "user", "content": "<image>\nWhat?", "images": ["a.png"]}, "a:Round."),
        {"question": "What?", "answer": "Round.", "image": "a.png"},
    ]
    data = read(rows)
    first = data.training[0]
    others = [(data, example) for example in data.training]
    for number, column in enumerate([[{"bytes": raw, "path": "gone.png"}], [raw]]):
        pq.write_table(
            pa.Table.from_pylist([llava("<image>What?", images=column)]), path := tmp_path / f"{number}.parquet"
        )
        others.append((found := read(path), found.training[0]))
    (tmp_path / "in").mkdir()
    (tmp_path / "in/rows.csv").write_text('question,answer,picture\nWhat?,Round.,"[""a.png""]"\n')
    others.append(
        (
            found := read(tmp_path / "in/rows.csv", f"--image_folder {tmp_path} --columns images=picture"),
            found.training[0],
        )
    )
    assert len(others) == len(rows) + 3
    for found, example in others:
        assert (example.input_ids.tolist(), example.labels.tolist()) == (
            first.input_ids.tolist(),
            first.labels.tolist(),
        )
        assert torch.equal(pixels(found, example), pixels(data, first))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tokens_are_the_processors_and_no_image_is_a_target(read, vision_model, tmp_path, family):
    data = read(rows := drawn_rows(tmp_path, 4), family=family)
    for number, (row, example) in enumerate(zip(rows, data.training, strict=True)):
        for path, rendered in zip(example.paths, rows_of_paths(row, example), strict=True):
            expected = plain_inputs(vision_model(family), tmp_path, rendered)["input_ids"][0]
            assert path.input_ids.tolist() == expected.tolist()
        labels = np.concatenate([path.labels for path in example.paths])
        trained = data.tokenizer.decode(labels[labels != -100], skip_special_tokens=True)
        assert re.findall("No!*|See|Is", trained) == [f"No{'!' * number}"] * (len(row["messages"]) // 2)
    for example in read(rows, "--train_on_prompt", family).training:
        is_image = np.zeros(len(example), bool)
        for image in example.images:
            is_image[image.start : image.stop] = True
        assert np.array_equal(example.labels == -100, is_image)
        assert data.images.image_token_id not in example.labels


def test_truncation_never_cuts_an_image(read, tmp_path):
    data = read(drawn_rows(tmp_path, 4)[3:])
    whole = data.training[0]
    for length in range(2, len(whole) + 1):
        [cut] = data.training.cut_to(length)
        fitting = [image for image in whole.images if image.stop <= length]
        assert list(cut.images) == fitting
        assert np.count_nonzero(cut.input_ids == data.images.image_token_id) == sum(i.stop - i.start for i in fitting)
        assert len(cut) == length or any(image.start == len(cut) for image in whole.images)


def test_an_image_is_turned_upright_and_scaled_down(read, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    draw(1).rotate(90, expand=True).convert("RGBA").save(tmp_path / "turned.png", exif=exif)
    draw(1, (160, 80)).save(tmp_path / "large.jpg")
    data = read(
        [llava("<image>", image=name) for name in ("a.png", "turned.png", "large.jpg")], "--max_image_pixels 2048"
    )
    assert torch.equal(pixels(data, data.training[0]), pixels(data, data.training[1]))
    [image] = data.training[2].images
    assert image.stop - image.start == 2048 // 8**2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (llava("<image>", image="absent.png"), "'absent.png' is not in .* --image_folder"),
        (llava("<image>", image="."), "is not in"),
        (llava("<image>", image="a\0.png"), "is not in|cannot be read"),
        (llava("<image>", image="cut.png"), "'cut.png' is damaged"),
        (llava("<image>", image="rows.jsonl"), "in none of the formats"),
        (llava("<image>", image="huge.png"), "more than 10,000 pixels"),
        (llava("<image>", image="thin.png"), "processor refuses"),
        (llava("<image><image>", image="a.png"), "2 places for an image, and the images column has 1"),
        (llava("<image><|image_pad|>", image="a.png"), "the row has the placeholder <.image_pad"),
        (llava("<|image_1|>What?", image="a.png"), "the row has the placeholder <.image_1"),
        (asking({"type": "image", "image": "a.png"}, images=["a.png"]), "a column has images too"),
        ({"question": "What?", "answer": None, "image": "a.png"}, "answer is empty"),
        ({"question": "What?", "answer": "<|image_pad|>", "image": "a.png"}, "turn has an image's placeholder"),
        ({"question": "What?", "answer": "<image>is round.", "image": "a.png"}, "turn has an image's placeholder"),
        ({"question": "<image>", "answer": "<bbox>", "image": "a.png", "objects": {"bbox": [[1]]}}, "has <bbox>"),
        ({"prompt": "What?", "completion": "Round.", "image": "a.png"}, "only a conversation takes images"),
        (llava("<image>", image="dim.png"), "used only 12 of them"),
        (asking({"type": "image"}), "1 places for an image, and the images column has 0"),
        (asking({"type": "image", "image": 7}), "no path and no data"),
        (asking({"type": "video", "video": "a.mp4"}), "a part of type video"),
        (chat("u:Draw.", {"role": "assistant", "content": [{"type": "image", "image": "a.png"}]}), "of type image"),
    ],
)
def test_a_bad_image_is_named_by_its_line_or_skipped(read, tmp_path, monkeypatch, row, message):
    monkeypatch.setattr(image_files, "MOST_PIXELS", 10_000)
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:80])
    draw(1, (101, 100)).save(tmp_path / "huge.png")
    Image.fromarray(np.full((16, 16), 4000, np.uint16)).save(tmp_path / "dim.png")
    Image.new("RGB", (500, 2)).save(tmp_path / "thin.png")
    with pytest.raises(UsageError, match=f"rows.jsonl, line 2: .*({message})"):
        read(rows := [llava("<image>", image="a.png"), row])
    assert len(read(rows, "--skip_bad_rows").training) == 1


def test_a_stray_image_token_and_a_file_that_changes_are_noticed(read, tmp_path):
    rows = [llava("<image>", image="a.png")]
    for stray in ({"text": "<|image_pad|>"}, llava("<image>\nWhat?", image=None), llava("<image>", images=[])):
        with pytest.raises(UsageError, match="line 2: the text has an image's token or placeholder"):
            read([*rows, stray])
    before = read(rows)
    draw(2).save(tmp_path / "a.png")
    with pytest.raises(UsageError, match=r"line 1: .* has changed since the run began"):
        pixels(before, before.training[0])
    assert read(rows).digest != before.digest
    (tmp_path / "a.png").unlink()
    with pytest.raises(UsageError, match=r"line 1: the image 'a.png' is not in"):
        read(rows)


def test_an_image_stays_in_its_tool_result_however_it_is_given(read):
    calling = {"role": "assistant", "tool_calls": [{"name": "screenshot", "arguments": {}}]}
    as_part = {"role": "tool", "content": [{"type": "image_url", "value": "a.png"}]}
    data = read([chat("u:Q", calling, "t:<image>", "a:A", images=["a.png"]), chat("u:Q", calling, as_part, "a:A")])
    first, second = data.training
    assert "<tool_response>" in data.tokenizer.decode(first.input_ids[: first.images[0].start])
    assert first.input_ids.tolist() == second.input_ids.tolist()


def test_an_image_that_would_be_cut_off_breaks_its_row(read):
    rows = [chat("u:Q", "a:A", "u:<image>", "a:B", images=["a.png"]), chat("u:Q", "a:A")]
    flags = f"--max_seq_length {read(rows).training[0].images[0].stop - 1}"
    with pytest.raises(UsageError, match=r"line 1: .* would cut an image off"):
        read(rows, flags)
    assert [len(read(rows, f"{flags} {way}").training) for way in ("--skip_bad_rows", "--long_examples drop")] == [1, 1]


def test_odd_exif_data_and_avif_give_the_picture(tmp_path):
    exif, upright = Image.Exif(), draw(1)
    exif[0x0112], exif[0x011A] = 6, 72
    as_text = exif.tobytes().replace(b"\x01\x1a\x00\x05", b"\x01\x1a\x00\x02")  # the resolution's type
    assert as_text != exif.tobytes()
    upright.rotate(90, expand=True).save(tmp_path / "text.png", exif=as_text)
    upright.save(tmp_path / "garbage.png", exif=b"Exif\0\0 not TIFF at all")
    upright.save(tmp_path / "a.avif", quality=100, subsampling="4:4:4")
    for name in ("text.png", "garbage.png", "a.avif"):
        decoded = image_files.decode_image((tmp_path / name).read_bytes(), name, 2**20)
        assert np.abs(np.asarray(decoded, float) - np.asarray(upright.convert("RGB"))).mean() < 2


def test_a_row_that_was_skipped_for_its_image_comes_back_with_it(read, tmp_path):
    rows, asked = [llava("<image>", image=name) for name in ("a.png", "late.png")], []
    assert len(read(rows, "--skip_bad_rows").training) == 1
    draw(2).save(tmp_path / "late.png")
    assert len(read(rows, "--skip_bad_rows").training) == 2

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            if len(asked) == 2:
                self.path = "/rows.jsonl"  # as a page that is no image
            return super().do_GET() if len(asked) > 1 else self.send_error(503)

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        rows += [llava(f"<image>{n}", image=f"http://127.0.0.1:{server.server_port}/late.png") for n in range(20)]
        counts = [len(read(rows, "--skip_bad_rows --allow_image_urls").training) for _ in range(4)]
        server.shutdown()
    assert (counts, len(asked)) == ([2, 2, 22, 22], 3)


def test_a_url_is_opened_only_if_that_is_allowed_and_only_once(read, tmp_path):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        rows = [llava("<image>", image=name) for name in ("a.png", f"http://127.0.0.1:{server.server_port}/a.png")]
        with pytest.raises(UsageError, match=r"line 2: .* --allow_image_urls"):
            read(rows)
        assert asked == []
        data = read(rows, "--allow_image_urls")
        server.shutdown()
    assert torch.equal(*(pixels(data, example) for example in data.training))
    assert asked == ["/a.png"]


def test_the_data_command_shows_each_image(read, vision_model, tmp_path):
    words = ["data", "--model_name_or_path", vision_model("qwen3_5"), "--data_path"]
    words.append(str(write(tmp_path / "rows", [llava("What?\n<image>", image="a.png")])))
    with contextlib.redirect_stdout(io.StringIO()) as out:
        main([*words, "--json"])
        main(words)
    assert [image["path"] for image in json.loads(out.getvalue().splitlines()[0])["images"]] == [
        str(tmp_path / "a.png")
    ]
    assert f"What?<|vision_start|>({tmp_path}/a.png: 9 tokens)<|vision_end|><|im_end|>" in out.getvalue()


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), 255),
        (Image.new("LA", (2, 2), (0, 128)), 127),
        (Image.fromarray(np.full((2, 2), 100 * 257, np.uint16)), 100),
    ],
)
def test_transparency_becomes_white_and_16_bits_are_scaled(tmp_path, image, expected):
    image.save(path := tmp_path / "image.png")
    assert image_files.decode_image(path.read_bytes(), "it", 4).getpixel((0, 0)) == (expected,) * 3


def test_a_urls_password_is_sent_and_neither_it_nor_a_signature_is_kept(read, tmp_path, capsys):
    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] == f"Basic {base64.b64encode(b'me:p@ss/MARKER').decode()}":
                return super().do_GET()
            return self.send_error(401)

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        Handler.log_message = lambda *arguments: None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        good = f"http://me:p%40ss%2FMARKER@{host}/a.png?sig=MARKER"
        broken = [
            f"http://me:MARKER@{host}/a.png",
            f"http://{host}/a.png?x=1&sig=a MARKER",
            f"http://me:1MARKER/x@{host}/",
        ]
        broken += [f"http://me:{'MARKER' * 50}@{host}/a.png", f"http://{host}/a?MARKER"]
        messages = []
        for url, flags in [(good, ""), *((url, "--allow_image_urls") for url in broken)]:
            with pytest.raises(UsageError, match="http://") as refusal:
                read([llava("<image>", image=url)], flags)
            messages.append(str(refusal.value))
        for url in broken:
            data = read([llava("<image>", image=each) for each in (url, good)], "--allow_image_urls --skip_bad_rows")
            assert len(data.training) == 1
        server.shutdown()
    assert "MARKER" not in "".join([*messages, *capsys.readouterr()])
    assert not [file for file in cache_folder().glob("*.arrow") if b"MARKER" in file.read_bytes()]
