import numpy as np
import pytest

from asyncdflash.data.formats.causes import FormatCause, ImageCause
from asyncdflash.data.formats.sample import Sample
from tests.refusals import refused

ASKED = {"messages": [{"role": "user", "content": "Weather in Oslo?"}]}


def streamed(*deltas, reason="stop"):
    chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    end = {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}
    return [*chunks, end, {"choices": [], "usage": {}}]


def test_streamed_chunks_equal_the_whole_reply():
    call = {"id": "a", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    message = {"role": "assistant", "reasoning": "Look it up.", "tool_calls": [call]}
    chunks = streamed(
        {"role": "assistant", "reasoning": "Look "},
        {"reasoning": "it up."},
        {"tool_calls": [{"index": 0, "id": "a", "function": {"name": "weather"}}]},
        {"tool_calls": [{"index": 0, "function": {"arguments": '{"city": '}}]},
        {"tool_calls": [{"index": 0, "function": {"arguments": '"Oslo"}'}}]},
    )
    whole = Sample.from_completion(ASKED, {"choices": [{"message": message}]})
    assert Sample.from_completion(ASKED, chunks) == whole
    assert whole.messages[-1]["tool_calls"][0]["function"]["arguments"] == {"city": "Oslo"}
    assert whole.messages[-1]["reasoning_content"] == "Look it up."


def test_a_stream_may_be_logged_as_it_came_over_the_wire():
    wire = 'data: {"choices": [{"delta": {"content": "Rain."}, "finish_reason": "stop"}]}\r\n\r\n'
    sample = Sample.from_completion(ASKED, wire + "data: [DONE]\n")
    assert sample == Sample.from_completion(ASKED, streamed({"content": "Rain."}))


def test_only_the_first_choice_is_taken():
    other = {"choices": [{"index": 1, "delta": {"content": "Sun."}}]}
    sample = Sample.from_completion(ASKED, [other, *streamed({"content": "Rain."})])
    assert sample.messages[-1]["content"] == "Rain."


@pytest.mark.parametrize(("reason", "finished"), [("stop", True), ("length", False), (None, False)])
def test_a_reply_that_was_cut_off_is_not_finished(reason, finished):
    chunks = streamed({"content": "Rain"}, reason=reason)
    assert Sample.from_completion(ASKED, chunks).finished is finished


def test_the_openai_clients_objects_are_accepted():
    chat = pytest.importorskip("openai.types.chat")
    choice = {"index": 0, "message": {"role": "assistant", "content": "Rain."}}
    response = chat.ChatCompletion.construct(choices=[choice])
    expected = Sample.from_completion(ASKED, {"choices": [choice]})
    assert Sample.from_completion(ASKED, response) == expected


def test_template_arguments_come_from_the_request():
    extra = {"chat_template_kwargs": {"enable_thinking": False}}
    request = ASKED | {"reasoning_effort": "low", "extra_body": extra}
    sample = Sample.from_completion(request, streamed({"content": "Rain."}))
    assert sample.template_args == {"reasoning_effort": "low", "enable_thinking": False}


def test_later_changes_by_the_caller_do_not_reach_a_sample():
    messages, tools = [{"role": "developer", "content": "Be brief."}, *ASKED["messages"]], [{}]
    sample = Sample.from_messages(messages, tools)
    messages[0]["content"] = tools[0]["name"] = "changed"
    assert sample.messages[0] == {"role": "system", "content": "Be brief."}
    assert sample.tools == [{"type": "function", "function": {}}]


def test_tokens_may_be_arrays():
    sample = Sample.from_tokens(np.array([5, 6, 7]), np.array([False, True, True]))
    assert sample.tokens == [([5, 6, 7], [0, 1, 1])]


@pytest.mark.parametrize(
    ("make", "arguments", "cause"),
    [
        (Sample.from_tokens, ([1, 2], [1]), FormatCause.MASK_LENGTH),
        (Sample.from_tokens, ([1.5], [1]), FormatCause.MALFORMED_TOKENS),
        (Sample.from_tokens, ([1], [-100]), FormatCause.MALFORMED_TOKENS),
        (Sample.from_messages, ([],), FormatCause.NO_PROMPT),
        (Sample.from_messages, ("hello",), FormatCause.MALFORMED_MESSAGES),
        (Sample.from_messages, ([{"role": "narrator", "content": "x"}],), FormatCause.UNKNOWN_ROLE),
        (
            Sample.from_messages,
            ([{"role": "user", "content": [{"image_url": "x"}]}],),
            ImageCause.NO_FOLDER,
        ),
        (Sample.from_completion, (ASKED, {"error": {"code": 500}}), FormatCause.FAILED_REQUEST),
        (Sample.from_messages, ([{"role": "user", "content": {"a": 1}}],), FormatCause.NOT_WORDS),
        (Sample.from_completion, (ASKED, None), FormatCause.FAILED_REQUEST),
        (Sample.from_completion, (ASKED, streamed({"content": ""})), FormatCause.EMPTY_REPLY),
        (Sample.from_completion, ({}, streamed({"content": "x"})), FormatCause.MALFORMED_REQUEST),
    ],
)
def test_bad_input_names_its_cause(make, arguments, cause):
    with refused(cause=cause):
        make(*arguments)
