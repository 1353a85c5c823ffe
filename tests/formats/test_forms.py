"""One conversation gives the same sample, whichever server, library or program saved it."""

import gzip
import io
import json

import pyarrow
import pyarrow.feather
import pytest

from asyncdflash.data.formats.causes import FormatCause, ImageCause
from tests.data.kit import CHATML, configure, dumped, load, stock, talk, write
from tests.formats.test_shapes import A, Q, anthropic, completion, output, same
from tests.formats.test_sources import expected
from tests.refusals import refused

ASKED, PAIR = talk(Q), {"prompt": Q, "response": A}
LINE = json.dumps(PAIR) + "\n"
CHUNK = json.dumps({"choices": [{"delta": {"content": A}, "finish_reason": "stop"}]})
RAW = {"object": "text_completion", "choices": [{"text": Q + A, "finish_reason": "stop"}]}
SPLIT = [{"type": "text", "text": text} for text in (A[:4], A[4:])]
CALL = {"name": "f", "arguments": '{"a": 1}'}


def trained(folder, record, template=CHATML):
    settings = configure(folder, write(folder / "a.jsonl", [record]), data={"replies": "keep"})
    return load(settings, template).example()


@pytest.mark.parametrize(
    "record",
    [
        {"messages": ASKED, "response": f"data:{CHUNK}\n\ndata:[DONE]\n\n"},
        {"messages": ASKED, "response": f": ping\r\n\r\ndata: {CHUNK}\r\n\r\n"},
        {"messages": ASKED, "response": anthropic("") | {"content": SPLIT}},
        {"request": {"messages": ASKED}, "response": [CHUNK, "[DONE]"]},
        {"request": {"messages": ASKED}, "output": completion(A)},
        {"request": {"prompt": Q}, "response": {"response": A, "done": 1, "done_reason": "stop"}},
        {"request_body": json.dumps({"messages": ASKED}), "response_body": completion(A)},
        {"prompt": str(ASKED), "response": str(completion(A))},
        {"prompt": Q, "response": json.dumps(talk(Q, A)[1])},
        {"messages": str(talk(Q, A))},
        {"messages": [{"type": x, "data": {"content": y}} for x, y in [("human", Q), ("ai", A)]]},
        {**PAIR, "input": float("nan"), "system": float("nan")},
    ],
)
def test_a_pair_in_another_form(tmp_path, record):
    assert same(tmp_path, record, PAIR)


@pytest.mark.parametrize(
    ("asked", "response"),
    [
        ({"messages": ASKED, "stop": ["."]}, completion(A)),
        ({"messages": ASKED, "max_tokens": 9}, completion(A) | {"usage": {"completion_tokens": 9}}),
        ({"messages": ASKED, "functions": [{"name": "f"}]}, completion(A)),
        ({"messages": ASKED, "extra_body": {"chat_template_kwargs": {"hint": "x"}}}, completion(A)),
        ({"prompt": Q, "echo": True}, RAW),
        ({"prompt": [Q], "echo": True}, json.dumps(RAW)),
        ({"input": Q}, {"object": "response", "status": "incomplete", "output": output(A)}),
    ],
)
def test_a_flat_log_is_read_as_a_nested_one(tmp_path, asked, response):
    nested = {"request": asked, "response": response}
    assert same(tmp_path, asked | {"response": response}, nested)
    assert isinstance(response, str) or same(tmp_path, asked | response, nested)


@pytest.mark.parametrize("key", [None, "response", "completion"])
def test_each_choice_is_a_sample_wherever_it_lies(tmp_path, key):
    response = {"choices": [completion(text)["choices"][0] for text in (A, "The Nile.")]}
    record = {"messages": ASKED} | ({key: response} if key else response)
    first, second = dumped(tmp_path, write(tmp_path / "a.jsonl", [record]))
    assert first != second


def test_a_cut_reply_beside_its_reason_has_no_end_token(tmp_path):
    assert trained(tmp_path, PAIR | {"finish_reason": "length"})[-1] == (A, True)


@pytest.mark.parametrize("key", ["think", "enable_thinking"])
def test_a_request_turns_thinking_off(tmp_path, key):
    record = {"request": {"messages": ASKED, key: False}, "response": completion(A)}
    assert trained(tmp_path, record, stock("qwen3"))[-1] == (f"{A}<|im_end|>", True)


@pytest.mark.parametrize(
    "reply",
    [
        {"content": A, "reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
        {"content": f"<think>\nHm.\n</think>\n\n{A}", "reasoning_content": "Hm."},
        {"parts": [{"text": "Hm.", "thought": True}, {"text": A}]},
    ],
)
def test_reasoning_in_another_form(tmp_path, reply):
    text, _ = trained(tmp_path, [*ASKED, {"role": "assistant", **reply}], stock("qwen3"))[-1]
    assert text == f"<think>\nHm.\n</think>\n\n{A}<|im_end|>"


@pytest.mark.parametrize(
    "response",
    [
        [{"choices": [{"delta": {"function_call": CALL}, "finish_reason": "function_call"}]}],
        {"role": "assistant", "content": "", "tool_calls": [{"name": "f", "args": {"a": 1}}]},
    ],
)
def test_a_call_keeps_its_arguments(tmp_path, response):
    assert '{"a": 1}' in trained(tmp_path, {"messages": ASKED, "response": response})[-1][0]


@pytest.mark.parametrize("content", [A, A[3:]])
def test_a_marked_turn_is_continued(tmp_path, content):
    turns = [*ASKED, {"role": "assistant", "content": A[:3], "prefix": True}]
    record = {"request": {"messages": turns}, "response": completion(content)}
    (before, _), (reply, _) = trained(tmp_path, record)
    assert (before.rpartition("\n")[2], reply) == (A[:3], f"{A[3:]}<|im_end|>")


@pytest.mark.parametrize("texts", [(A[:3], A), (A[:3], A[3:])])
def test_a_stream_may_repeat_all_that_it_has(tmp_path, texts):
    record = {"request": {"text": Q}, "response": [{"text": x, "meta_info": {}} for x in texts]}
    assert trained(tmp_path, record)[-1] == (A, True)


def test_a_turn_that_is_not_to_be_trained(tmp_path):
    def chat(**flag):
        return [*ASKED, {"role": "assistant", "content": "No.", **flag}, *talk(Q, A)]

    assert same(tmp_path, chat(train=False), chat(weight=0))


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (PAIR | {"image_base64": "AAAA"}, ImageCause.TEXT_ONLY_TARGET),
        (
            {"messages": ASKED, "response": "Bad Gateway", "status_code": 502},
            FormatCause.FAILED_REQUEST,
        ),
        (
            {"request": {"messages": ASKED}, "response": '{"detail": "No"}'},
            FormatCause.FAILED_REQUEST,
        ),
        (
            {"request": {"messages": ASKED}, "response": json.dumps(completion(A))[:50]},
            FormatCause.MALFORMED_RESPONSE,
        ),
        (
            {"request": {"input": Q, "conversation": "c"}, "response": output(A)},
            FormatCause.EARLIER_TURNS_MISSING,
        ),
        (
            {"input": Q, "output": output(A), "previous_response_id": "r"},
            FormatCause.EARLIER_TURNS_MISSING,
        ),
    ],
)
def test_a_record_that_is_not_all_there_is_counted(tmp_path, record, cause):
    with refused(naming=[cause]):
        trained(tmp_path, record)


def feather():
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist([PAIR]), file := io.BytesIO())
    return file.getvalue()


FILES = {
    "a.log": "\0" * 5000 + LINE,
    "a.log.2026-01-01T10+0100": LINE,
    "a.jsonl.gz.1": gzip.compress(LINE.encode()),
    "a.arrow": feather(),
    "keys.txt": json.dumps({"Prompt": Q, "Response": A}),
    "array.txt": json.dumps([PAIR]),
    "markdown.txt": f"| prompt | response |\n|---|:--|\n| {Q} | {A}   |\n",
    "lists.json": json.dumps([["response", "prompt"], [A, Q]]),
    "pandas.csv": f'messages\n"{talk(Q, A)}"\n',
}


@pytest.mark.parametrize("name", FILES)
def test_a_pair_in_another_file(tmp_path, name):
    content = FILES[name]
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert dumped(tmp_path, tmp_path / name, replies="keep", max_skipped=0.5) == [
        *expected([(Q, A)])
    ]


def test_a_requests_documents_reach_the_template(tmp_path):
    template = "{% for each in documents or [] %}{{ each.text }}{% endfor %}" + CHATML
    request = {"messages": ASKED, "documents": [{"title": "Notes", "text": "It rained."}]}
    response = {"choices": [{"message": {"role": "assistant", "content": A}}]}
    (prompt, _), *_ = trained(tmp_path, {"request": request, "response": response}, template)
    assert prompt.startswith("It rained.")
