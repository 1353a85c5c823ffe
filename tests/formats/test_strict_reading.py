"""A record of a known shape is read, and any other is refused under its true cause."""

import json

import pytest

from asyncdflash.config.settings import DataSettings
from asyncdflash.data.formats.causes import FormatCause, ImageCause
from asyncdflash.data.formats.grouping import record_hints, split_into_conversations
from asyncdflash.data.formats.image_marks import has_marks
from asyncdflash.data.formats.placeholders import ERROR_REPLY_DETAILS
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.formats.shapes import to_sample
from asyncdflash.data.io.causes import FileCause, ReadCause
from asyncdflash.data.io.readers import read_source
from asyncdflash.data.io.records import PassedOver
from asyncdflash.errors import UnusableRecord
from tests.refusals import refused

Q, A = "Name a river.", "The Ebro."
ASKED = [{"role": "user", "content": Q}]
ANSWER = {"role": "assistant", "content": A}
REQUEST = {"model": "m", "messages": ASKED}
PAIR = {"question": Q, "answer": A}
LINE = "POST /v1/chat/completions HTTP/1.1"
MEDIA_CAUSES = [*ImageCause, FormatCause.NOT_TEXT, FormatCause.AUDIO]
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAAB"
text = json.dumps


def completion(content=A, reason="stop"):
    choice = {"index": 0, "message": ANSWER | {"content": content}, "finish_reason": reason}
    return {"object": "chat.completion", "choices": [choice]}


RESPONSE = completion()


@pytest.fixture
def read(tmp_path):
    """For each record of a file, the texts of its turns or the cause of its refusal."""

    def outcome(row, settings, keep):
        if isinstance(row, UnusableRecord):
            return row.cause
        try:
            sample = to_sample(row, settings, keep)
        except UnusableRecord as error:
            return error.cause
        return [turn["content"] for turn in sample.messages] or list(sample.text)

    def read(content, name="a.jsonl", keep=True, **data):
        path = tmp_path / name
        path.write_text(content if isinstance(content, str) else text(content))
        settings = DataSettings(**data)
        found = read_source(path, record_hints(settings))
        records = (pair for pair in found if not isinstance(pair[1], PassedOver))
        return [
            outcome(row, settings, keep) for _, row in split_into_conversations(records, settings)
        ]

    return read


@pytest.mark.parametrize(
    "record",
    [
        {"request": LINE, "request_body": text(REQUEST), "response_body": text(RESPONSE)},
        {"method": "POST", "query": "v=2", "req_body": text(REQUEST), "resp_body": text(RESPONSE)},
        {"request": {"method": "POST", "uri": "/v1"}, "payload": REQUEST, "result": RESPONSE},
        {"request": {"url": "/v1", "body": text(REQUEST)}, "response": {"body": text(RESPONSE)}},
        {"http.request.body": text(REQUEST), "http.response.body": text(RESPONSE)},
        {"sent": REQUEST, "received": RESPONSE, "error": None},
        {"req": text(text(REQUEST)), "res": text(text(RESPONSE))},
        {"messages": {}, "response": RESPONSE, "original_request": REQUEST},
        {"messages": 1, "response": RESPONSE, "body": REQUEST},
        {"output": 8, "request": REQUEST, "response": RESPONSE},
    ],
)
def test_a_logs_bodies_are_found_under_any_name(read, record):
    assert read(record) == [[Q, A]]


@pytest.mark.parametrize(
    "record",
    [
        {"request": LINE, "status": 200, "request_body": text(REQUEST)},
        {"method": "POST", "query": "v=2", "body": text(REQUEST)},
        {"key": "1", "request": {"contents": [{"role": "user", "parts": [{"text": Q}]}]}},
        {"id": "1", "modelInput": REQUEST},
        {"id": "1", "response_body": REQUEST},
        text(text(REQUEST)),
    ],
)
def test_a_request_alone_is_a_prompt(read, record):
    assert read(record) == [[Q]]


def test_what_a_log_has_beside_its_bodies_is_left_to_be_listed():
    record = {"request": LINE, "status": 200, "in": REQUEST, "out": RESPONSE}
    [(_, row)] = split_into_conversations([("a:1", record)], DataSettings())
    assert to_sample(row, DataSettings(), keep_replies=True).served
    assert row == {"request": LINE, "status": 200}


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"request": LINE, "status": 200}, FormatCause.ACCESS_LOG_ENTRY),
        ({"request": "GET /health HTTP/1.1", "request_body": "-"}, FormatCause.ACCESS_LOG_ENTRY),
        ({"request": LINE, "response": 200}, FormatCause.ACCESS_LOG_ENTRY),
        ({"request": {"method": "GET", "uri": "/"}, "status": 200}, FormatCause.ACCESS_LOG_ENTRY),
        ({"method": "GET", "path": "/health", "query": "full=1"}, FormatCause.ACCESS_LOG_ENTRY),
        ({"request": Q, "response": A}, FormatCause.UNKNOWN_SHAPE),
        ({"id": 1, "response_body": text(RESPONSE)}, FormatCause.RESPONSE_WITHOUT_REQUEST),
        (
            {"model": "m", "prompt": Q, "response": "Oops", "status": 500},
            FormatCause.FAILED_REQUEST,
        ),
        (
            {"request_body": text(REQUEST), "response_body": "-", "status": "502"},
            FormatCause.FAILED_REQUEST,
        ),
        ({"request": REQUEST, "response": None}, FormatCause.FAILED_REQUEST),
        ({"request": REQUEST, "error": {"message": "busy"}}, FormatCause.FAILED_REQUEST),
        ({"request": REQUEST, "response": "Internal Server Error"}, FormatCause.TEXT_AS_RESPONSE),
        ({"request": REQUEST, "response": "the backend has gone"}, FormatCause.TEXT_AS_RESPONSE),
        ({"request": REQUEST, "response": "<html>Oops</html>"}, FormatCause.TEXT_AS_RESPONSE),
        ({"request": REQUEST, "response": {"generation": A}}, FormatCause.UNKNOWN_API),
        (
            {"in": REQUEST, "in2": {"messages": [ANSWER]}, "out": RESPONSE},
            FormatCause.SEVERAL_REQUESTS,
        ),
        ({"messages": ASKED, "response": "Internal Server Error"}, FormatCause.FAILED_REQUEST),
        ({"prompt": Q, "response": "502 Bad Gateway"}, FormatCause.FAILED_REQUEST),
        (
            {"prompt": Q, "completion": "Error code: 429 - {'error': 'slow'}"},
            FormatCause.FAILED_REQUEST,
        ),
        (
            {"prompt": Q, "response": text({"error": {"message": "busy"}})},
            FormatCause.FAILED_REQUEST,
        ),
        (
            {"prompt": Q, "response": "backend overloaded", "status_code": 529},
            FormatCause.FAILED_REQUEST,
        ),
        (
            {"messages": [*ASKED, ANSWER | {"content": "Service Unavailable"}]},
            FormatCause.FAILED_REQUEST,
        ),
        ({"request": {"prompt": Q, "meta_info": {}}, "response": None}, FormatCause.FAILED_REQUEST),
        ({"input": 120, "output": 48}, FormatCause.NUMBER_AS_PROMPT),
        ([1767225600, {"log": "ready"}], FormatCause.NUMBER_AS_PROMPT),
    ],
)
def test_a_log_without_a_prompt_or_a_reply_is_refused(read, record, cause):
    assert read(record) == [cause]


def test_a_logs_texts_are_replies_once_their_column_is_named(read):
    assert read({"request": REQUEST, "response": A}, reply_column="response") == [[Q, A]]
    assert read({"request": Q, "response": A}, prompt_column="request") == [[Q, A]]


def test_turns_with_parts_are_read_from_a_string(read):
    asked = [{"role": "user", "parts": [{"type": "text", "content": Q}]}]
    answer = {"role": "assistant", "parts": [{"type": "text", "content": A}]}
    assert read({"input": text(asked), "output": text([answer])}) == [[Q, A]]
    [outcome] = read({"input": Q, "output": text([answer | {"finish_reason": "error"}])})
    assert outcome is FormatCause.ABORTED_REPLY


@pytest.mark.parametrize("column", ["log", "prompt", "input", "text"])
@pytest.mark.parametrize(
    "inner",
    [
        text({"request": REQUEST, "response": RESPONSE}) + "\n",
        text({"request": {"prompt": Q}}),
        text(PAIR),
        text(RESPONSE),
        text({"args": [], "kwargs": REQUEST}),
        text({"event": text(REQUEST)}),
        str({"kwargs": REQUEST}),
        text(REQUEST)[:-10],
    ],
)
def test_a_record_within_a_string_is_no_prompt(read, column, inner):
    [outcome] = read({column: inner}, prompt_column="log")
    assert outcome is FormatCause.ENCODED_RECORD


@pytest.mark.parametrize(
    "reply", [text({"output": {"message": ANSWER}}), text(RESPONSE)[:-20]], ids=["foreign", "cut"]
)
def test_a_response_within_a_string_is_no_reply(read, reply):
    [outcome] = read({"prompt": Q, "response": reply})
    assert outcome is FormatCause.ENCODED_RESPONSE
    assert read({"prompt": Q, "response": reply}, keep=False) == [[Q, ""]]


@pytest.mark.parametrize(
    ("prompt", "reply"),
    [
        (f"Why is this refused? {text(REQUEST)}", "It lacks a key."),
        (f"{text(REQUEST)} Explain this request.", "It asks for a river."),
        (text({"city": "Oslo", "days": 2}), text({"answer": "rain"})),
        ("Convert it.", text([{"from": "EUR", "value": 3}])),
        ("2026-01-31 10:00:00 ERROR disk full", "storage"),
        (LINE, "A chat request."),
        ("What is HTTP 500 called?", "Internal Server Error"),
        ("Internal Server Error", "Look at the server's log."),
        ("Find the date in: hello", "Not Found"),
        ("What does [REDACTED] mean?", "Text was removed."),
        ("Hide the name: Ann left.", "[REDACTED] left."),
        ("The opposite of shown?", "Hidden"),
        ("Hello", "Hello"),
        ("well-known", "well-known"),
        ("2026-01-31", "2026-01-31"),
        ("**Remove the vowels from this sentence**", "**Private**"),
        ("Call the tool.", '[delete_file(path="a")]'),
        ("Call the tool.", "[filter_rows]"),
        ("What does print(1 / 0) do?", "ZeroDivisionError: division by zero"),
        ("data:image/png;base64,AAAA is what?", "A data URI."),
    ],
)
def test_a_prompt_may_quote_json_a_log_or_an_error(read, prompt, reply):
    assert read({"prompt": prompt, "response": reply}) == [[prompt, reply]]
    assert read({"prompt": prompt}) == [[prompt]]


def test_the_prompt_of_a_task_may_be_json(read):
    task = text({"question": Q, "context": "Spain"})
    assert read({"input": task, "output": A}) == [[task, A]]
    for record in (PAIR, {"prompt": Q, "max_tokens": 8}, {"kwargs": REQUEST}):
        assert read({"input": text(record), "output": A})[0] is FormatCause.ENCODED_RECORD


@pytest.mark.parametrize(
    "error",
    [
        *("Internal Server Error", "Error: connection refused", "Connection error.", "$ERROR$"),
        *("[ERROR] timeout", "500 Internal Server Error: no worker", "httpx.ReadTimeout"),
        *("<Response [500]>", "<html><body><h1>502 Bad Gateway</h1></body></html>"),
        "HTTPError: 500 Server Error: Internal Server Error for url: /v1",
        text({"detail": "Internal Server Error"}),
    ],
)
def test_an_error_message_is_no_reply_also_within_a_response(read, error):
    pair = {"prompt": Q, "response": error}
    entry = {"request": REQUEST, "response": completion(error)}
    assert read(pair) == read(entry) == [FormatCause.FAILED_REQUEST]
    # Of the failed requests, only one that its reply gives away is blanked for regeneration.
    assert read(pair, keep=False) == [[Q, ""]]
    with refused(cause=FormatCause.FAILED_REQUEST, naming=[ERROR_REPLY_DETAILS]):
        Sample.from_completion(REQUEST, completion(error))


def test_an_entry_of_a_structured_log_is_no_text(read):
    assert read({"level": "info", "text": "started"})[0] is ReadCause.LOG_LINE
    assert read({"level": "B2", "text": A}) == [["", A]]


@pytest.mark.parametrize(
    "content",
    [
        f"System: Be brief.\nUser: {Q}\nIn Spain.\nAssistant: {A}\nIt is long.\nIt is wide.\n",
        f"### Instruction:\n{Q}\n\n### Response:\n{A}\n",
        f"user\n{Q}\nassistant\n{A}\n",
        f"<|im_start|>user\n{Q}<|im_end|>\n<|im_start|>assistant\n{A}<|im_end|>\n",
        "Our chats\n" + f"**You:** {Q}\nIn Spain.\n**Bot:** {A}\nIt is long.\n" * 6,
    ],
)
def test_a_transcript_is_refused_with_all_its_lines(read, content):
    assert set(read(content, "a.txt")) == {ReadCause.TRANSCRIPT_LINE}


def test_a_turn_of_a_chat_may_be_a_record_in_json(read):
    turns = [{"role": "user", "content": text(REQUEST)}, ANSWER | {"content": text(RESPONSE)}]
    assert read({"messages": turns}) == [[text(REQUEST), text(RESPONSE)]]


@pytest.mark.parametrize(
    "mark",
    [
        *("redacted-by-gateway", "[REDACTED]", "<redacted>", "REDACTED", "__REDACTED__", "***"),
        *("[FILTERED]", "<masked>", "[Scrubbed due to 'auth']", "[content omitted]"),
        *("<not logged>", "Content redacted for privacy", "[object Object]"),
    ],
)
def test_a_redaction_mark_is_neither_a_prompt_nor_a_reply(read, mark):
    hidden = {"messages": [{"role": "user", "content": mark}]}
    for record in (
        {"request": hidden, "response": RESPONSE},
        {"request": REQUEST, "response": completion(mark)},
        {"prompt": mark, "response": A},
        {"prompt": Q, "response": mark},
        {"text": mark},
    ):
        assert read(record) == [FormatCause.REDACTED]
    assert read({"prompt": Q, "response": mark}, keep=False) == [[Q, ""]]


@pytest.mark.parametrize("mark", ["<gone>", "body_withdrawn", "-"])
def test_an_unknown_mark_shows_by_standing_for_both_prompt_and_reply(read, mark):
    request = {"messages": [{"role": "user", "content": mark}]}
    assert read({"request": request, "response": completion(mark)})[0] is FormatCause.REDACTED


@pytest.mark.parametrize("content", [{"content": None}, {"content": ""}, {}])
def test_a_logged_prompt_that_was_emptied_is_refused(read, content):
    request = {"messages": [{"role": "user"} | content]}
    assert read({"request": request, "response": RESPONSE})[0] is FormatCause.NO_PROMPT


@pytest.mark.parametrize(
    "record",
    [
        {"conversation_id": 1, "role": "user", "text": Q},
        {"role": "assistant", "content": A},
        {"from": "gpt", "value": A},
        {"message_id": "m", "role": "prompter", "text": Q},
        {"speaker": "Customer", "text": Q},
        {"sender_type": "bot", "text": A},
        {"dialogue_id": 1, "speaker": "B", "text": A},
        {"session_id": 1, "turn": 2, "text": A},
        {"is_user": False, "text": A},
        {"speaker": "B", "text": A},
        {"name": "assistant", "text": A},
        ["assistant", A],
    ],
)
@pytest.mark.parametrize("column", [None, "text", "content"])
def test_a_row_with_one_turn_is_refused(read, record, column):
    [outcome] = read(record, prompt_column=column)
    assert outcome is FormatCause.ONE_TURN


def test_the_turns_of_several_conversations_are_not_joined(read):
    turns = [turn | {"chat_id": n} for n in (1, 2) for turn in (*ASKED, ANSWER)]
    assert read(turns[:2], "a.json") == [[Q, A]]
    [outcome] = read(turns, "a.json")
    assert outcome is FormatCause.MIXED_TURNS


@pytest.mark.parametrize(
    "other",
    [{"author": "A poet"}, {"role": "engineer"}, {"label": "human"}, {"conversation_id": 1}],
)
def test_a_text_may_say_whose_it_is(read, other):
    assert read({"text": A} | other) == [["", A]]


@pytest.mark.parametrize(
    "media",
    [
        {"images": [PNG]},
        {"images": ["AAAA"]},
        {"image_data": "https://example.com/1"},
        {"image": {"bytes": None, "path": "1"}},
        {"photo": "birds/1.JPG"},
        {"imageUrl": "https://example.com/1"},
        {"file_name": "1.png"},
        {"audio_path": "clips/1"},
        {"attachments": [{"id": "file-1"}]},
        {"multi_modal_data": {"image": "1"}},
        {"figure": "data:image/png;base64,AAAA"},
        {"blob": PNG},
    ],
)
def test_a_medium_is_never_dropped_wherever_it_lies(read, media):
    ollama = {"model": "m", "done": True, "done_reason": "stop", "response": A}
    for record in (
        PAIR | media,
        {"request": {"prompt": Q} | media, "response": ollama},
        {"request": REQUEST | {"extra_body": media}, "response": RESPONSE},
        {"request": REQUEST | media},
        {"input": REQUEST | media, "output": A},
        {"messages": [ASKED[0] | media, ANSWER]},
    ):
        [outcome] = read(record)
        assert outcome in MEDIA_CAUSES or has_marks(outcome[0])


@pytest.mark.parametrize("part", [{"inlineData": {"data": "A"}}, {"text": Q, "image": "1.png"}])
def test_a_medium_among_the_parts_of_a_turn(read, part):
    [outcome] = read({"contents": [{"role": "user", "parts": [part]}]})
    assert outcome in MEDIA_CAUSES


def test_an_id_is_an_image_where_the_prompt_has_a_place_for_one(read):
    record = {"question": f"<image> {Q}", "answer": A, "image": "0007"}
    assert read(record) == [ImageCause.NO_FOLDER]


@pytest.mark.parametrize(
    "other",
    [
        *({"status": value} for value in (404, "500", "failed")),
        {"status_code": 404},
        {"error": "off by one"},
        {"error": True},
        *({"image": value} for value in (False, True, 0, "FALSE", "none", "ubuntu:24.04")),
        {"images": []},
        {"images": 0, "video": "no", "audio": "stereo", "media": "print"},
        {"image_count": 2, "image_caption": "A river.", "has_image": False},
        {"file": "rivers.txt", "url": "https://example.com/rivers"},
        {"role": "user", "method": "GET", "request": "urgent"},
        {"messages": 2, "conversation": "c-1", "history": "none", "tools": "a map"},
        {"input_ids": [1, 2]},
        {"metadata": {"messages": [ANSWER]}},
    ],
)
@pytest.mark.parametrize("pair", [PAIR, {"prompt": Q, "response": A}], ids=["answer", "response"])
def test_an_ordinary_column_is_ignored_whatever_its_name(pair, other):
    [(_, row)] = split_into_conversations([("a:1", pair | other)], DataSettings())
    assert to_sample(row, DataSettings(), keep_replies=True).messages == [*ASKED, ANSWER]
    assert row == other


def stream(*events):
    return "".join(f"data: {text(event)}\n\n" for event in events)


DELTA = {"choices": [{"index": 0, "delta": {"content": A}}]}
ITEMS = [{"type": "message", **ANSWER}]
STARTED = [
    {"type": "message_start", "message": {"type": "message", **ANSWER}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": A}},
]


@pytest.mark.parametrize(
    "response",
    [
        *(completion(A, reason) for reason in ("abort", "error", "cancelled", "ERROR")),
        completion("", "abort"),
        stream(DELTA, {"choices": [{"index": 0, "delta": {}, "finish_reason": "abort"}]}),
        stream(DELTA, {"error": {"message": "The engine died."}}),
        stream(*STARTED, {"type": "error", "error": {"type": "overloaded_error"}}),
        {"object": "response", "status": "failed", "output": ITEMS},
        {"object": "response", "status": "cancelled", "output": ITEMS},
        {"text": A, "meta_info": {"finish_reason": {"type": "abort"}}},
        [{"model": "m", "done": False, "message": ANSWER}, {"error": "out of memory"}],
    ],
)
def test_an_aborted_reply_is_refused(read, response):
    with refused(cause=FormatCause.ABORTED_REPLY):
        Sample.from_completion(REQUEST, response)
    for record in ({"request": REQUEST, "response": response}, REQUEST | {"response": response}):
        assert read(record)[0] is FormatCause.ABORTED_REPLY


def test_an_aborted_reply_beside_its_reason_is_refused(read):
    assert read(PAIR | {"finish_reason": "abort"})[0] is FormatCause.ABORTED_REPLY


LOGS = {
    "vllm": "INFO 01-31 10:00:00 [logger.py:41] Received request 1: prompt: 'Why?'",
    "process": "\x1b[36m(APIServer pid=1)\x1b[0m INFO 01-31 10:00:00 [x.py:1] Started",
    "uvicorn": f'INFO:     127.0.0.1:5000 - "{LINE}" 200 OK',
    "sglang": "[2026-01-31 10:00:00 TP0] Prefill batch. #new-seq: 1, #new-token: 9",
    "python": "2026-01-31 10:00:00,123 - app - INFO - asked: Why?",
    "named": "app.server 2026-01-31 10:00:00: started",
    "dashes": "app - INFO - started",
    "root": "WARNING:root:slow request",
    "common": f'127.0.0.1 - ann [31/Jan/2026:10:00:00 +0000] "{LINE}" 200 12',
    "syslog": "Jan 31 10:00:00 host server[1]: started",
    "glog": "I0131 10:00:00.123456 1 server.cc:1] started",
    "logfmt": 'level=info msg="request served" tokens=9',
    "gin": '[GIN] 2026/01/31 - 10:00:00 | 200 | 1s | 127.0.0.1 | POST "/api/chat"',
    "compose": "server-1  | INFO started",
    "cri": f"2026-01-31T10:00:00.1Z stdout F {text(REQUEST)}",
    "llama": "srv  log_server_r: request: POST /v1/chat/completions 127.0.0.1 200",
    "request": "POST /v1/chat/completions 200 12.3 ms",
    "bracket": "[info] request served",
    "events": f"data: {text(DELTA)}",
}


@pytest.mark.parametrize("line", LOGS.values(), ids=LOGS)
def test_a_log_is_refused_with_all_its_lines(read, line):
    outcomes = read(f"Starting up\n{line}\n{line}\n", "a.txt")
    assert outcomes == [ReadCause.LOG_LINE] * 3
    assert read({"log": f"{line}\n"}, prompt_column="log") == outcomes[:1]
    assert read({"text": line}) == outcomes[:1]
    assert read(line, "a.log") == outcomes[:1]


@pytest.mark.parametrize(
    "lines",
    [
        [Q, "Define these terms: model, prompt, response, token", "Why?"],
        ["Define input, output, context", "Name red, green, blue", "Mix oil, salt, water"],
        ["Compare text, image, audio.", Q],
        [Q, "prompt, response", "Why?", "How?"],
        ["Sort: question; answer; text", "One; two; three"],
        [Q, "Align these:\tinput\toutput", "Why?"],
        [Q, "input\toutput", "Why?", "How?"],
        ['"To be", who said it?', 'Say "hi', '"Quoted whole"'],
        ["cat a | grep prompt | sort", "ls | wc | less"],
        ["Hello, world", "Thanks, friend"],
        [LOGS["vllm"] + " What does this mean?", Q, "Why?"],
        [f"Explain: {line}" for line in LOGS.values()],
        ["ERROR: disk full, what now?", "WARNING: low memory, should I worry?"],
        ["Convert 10:00:00 UTC to Tokyo time.", "Is 23:59:60 a valid time?"],
        [text({"city": "Oslo"}), Q, "Why?"],
        [f"{text(REQUEST)} Is this valid?", f"Fix {text(PAIR)}"],
        ["[1, 2, 3]", "Sum the list."],
        ["Q: Why?", "Q: How?"],
        ["max_tokens: what does it do?", "top_p: what is it?"],
    ],
)
def test_a_file_of_prompts_stays_one(read, lines):
    assert read("\n".join(lines), "a.txt") == [[line] for line in lines]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"User: {Q}\nAssistant: {A}\n", ReadCause.TRANSCRIPT_LINE),
        (f"Request: {text(REQUEST)}\nResponse: {text(RESPONSE)}\n", ReadCause.TRANSCRIPT_LINE),
        (f"role\tcontent\nuser\t{Q}\nassistant\t{A}\n", FormatCause.ONE_TURN),
        (f"chat_id,role,text\n1,user,{Q}\n1,assistant,{A}\n", FormatCause.ONE_TURN),
        (f"{Q}\t{A}\nWhy?\tSo.\n", ReadCause.TABLE_WITHOUT_HEADER),
        (f"ask,tell\n{Q},{A}\nWhy?,So.\n", FormatCause.UNKNOWN_SHAPE),
        ('{"level": "info", "msg": "up"}\n{"log": "down"}\n', FormatCause.UNKNOWN_SHAPE),
    ],
)
def test_a_text_file_that_holds_no_prompts_is_refused(read, content, cause):
    assert read(content, "a.txt") == [cause] * 2


def test_indented_json_in_a_text_file_is_not_read_as_lines(read):
    with refused(cause=FileCause.NOT_JSON_LINES, naming=["a.txt", ".json"]):
        read(text([PAIR], indent=2), "a.txt")


@pytest.mark.parametrize("mark", [",", ";", "\t", "|", ", "])
def test_a_table_in_a_text_file_is_read(read, mark):
    rows = [["id", "Question", "Answer"], ["1", Q, A]]
    table = "".join(mark.join(row) + "\n" for row in rows)
    assert read(table, "a.txt") == read(f"Rivers of Spain\n\n{table}", "a.txt") == [[Q, A]]
