"""Images in every form that files and services give them."""

import base64
import json
import os
import pickle
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, HTTPServer

import pyarrow
import pyarrow.parquet
import pytest

from asyncdflash import Sample
from asyncdflash.config.settings import DataSettings
from asyncdflash.data.formats import image_files
from asyncdflash.data.formats.causes import FormatCause, ImageCause
from asyncdflash.data.formats.grouping import record_hints, split_into_conversations
from asyncdflash.data.formats.image_files import ImageReader, file_in_memory
from asyncdflash.data.formats.image_marks import mark_of
from asyncdflash.data.formats.shapes import to_sample
from asyncdflash.data.images.pictures import load_picture
from asyncdflash.data.io.arrow import read_parquet
from asyncdflash.data.io.readers import read_source
from asyncdflash.errors import UnusableRecord
from asyncdflash.target.image_keys import image_key
from tests.images import asking, data_url, encoded, image_part, picture, png
from tests.refusals import refused

Q, A = "What is it?", "Noise."
ONE, TWO = png(1), png(2)
BASE64 = base64.b64encode(ONE).decode()
FIRST, SECOND = mark_of(image_key(ONE)), mark_of(image_key(TWO))
TEXT = {"type": "text", "text": Q}
ANSWER = {"role": "assistant", "content": A}
RESPONSE = {"choices": [{"message": ANSWER, "finish_reason": "stop"}]}
ANTHROPIC = {"type": "image", "source": {"type": "base64", "media_type": "", "data": BASE64}}


def chat(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}, ANSWER]}


def llava(question, **columns):
    turns = [{"from": "human", "value": question}, {"from": "gpt", "value": A}]
    return {"conversations": turns, **columns}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "set/pics").mkdir(parents=True)
    (tmp_path / "set/pics/a b.png").write_bytes(ONE)
    (tmp_path / "set/cafe\u0301.jfif").write_bytes(ONE)
    (tmp_path / "set/two.png").write_bytes(TWO)
    (tmp_path / "private.png").write_bytes(ONE)
    return tmp_path / "set"


def read(folder, record, name="a.jsonl"):
    """A record's sample, or the cause of its refusal."""
    path = folder / name
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), path)
    else:
        path.write_text(json.dumps(record))
    settings = DataSettings()
    ((_, row),) = split_into_conversations(read_source(path, record_hints(settings)), settings)
    try:
        return to_sample(row, settings, True, ImageReader((folder,)))
    except UnusableRecord as error:
        return error.cause


def turns(sample):
    return [(turn["role"], turn["content"]) for turn in sample.messages]


@pytest.mark.parametrize(
    "record",
    [
        chat(image_part(ONE), TEXT),
        chat(image_part("pics/a b.png"), TEXT),
        chat(image_part("pics\\a b.png"), TEXT),
        chat(image_part(data_url(ONE).rstrip("=").replace("AAA", "A\r\nAA")), TEXT),
        chat({"type": "image_url", "image_url": data_url(ONE)}, TEXT),
        chat(ANTHROPIC, TEXT),
        chat({"type": "image", "image": "pics/a b.png"}, TEXT),
        chat({"inline_data": {"mime_type": "image/png", "data": BASE64}}, {"text": Q}),
        chat({"type": "image", "text": None}, TEXT) | {"images": ["pics/a b.png"]},
        chat(image_part("pics/a b.png"), TEXT) | {"image": "pics/a b.png"},
        {"messages": json.dumps(chat(image_part("pics/a b.png"), TEXT)["messages"])},
        {"messages": [{"role": "user", "content": Q, "images": [BASE64]}, ANSWER]},
        llava(f"<image>\n{Q}", image="pics/a b.png"),
        llava(Q, images='["pics/a b.png"]'),
        llava(Q, images="['pics/a b.png']"),
        llava(Q, image="caf\u00e9.jfif"),
        llava(Q, file_name="pics/a b.png"),
        llava(Q, **{"Image Path": "pics/a b.png"}),
        llava(Q, image_id="a b.png", image="pics/a b.png"),
        llava(Q, img_path="pics/a b.png", image=BASE64),
        {"question": Q, "answer": A, "image_url": "https://a.invalid/1", "image": BASE64},
        {"question": Q, "answer": A, "image": "gone.png", "decoded_image": {"bytes": BASE64}},
        {"request": {"messages": [asking(Q, ONE)]}, "response": RESPONSE},
        {"request": {"messages": [asking(Q, "pics/a b.png")]}, "response": RESPONSE},
        {"messages": [asking(Q, ONE)], "response": RESPONSE},
        {
            "request": {"prompt": Q, "images": [BASE64]},
            "response": {"model": "m", "done": True, "done_reason": "stop", "response": A},
        },
        {
            "input": [
                {
                    "role": "user",
                    "content": [
                        {"type": "input_image", "image_url": data_url(ONE), "detail": "auto"},
                        {"type": "input_text", "text": Q},
                    ],
                }
            ],
            "output": A,
        },
    ],
)
def test_every_form_gives_the_same_sample(folder, record):
    sample = read(folder, record)
    assert turns(sample) == [("user", FIRST + Q), ("assistant", A)]
    assert [image.content for image in sample.images] == [ONE]


def test_parquet_has_bytes_in_columns_and_in_parts(folder):
    for record in (
        llava(f"<image>{Q}", images=[{"bytes": ONE, "path": "elsewhere.png"}]),
        {"question": Q, "answer": A, "image": ONE},
        {"prompt": [{"role": "user", "content": [{"type": "image", "image": ONE}, TEXT]}]},
    ):
        assert turns(read(folder, record, "a.parquet"))[0] == ("user", FIRST + Q)


def test_images_go_to_their_placeholders(folder):
    record = llava("<image>\nor\n<image>", images=["two.png", "pics/a b.png"])
    assert turns(read(folder, record))[0][1] == f"{SECOND}or{FIRST}"
    record = {"question": "<image 2>, <image 1>", "image_1": BASE64, "image_2": "two.png"}
    assert turns(read(folder, record))[0][1] == f"{SECOND}, {FIRST}"
    # Without an image, it is HTML.
    assert turns(read(folder, llava("<image> in SVG?")))[0][1] == "<image> in SVG?"


def test_a_tools_screenshot_lies_where_vllm_puts_it(folder):
    # The tool's own arguments hold no image.
    call = {"type": "tool_use", "id": "c", "name": "look", "input": {"type": "image"}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [ANTHROPIC, TEXT]}
    start = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": [call]}]
    sample = read(folder, {"messages": [*start, {"role": "user", "content": [result]}, ANSWER]})
    assert turns(sample)[2:4] == [("tool", Q), ("user", FIRST)]
    assert sample.messages[1]["tool_calls"][0]["function"]["arguments"] == {"type": "image"}

    output = [{"type": "input_image", "image_url": data_url(ONE)}]
    for turn in (
        {"role": "tool", "content": [image_part(ONE)]},
        {"type": "function_call_output", "call_id": "c", "output": output},
    ):
        assert turns(read(folder, {"messages": [*start, turn, ANSWER]}))[2] == ("tool", FIRST)


def test_a_tools_own_json_and_a_records_metadata_are_no_images(folder):
    hit = {"type": "image", "url": "https://a.invalid/1.png"}
    result = {"role": "tool", "content": {"hits": [hit]}}
    record = {"messages": [asking(Q, ONE), ANSWER, result, ANSWER], "origin": hit}
    assert json.loads(turns(read(folder, record))[2][1]) == {"hits": [hit]}


def test_no_path_leads_out_of_the_folder(folder):
    private = folder.parent / "private.png"
    (folder / "link.png").symlink_to(private)
    (folder / "up").symlink_to(folder.parent)
    ways = ["../private.png", "..\\private.png", private, private.as_uri(), "link.png"]
    for path in [*ways, "up/private.png", "../absent.png", "pics/../../private.png"]:
        outcome = read(folder, chat(image_part(path), TEXT))
        assert outcome in (ImageCause.OUTSIDE_FOLDER, ImageCause.MISSING), path
        assert outcome is ImageCause.OUTSIDE_FOLDER or "\\" in path
    for path in (
        folder / "pics/a b.png",
        (folder / "pics/a b.png").as_uri(),
        "up/set/pics/a b.png",
    ):
        assert turns(read(folder, chat(image_part(path), TEXT)))[0][1] == FIRST + Q


@pytest.mark.parametrize(
    "record, cause",
    [
        (chat(image_part("https://a.invalid/1.png"), TEXT), ImageCause.AT_URL),
        (chat(image_part("s3://bucket/1.png"), TEXT), ImageCause.AT_URL),
        (chat({"type": "input_image", "file_id": "file-1"}, TEXT), ImageCause.MISSING),
        (chat(image_part("pics"), TEXT), ImageCause.MISSING),
        (chat(image_part("pipe.png"), TEXT), ImageCause.MISSING),
        (chat(image_part("a\0.png"), TEXT), ImageCause.MISSING),
        (chat(image_part("a." * 500), TEXT), ImageCause.MISSING),
        (llava(Q, image="two.png", images=["pics/a b.png"]), ImageCause.COLUMNS_DIFFER),
        (llava(Q, image=BASE64, images=["pics/a b.png", "two.png"]), ImageCause.COLUMNS_DIFFER),
        (chat(image_part("data:image/png;base64,[REDACTED]"), TEXT), ImageCause.DAMAGED),
        (chat(image_part("large.png"), TEXT), ImageCause.TOO_MANY_BYTES),
        (llava("<image> <image>", image="two.png"), ImageCause.MISCOUNTED),
        (llava("<image>", images=["two.png", BASE64]), ImageCause.MISCOUNTED),
        ({"text": Q, "image": "two.png"}, ImageCause.WITHOUT_CHAT),
        ({"messages": [asking(Q), asking(A, ONE) | {"role": "assistant"}]}, ImageCause.IN_REPLY),
        (llava("<video>", video="a.mp4", image="two.png"), FormatCause.VIDEO),
        (llava(Q, image="a.mp4"), FormatCause.VIDEO),
        (chat({"type": "video_url", "video_url": {"url": "a"}}, TEXT), FormatCause.VIDEO),
        (chat({"type": "input_audio", "input_audio": {"data": "A"}}, TEXT), FormatCause.AUDIO),
        (chat({"inline_data": {"mime_type": "audio/wav", "data": "A"}}), FormatCause.AUDIO),
        (chat({"type": "document", "source": {}}, image_part(ONE)), FormatCause.NOT_TEXT),
    ],
)
def test_what_cannot_be_read_has_its_cause(folder, record, cause):
    os.mkfifo(folder / "pipe.png")
    with (folder / "large.png").open("wb") as file:
        file.truncate(image_files.MAX_IMAGE_BYTES + 1)
    assert read(folder, record) is cause


def test_content_is_never_taken_for_a_path(folder):
    reader = ImageReader((folder,))
    for content in (encoded(picture(), "AVIF"), encoded(picture(), "PPM"), bytes(range(256))):
        assert reader.read(base64.b64encode(content).decode()).content == content
    with refused(cause=ImageCause.DAMAGED):
        reader.read(repr(ONE * 2) + ".")
    assert not reader.origins.stamps


def test_large_rows_of_parquet_are_read_a_few_at_a_time(folder, monkeypatch):
    monkeypatch.setattr("asyncdflash.data.io.arrow._PARQUET_BATCH_BYTES", 3 * len(ONE))
    table = pyarrow.Table.from_pylist([{"image": png(seed)} for seed in range(300)])
    pyarrow.parquet.write_table(table, folder / "a.parquet")
    with (folder / "a.parquet").open("rb") as file:
        tracemalloc.start()
        count = sum(1 for _ in read_parquet(file))
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    # The file's own buffer is as large as the file.
    assert count == 300 and peak < (folder / "a.parquet").stat().st_size + 100 * len(ONE)


def test_only_a_named_host_is_asked_even_after_a_redirect(monkeypatch):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response({"/one": 200, "/gone": 404}.get(self.path, 302))
            name = "localhost" if self.path == "/away" else "127.0.0.1"
            self.send_header("Location", f"http://{name}:{server.server_port}/one")
            self.end_headers()
            self.wfile.write(ONE)

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        with refused(cause=ImageCause.AT_URL):
            ImageReader().read(f"http://{host}/one")
        reader = ImageReader(hosts=(host,))
        for url in (f"http://{host}@localhost:{server.server_port}/one", f"http://{host}/away"):
            with refused(cause=ImageCause.AT_URL):
                reader.read(url)
        assert asked == ["/away"]
        assert reader.read(f"http://{host}/moved").content == ONE
        assert reader.read(f"http://{host}/é %20").content == ONE
        assert asked[-2] == "/%C3%A9%20%20"
        with refused(cause=ImageCause.NOT_FETCHED):
            reader.read(f"http://{host}/gone")
        server.shutdown()


def test_a_live_sample_takes_images_and_never_a_path(folder, monkeypatch):
    monkeypatch.chdir(folder)
    for path in ("two.png", folder / "two.png", (folder / "two.png").as_uri()):
        with refused(cause=ImageCause.NO_FOLDER):
            Sample.from_completion({"messages": [asking(Q, path)]}, RESPONSE)

    part = {"type": "image", "image": picture(7)}
    sample = pickle.loads(pickle.dumps(Sample.from_messages(iter(chat(part, TEXT)["messages"]))))
    key = sample.images[0].key
    assert load_picture(file_in_memory(key).content).tobytes() == picture(7).tobytes()
    assert "PNG" not in repr(sample)
    del sample
    assert file_in_memory(key) is None
