"""What a model wrote, split into a response as servers do, is trained as it was or is counted."""

import re
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import pytest

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.causes import ChatCause
from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.data.formats.sample import Sample
from asyncdflash.errors import InputError
from tests.data.kit import CHATML, chat, runs, stock, talk, target
from tests.refusals import refused

LINES, TIGHT = ("<think>\n", "\n</think>\n\n"), ("<think>", "</think>")
# By the start of a template's name: what its model writes before and after its reasoning, and
# after its answer. The first that fits counts.
FAMILIES = {
    r"deepseekv3_v[34]|qwen3_(coder|vl|instruct_2507$)|lfm2(_v2)?$": None,
    r"deepseekv3_v[56]|deepseekv4": (*TIGHT, "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    r"deepseek": (*LINES, "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    r"gemma4|diffusion_gemma": ("<|channel>thought\n", "\n<channel|>", "<turn|>"),
    r"glm4moe": ("\n<think>", "</think>\n", "<|user|>"),
    r"glm": (*TIGHT, "<|user|>"),
    r"gptoss": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        "<|return|>",
    ),
    r"inkling": (
        "<|content_thinking|>",
        "<|end_message|><|message_model|><|content_text|>",
        "<|end_message|><|content_model_end_sampling|>",
    ),
    r"laguna(_v2)?$": ("<think>\n", "\n</think>\n", "\n</assistant>"),
    r"laguna": (*TIGHT, "</assistant>"),
    r"lfm2": (*TIGHT, "<|im_end|>"),
    r"mistral_(large_4|medium_3_5)": ("[THINK]", "[/THINK]", "</s>"),
    r"muse": (" to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>", "<|eot|>"),
    r"nemotron_3_(nano|super)": ("<think>\n", "\n</think>\n", "<|im_end|>"),
    r"nemotron": ("<think>\n", "</think>", "<|im_end|>"),
    r"olmo3_think": ("<think>", "\n</think>\n\n", "</s>"),
    r"phi4_mini_reasoning": (*LINES, "<|end|>"),
    r"qwen3": (*LINES, "<|im_end|>"),
}
# Their templates do not show the white space, or not even the tags, so a log has to.
UNSHOWN = r"deepseek.*_v[256]|gemma4_v[26]$|lfm2_v3|olmo3|phi4"
THINK = {"enable_thinking": True, "thinking": True}
THOUGHT, ANSWER = "Twelve tens are 120.\n\nThen add 24.", "It is 144.\nThat is a gross."


def family(name):
    return next((form for start, form in FAMILIES.items() if re.match(start, name)), None)


def shipped():
    trl = find_spec("trl")
    files = Path(trl.origin).parent.glob("chat_templates/*.jinja") if trl else ()
    return sorted(file.stem for file in files if "_training" not in file.stem)


def logged(encoder, asked, message, reason="stop", request=(), **response):
    choice = {"message": message, "finish_reason": reason, **response.pop("choice", {})}
    request = {"messages": asked, **dict(request)}
    return encoder.tokens(Sample.from_completion(request, {"choices": [choice], **response}))


def shown(encoder, *arguments, **options):
    [tokens] = logged(encoder, *arguments, **options)
    return runs(encoder, tokens)


@pytest.mark.parametrize("name", [name for name in shipped() if family(name)])
def test_the_trained_tokens_are_the_written_ones_or_the_record_is_counted(name):
    opener, closer, tail = family(name)
    words, end = re.fullmatch(r"(.*?)(<[^<]+)", tail, re.DOTALL).groups()
    settings = Settings(target={"model": name}, data={"template_args": THINK})
    encoder = ChatEncoder(settings, *target(stock(name), ("</s>", end)))
    tokenizer, asked = encoder.tokenizer, talk("Hello.", "Hi.", "What is 12 times 12?")
    text = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False, **THINK)
    prompt = tokenizer.encode(text)
    prefilled = next((x for x in (opener, opener.rstrip()) if text.endswith(x)), "")
    start = opener.removeprefix(prefilled)
    bare_start = start[len(start.rstrip()) :] if "<think>" in opener else ""
    before, after = re.fullmatch(r"(\s*).*?(\s*)", closer, re.DOTALL).groups()

    for thought, answer in [(THOUGHT, ANSWER), (THOUGHT, ANSWER[:8]), (THOUGHT[:11], None)]:
        whole = answer == ANSWER
        raw = start + thought + (closer + answer if answer else "")
        written = tokenizer.encode(raw + (words + end) * whole)
        kept = bare_start + thought + before * bool(answer), answer and after + answer
        messages = {
            "with no parser": {"content": raw},
            "stripping nothing": {"reasoning": kept[0], "content": kept[1]},
            "stripping the starts": {"reasoning_content": kept[0].lstrip(), "content": answer},
            "stripping all": {"reasoning_content": thought, "content": answer},
        }
        extras = {
            "nothing": {},
            "usage": {"usage": {"completion_tokens": len(written)}},
            "ids": {"choice": {"token_ids": written}},
        }
        for server, extra in product(messages, extras):
            reason = "stop" if whole else "length"
            try:
                (tokens,) = logged(encoder, asked, messages[server], reason, **extras[extra])
                ids, mask = tokens.ids, tokens.mask
            except InputError as error:
                assert re.match(UNSHOWN, name), (server, extra, error)
                assert extra != "ids" and server != "with no parser", error
                continue
            assert encoder.decode(ids[mask].tolist()) == encoder.decode(written), (server, extra)
            assert (ids[~mask].tolist(), ids[mask].tolist()) == (prompt, written)


def test_no_reasoning_template_is_left_out_above():
    left_out = [name for name in shipped() if not family(name)]
    assert not [name for name in left_out if re.search("</think>|reasoning_content", stock(name))]


@pytest.mark.parametrize(
    ("name", "message", "options", "cause"),
    [
        ("deepseek_r1_distill", {"content": "Yes."}, {}, ChatCause.REASONING_MISSING),
        (
            "qwen3_5_nothink",
            {"content": "Yes.", "reasoning": "Hm."},
            {},
            ChatCause.REASONING_HAS_NO_PLACE,
        ),
        ("qwen2_5", {"content": "Yes.", "reasoning": "Hm."}, {}, ChatCause.REASONING_HAS_NO_PLACE),
        ("qwen3", {"reasoning": "Hm."}, {}, ChatCause.ONLY_REASONING),
        (
            "qwen3",
            {"content": "Yes."},
            {"usage": {"completion_tokens": 900}},
            ChatCause.UNLOGGED_TOKENS,
        ),
        ("qwen2_5", {"content": "It is <|im_end|> here."}, {}, ChatCause.QUOTES_END_TOKEN),
        (
            "smollm2",
            {"content": "So:", "function_call": {"name": "tide"}},
            {},
            ChatCause.TOOL_CALLS_DROPPED,
        ),
        (
            "qwen2_5",
            {"content": "Yes it is."},
            {"choice": {"token_ids": [7, 8]}},
            ChatCause.OTHER_TOKENIZER,
        ),
        (
            "qwen2_5",
            {"content": "Yes."},
            {"request": {"chat_template": "x"}},
            FormatCause.TEMPLATE_OVERRIDDEN,
        ),
    ],
)
def test_what_cannot_be_rebuilt_is_counted(name, message, options, cause):
    with refused(cause=cause):
        logged(chat(stock(name)), talk("Is it?"), message, **options)


@pytest.mark.parametrize(
    "place",
    [
        lambda ids: {"choice": {"token_ids": ids}},
        lambda ids: {"choice": {"response_token_ids": ids[:-1]}},
        lambda ids: {"__verbose": {"tokens": ids}},
    ],
)
def test_a_logs_ids_are_used_as_they_are(place):
    encoder = chat()
    spelt = encoder.tokenizer.convert_tokens_to_ids([*"there", "<|im_end|>"])
    prompt = encoder.tokenizer.encode("Today is Monday. Where?")
    response = place(spelt) | {"prompt_token_ids": prompt}
    (tokens,) = logged(encoder, talk("Where?"), {"content": "there"}, **response)
    ids, mask = tokens.ids, tokens.mask
    assert (ids[~mask].tolist(), ids[mask].tolist()) == (prompt, spelt)
    assert len(encoder.tokenizer.encode("there")) < 5


@pytest.mark.parametrize("name", ["qwen3", "llama3", "deepseek_r1_distill", "gptoss", "gemma4"])
def test_of_a_continued_turn_only_the_response_is_trained(name):
    encoder, request = chat(stock(name)), {"continue_final_message": True}
    text = shown(encoder, talk("A cat?", '{"legs":'), {"content": " 4}"}, request=request)
    assert re.search(r'\{"legs":« 4\}<[^<]+>»$', text)
    assert text.count("legs") == 1


def test_empty_reasoning_is_believed_if_the_servers_count_bears_it_out():
    encoder, written = chat(stock("qwen3_5_think")), "\n</think>\n\nYes.<|im_end|>"
    usage = {"completion_tokens": len(encoder.tokenizer.encode(written))}
    assert shown(encoder, talk("Is it?"), {"content": "Yes."}, usage=usage).endswith(f"«{written}»")


@pytest.mark.parametrize("raw", ["<|channel|>anal", "<|channel|>commentary<|message|>So"])
def test_a_reply_that_no_parser_has_touched_gets_no_second_channel(raw):
    text = shown(chat(stock("gptoss")), talk("Hi"), {"content": raw}, "length")
    assert text.endswith(f"<|start|>assistant«{raw}»")


def test_a_reply_is_not_trimmed_as_history_is():
    assert "«  Yes.\n<|eot_id|>»" in shown(
        chat(stock("llama3")), talk("?"), {"content": "  Yes.\n"}
    )


def test_neither_a_stop_string_nor_the_limit_is_an_end_token():
    said, asked = {"content": "One, two"}, talk("Count.")
    assert shown(chat(), asked, said, choice={"stop_reason": ","}).endswith("two»")
    assert shown(chat(), asked, said, request={"stop": [","]}).endswith("two»")
    limit = {"request": {"max_output_tokens": 8}, "usage": {"output_tokens": 8}}
    assert shown(chat(), asked, said, **limit).endswith("two»")
    ended = shown(chat(), asked, said, request={"stop": [","]}, choice={"stop_reason": None})
    assert ended.endswith("two<|im_end|>»")


@pytest.mark.parametrize(
    ("name", "before"),
    [
        ("qwen3", "«<think>\nLook.\n</think>\n\n<tool_call>\n"),
        ("qwen3_5_think", "<think>\n«Look.\n</think>\n\n<tool_call>\n"),
        ("gptoss", "«<|channel|>analysis<|message|>Look.<|end|><|start|>assistant to=functions."),
        ("gemma4", "«<|channel>thought\nLook.\n<channel|><|tool_call>call:"),
        ("deepseekv3", "<think>\n«Look.\n</think>\n\n<\uff5ctool\u2581calls\u2581begin"),
    ],
)
def test_reasoning_leads_to_a_call(name, before):
    call = {"function": {"name": "tide", "arguments": '"{\\"port\\": \\"Brest\\"}"'}}
    text = shown(chat(stock(name)), talk("Tide?"), {"reasoning": "Look.", "tool_calls": [call]})
    assert re.search(rf"{re.escape(before)}.*tide.*port.*Brest.*>»$", text, re.DOTALL)
    assert "\\" not in text.partition("«")[2]


def test_the_requests_effort_reaches_the_prompt():
    request = {"reasoning_effort": "high"}
    text = shown(chat(stock("gptoss")), talk("Hi"), {"content": "Hello."}, request=request)
    assert "Reasoning: high" in text


def test_a_turn_of_weight_zero_is_context():
    turns = talk("Peru?", "Quito.", "No.", "Lima.")
    turns[1]["weight"], turns[3]["weight"] = 0, 1
    [tokens] = chat().tokens(Sample.from_messages(turns))
    assert re.fullmatch(r"[^«]*Quito[^«]*«Lima\.<\|im_end\|>»", runs(chat(), tokens))


def test_every_instruction_reaches_the_prompt_or_the_record_is_counted():
    orders = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "Rhyme."},
    ]
    for template in (stock("gptoss"), CHATML):
        [tokens] = chat(template).tokens(Sample.from_messages(orders + talk("Hi", "Bye.")))
        assert re.search(r"Be brief\..*Rhyme\.", runs(chat(template), tokens), re.DOTALL)
    late = [*talk("Hi", "Bye."), orders[0], *talk("Why?", "I fly.")]
    with refused(cause=ChatCause.SYSTEM_PROMPT_DROPPED):
        chat(stock("gptoss")).tokens(Sample.from_messages(late))


def test_tools_that_a_dataset_has_rendered_are_not_rendered_again():
    tools = '[{"name": "tide", "description": "High water."}]'
    turns = [("system", f"<tools>{tools}</tools>"), ("human", "Tide?"), ("gpt", "<tool_call>")]
    turns += [("tool", "<tool_response>\nsix\n</tool_response>"), ("gpt", "At six.")]
    encoder = chat(stock("qwen3"))
    sample = Sample.from_messages([{"from": who, "value": x} for who, x in turns], tools)
    text = runs(encoder, encoder.tokens(sample)[-1])
    assert (text.count("High water."), text.count("<tool_response>")) == (1, 1)
