"""Every field that holds conversation is used, or its record is counted under a true cause."""

import json

import pytest

from asyncdflash.data.chat.causes import ChatCause
from asyncdflash.data.formats.causes import FormatCause, ImageCause
from tests.data.kit import configure, dumped, load, stock, talk, target, write
from tests.formats.test_sources import PAIRS, expected, saved
from tests.refusals import refused
from tests.regenerate.test_replies import Scribe, alone

Q, A = "Name a river.", "The Ebro."
BRIEF = {"role": "system", "content": "Be brief."}
REFERENCE_TOKENS = {}


def completion(text):
    return {"object": "chat.completion", "choices": [{"message": talk("", text)[1]}]}


def output(text):
    parts = [{"type": "output_text", "text": text}]
    return [{"type": "reasoning", "summary": []}, {"type": "message", **talk("", parts)[1]}]


def anthropic(text):
    return {"type": "message", **talk("", [{"type": "text", "text": text}])[1]}


def anthropic_stream(text):
    deltas = [{"type": "content_block_delta", "index": 0, "delta": {"text": x}} for x in text]
    events = [
        {"type": "message_start", "message": anthropic("")},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *deltas,
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
    ]
    return "".join(f"event: {x['type']}\ndata: {json.dumps(x)}\n\n" for x in events)


def same(folder, record, other, **data):
    """Tell whether two records give the same tokens. Many tests share their `other`."""

    def tokens(name, content):
        return dumped(folder, write(folder / name, [content]), replies="keep", **data)

    key = json.dumps([other, data], default=str)
    if key not in REFERENCE_TOKENS:
        REFERENCE_TOKENS[key] = tokens("b.jsonl", other)
    return tokens("a.jsonl", record) == REFERENCE_TOKENS[key]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": talk(Q), "response": A},
        {"messages": talk(Q), "response": completion(A)},
        {"messages": talk(Q), **completion(A)},
        {"messages": talk(Q, A), "prompt": Q},
        {"prompt": Q, "response": completion(A)},
        {"prompt": Q, "response": json.dumps(completion(A))},
        {"prompt": Q, "instruction": Q, "response": {"text": A}},
        {"input": {"messages": talk(Q)}, "output": talk(Q, A)[1]},
        {"input": Q, "output": output(A)},
        {"text": Q, "response": A},
        {"request": json.dumps({"input": Q}), "response": json.dumps(anthropic(A))},
        {"request": {"messages": talk(Q)}, "response": anthropic_stream(A)},
        {
            "request": {"messages": talk(Q)},
            "response": {"done": True, "done_reason": "stop", "message": talk(Q, A)[1]},
        },
        {"chosen": talk(Q, A), "rejected": talk(Q, "No.")},
        {"prompt": Q, "chosen": talk(Q, A), "rejected": talk(Q, "No.")},
        {"prompt": Q, "chosen": A, "rejected": "No."},
        {"chosen": f"\n\nHuman: {Q}\n\nAssistant: {A}"},
        {"messages": talk(*([{"type": "text", "value": x}] for x in (Q, A))), "images": []},
        {"contents": [{"role": x, "parts": [{"text": y}]} for x, y in [("user", Q), ("model", A)]]},
        {"prompt": f"<|im_start|>user\n{Q}<|im_end|>\n<|im_start|>assistant\n", "completion": A},
        {"prompt": f"<|im_start|>user\n{Q}<|im_end|>\n", "completion": f"{A}<|im_end|>\n"},
        {"text": f"<|im_start|>user\n{Q}<|im_end|>\n<|im_start|>assistant\n{A}<|im_end|>\n"},
        [Q, A],
    ],
)
def test_one_pair_in_many_shapes(tmp_path, record):
    path = write(tmp_path / "a.jsonl", [record])
    assert dumped(tmp_path, path, replies="keep") == [*expected([(Q, A)])]


@pytest.mark.parametrize(
    "record",
    [
        {"system": [{"type": "text", "text": "Be brief."}], "messages": talk(Q, A)},
        {"system": "Be brief.", "messages": [BRIEF, *talk(Q, A)]},
        {"system": "Be brief.", "chosen": talk(Q, A)},
        {"instruction": "Be brief.", "messages": talk(Q, A)},
        {"messages": [BRIEF], "question": Q, "answer": A},
        {"request": {"system": "Be brief.", "messages": talk(Q)}, "response": anthropic(A)},
        {"request": {"instructions": "Be brief.", "input": Q}, "response": {"output": output(A)}},
    ],
)
def test_a_system_prompt_in_many_places(tmp_path, record):
    assert same(tmp_path, record, {"messages": [BRIEF, *talk(Q, A)]})


def test_tools_and_thinking_agree_between_the_apis(tmp_path):
    schema = {"name": "tide", "description": "High water."}
    call = {"id": "c", "function": {"name": "tide", "arguments": '{"port": "Brest"}'}}
    turns = [*talk(Q, None), {"role": "tool", "content": "6", "tool_call_id": "c"}, talk(Q, A)[1]]
    turns[1] |= {"reasoning_content": "Look.", "tool_calls": [call]}
    openai = {
        "messages": turns,
        "tools": [{"type": "function", "function": schema | {"parameters": {}}}],
    }
    used = {"type": "tool_use", "id": "c", "name": "tide", "input": {"port": "Brest"}}
    result = [{"type": "tool_result", "tool_use_id": "c", "content": "6"}]
    blocks = talk(Q, [{"type": "thinking", "thinking": "Look."}, used], result, A)
    items = [
        *talk(Q),
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Look."}]},
        {"type": "function_call", "call_id": "c", **call["function"]},
        {"type": "function_call_output", "call_id": "c", "output": "6"},
    ]
    template = {"chat_template": saved(tmp_path, "t.jinja", stock("qwen3"))}
    claude = {"messages": blocks, "tools": [schema | {"input_schema": {}}]}
    flat = [{"type": "function", **schema, "parameters": {}}]
    assert same(tmp_path, claude, openai, **template)
    assert same(tmp_path, {"input": items, "tools": flat, "output": A}, openai, **template)


@pytest.mark.parametrize(
    "table",
    [
        [[q, a] for q, a in PAIRS],
        [talk(q, a) for q, a in PAIRS],
        {"version": 2, "examples": [{"prompt": q, "response": a} for q, a in PAIRS]},
        {"questions": [{"question": q, "answer": a} for q, a in PAIRS]},
        {"prompts": [q for q, _ in PAIRS], "responses": [a for _, a in PAIRS]},
        {"prompt": [q for q, _ in PAIRS], "response": [a for _, a in PAIRS]},
        {"messages": [talk(q, a) for q, a in PAIRS]},
        {x: dict(enumerate(pair[i] for pair in PAIRS)) for i, x in enumerate(["query", "answer"])},
        {n: {"prompt": q, "response": a} for n, (q, a) in enumerate(PAIRS)},
        {"columns": ["prompt", "response"], "data": PAIRS},
    ],
)
def test_a_whole_table_in_one_value(tmp_path, table):
    assert dumped(tmp_path, saved(tmp_path, "a.json", json.dumps(table))) == [*expected(PAIRS)]


def test_lists_one_after_another_are_records(tmp_path):
    for records in (PAIRS, [talk(*pair) for pair in PAIRS]):
        assert dumped(tmp_path, write(tmp_path / "a.json", records)) == [*expected(PAIRS)]


def test_a_list_of_prompts_is_several_prompts(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"prompts": ["One?", "Two?"]}, {"prompt": ["A?", "B?"]}])
    assert dumped(tmp_path, path) == [*expected((q, "") for q in ["One?", "Two?", "A?", "B?"])]


def test_each_choice_of_a_response_is_a_sample(tmp_path):
    choices = [{"index": i, "text": x, "finish_reason": "length"} for i, x in enumerate("WXYZ")]
    record = {"request": {"prompt": ["a", "b"], "n": 2}, "response": {"choices": choices}}
    for choice in choices:
        choice["text"] *= 2
    samples = dumped(tmp_path, write(tmp_path / "a.jsonl", [record]))
    texts = [target()[0].decode(sample["input_ids"]) for sample in samples]
    assert texts == ["aWW", "aXX", "bYY", "bZZ"]
    assert [sample["loss_mask"] for sample in samples] == [[0, 1, 1]] * 4


def test_a_batchs_files_are_joined_by_custom_id(tmp_path):
    asked = [{"custom_id": n, "body": {"messages": talk(q)}} for n, (q, _) in enumerate(PAIRS)]
    answered = [
        {"custom_id": n, "response": {"status_code": 200, "body": completion(a)}, "error": None}
        for n, (_, a) in enumerate(PAIRS)
    ]
    requests, results = (
        write(tmp_path / "in.jsonl", asked),
        write(tmp_path / "out.jsonl", answered[::-1]),
    )
    assert dumped(tmp_path, results, requests) == [*expected(PAIRS)]
    assert dumped(tmp_path, requests) == [*expected((q, "") for q, _ in PAIRS)]
    with refused(naming=[FormatCause.BATCH_OUTPUT_WITHOUT_INPUT]):
        dumped(tmp_path, results)
    with refused(naming=[FormatCause.REPEATED_CUSTOM_ID]):
        dumped(tmp_path, results, requests, write(tmp_path / "in2.jsonl", asked))


def test_every_part_of_a_prompt_is_used(tmp_path):
    record = {"question": Q, "instruction": "Be a guide.", "context": "Spain.", "answer": A}
    assert same(tmp_path, record, [f"Be a guide.\n\n{Q}\n\nSpain.", A])
    history = {"history": talk("Hi", "Hello."), "query": Q, "response": A}
    assert same(tmp_path, history, talk("Hi", "Hello.", Q, A))


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": talk(Q, A), "images": ["bird.jpg"]}, ImageCause.TEXT_ONLY_TARGET),
        ({"prompt": Q, "response": {"score": 3}}, FormatCause.NOT_WORDS),
        ({"messages": talk(Q, {"river": "Ebro"})}, FormatCause.NOT_WORDS),
        ({"prompt": Q, "response": [A, "The Po."]}, FormatCause.SEVERAL_REPLIES),
        ({"prompt": [Q, "And?"], "response": A}, FormatCause.SEVERAL_PROMPTS),
        (
            {"messages": talk(Q, A), "question": "Why?"},
            f"{FormatCause.PROMPT_OUTSIDE_CHAT}: 'question'",
        ),
        ({"text": "<s>[INST] Hi [/INST] Hello.</s>"}, ChatCause.OTHER_TEMPLATE),
        ({"prompt": "<start_of_turn>user\nHi", "response": A}, ChatCause.OTHER_TEMPLATE),
        ({"prompt": Q, "response": {"error": {"code": 500}}}, FormatCause.FAILED_REQUEST),
        (completion(A), FormatCause.RESPONSE_WITHOUT_REQUEST),
        (
            {"request": {"input": Q, "previous_response_id": "r"}, "response": output(A)},
            FormatCause.EARLIER_TURNS_MISSING,
        ),
        (0, FormatCause.NOT_A_RECORD),
    ],
)
def test_the_cause_is_the_true_one(tmp_path, record, cause):
    with refused(naming=[cause, "a.jsonl:1"]):
        dumped(tmp_path, write(tmp_path / "a.jsonl", [record]), replies="keep")


def test_a_reply_that_is_json_text_stays_text(tmp_path):
    replies = [
        '{"error": "none"}',
        '{"choices": [{"index": 0, "text": "a"}]}',
        '[{"role": "cook"}]',
    ]
    pairs = [(Q, reply) for reply in replies]
    assert dumped(tmp_path, write(tmp_path / "a.jsonl", pairs)) == [*expected(pairs)]


def test_a_reply_that_will_be_replaced_may_be_anything(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"question": Q, "answer": {"aliases": [A]}}])
    assert dumped(tmp_path, path) == [*expected([(Q, "")])]


def test_an_unknown_role_is_named_and_can_be_mapped(tmp_path):
    turns = [{"from": "human", "value": Q}, {"from": "Kite-7B", "value": A}]
    path = write(tmp_path / "a.jsonl", [{"conversations": turns}])
    with refused(naming=[FormatCause.UNKNOWN_ROLE, "'kite-7b'", "data.roles"]):
        dumped(tmp_path, path)
    assert dumped(tmp_path, path, roles="Kite-7B=assistant") == [*expected([(Q, A)])]


def test_ignored_keys_are_listed(tmp_path):
    record = {"id": 1, "prompt": Q, "chosen": A, "rejected": "No.", "reasoning": "Hm.", "note": ""}
    path = write(tmp_path / "a.jsonl", [record])
    census = load(configure(tmp_path, path, data={"replies": "keep"})).census
    assert census.ignored_keys == ("id", "rejected", "reasoning_content")


@pytest.mark.anyio
async def test_only_the_replies_of_a_templated_text_are_regenerated(tmp_path):
    form = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>"
    record = {"text": "\n".join(form.format(q, "Old.") for q in ("One?", "Two?"))}
    [text] = await alone(tmp_path, record, Scribe(form="New."))
    new = form.replace("{}<|im_end|>", "@", 2).replace("@", "{}<|im_end|>", 1)
    assert text == "\n".join(new.format(q) for q in ("One?", "Two?")).replace(
        "@", "«New.<|im_end|>»"
    )


@pytest.mark.anyio
async def test_regeneration_honours_a_weight_of_zero_and_a_continued_turn(tmp_path):
    turns = talk("One?", "Old.", "Two?")
    turns[1]["weight"] = 0
    [text] = await alone(tmp_path, {"messages": turns}, Scribe())
    assert (text.count("«"), "Old." in text) == (1, True)
    record = {"messages": talk("One?", "So:"), "continue_final_message": True}
    [text] = await alone(tmp_path, record, Scribe())
    assert "assistant\nSo:«Word" in text


def test_a_target_without_a_template_takes_pairs_and_prompts_but_no_chats(tmp_path):
    def example(record):
        path = write(tmp_path / "a.jsonl", [record])
        return load(configure(tmp_path, path), template=None).example()

    for record in ({"prompt": Q, "response": A}, {"messages": talk(Q)}):
        assert Q in example(record)[0][0]
    log = {"request": {"messages": talk(Q)}, "response": completion(A)}
    for record in ({"messages": talk(Q, A)}, {"input": talk(Q), "output": A}, log):
        with refused(naming=[ChatCause.NO_TEMPLATE, "data.chat_template"]):
            example(record)
