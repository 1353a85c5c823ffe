import numpy as np
import pytest
from transformers import AutoTokenizer

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.causes import ChatCause
from asyncdflash.data.chat.encoder import ChatEncoder, Vocabulary
from asyncdflash.data.formats.sample import Sample
from tests.data.kit import CHATML, chat, runs, stock, talk, target
from tests.refusals import refused

PLAIN = talk("Name a river.", "The Rhine.", "Another?", "The Volga.")
THINKING = [
    turn | ({"reasoning_content": f"Think {i}.", "thinking": f"Think {i}."} if i % 2 else {})
    for i, turn in enumerate(PLAIN)
]
FUNCTION = {"name": "depth", "description": "In metres.", "parameters": {"type": "object"}}
FUNCTION["parameters"]["properties"] = {"river": {"type": "string", "description": "Its name."}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"id": "a1b2c3d4e", "type": "function"}
CALL["function"] = {"name": "depth", "arguments": {"river": "Rhine"}}
CALLING = [
    {"role": "user", "content": "How deep is the Rhine?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "6", "tool_call_id": "a1b2c3d4e"},
    {"role": "assistant", "content": "Six metres."},
]
CHATS = [(PLAIN[:2], None), (PLAIN, None), (THINKING[:2], None), (THINKING, None)]
WITH_TOOLS = [
    *("qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507", "qwen3_coder"),
    *("qwen3_5_think", "qwen3_5_nothink", "llama3_1", "llama3_2", "gemma4", "gptoss"),
    *("deepseekv4_1_flash", "mistral_medium_3_5", "nemotron_3_nano", "glm4moe", "olmo3_instruct"),
]
WITHOUT_TOOLS = [
    *("llama3", "gemma", "gemma3", "deepseekv3", "deepseekv3_v2", "deepseek_r1_distill"),
    *("phi3", "phi4", "mistral", "smollm2", "cohere"),
]
OWN_ENDS = {"phi3": ("</s>", "<|end|>"), "glm4moe": ("</s>", "<|user|>", "<|observation|>")}


def cases(name):
    """The stock template's Chat, and each conversation that it supports with its samples."""
    worn = target(stock(name), OWN_ENDS[name]) if name in OWN_ENDS else target(stock(name))
    encoder = ChatEncoder(Settings(target={"model": name}), *worn)
    for messages, tools in CHATS + [(CALLING, TOOLS)] * (name in WITH_TOOLS):
        yield encoder, messages, tools, encoder.tokens(Sample.from_messages(messages, tools))


def spans(mask):
    return np.flatnonzero(np.diff(np.r_[0, mask, 0])).reshape(-1, 2).tolist()


@pytest.mark.parametrize("name", WITH_TOOLS + WITHOUT_TOOLS)
def test_each_trained_turn_follows_its_serving_prompt(name):
    for encoder, messages, tools, samples in cases(name):
        turns = [(x.ids[:a], x.ids[a:b]) for x in samples for a, b in spans(x.mask)]
        replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        for i, (prefix, reply) in zip(replies, turns, strict=True):
            served = encoder.tokenizer.apply_chat_template(
                messages[:i], tools=tools, add_generation_prompt=True
            )
            assert prefix.tolist() == served["input_ids"]
            assert (messages[i]["content"] or "Rhine") in encoder.decode(reply.tolist())
            assert [t in encoder.vocabulary.end_ids for t in reply].index(True) == len(reply) - 1


def trained_text(chat, ids, mask):
    """{where a reply's first word is: its text up to the end token}, by characters."""
    replies = {}
    for a, b in spans(mask):
        end = next((i + 1 for i in range(a, b) if ids[i] in chat.vocabulary.end_ids), b)
        text = chat.decode(list(ids[a:end])).lstrip("\n")
        replies[len(chat.decode(list(ids[:end]))) - len(text)] = text
    return replies


# These three never render the same text as their twins.
TWINNED = set(WITH_TOOLS + WITHOUT_TOOLS) - {"deepseekv3", "deepseek_r1_distill", "olmo3_instruct"}


@pytest.mark.parametrize("name", sorted(TWINNED))
def test_masks_agree_with_the_training_twin(name):
    """Twins also train the line break after the end token, which a target never writes."""
    compared = 0
    for encoder, messages, tools, samples in cases(name):
        twin = encoder.tokenizer.apply_chat_template(
            messages,
            tools,
            chat_template=stock(f"{name}_training"),
            return_assistant_tokens_mask=True,
        )
        theirs = trained_text(encoder, twin["input_ids"], twin["assistant_masks"])
        for ids, mask in ((x.ids, x.mask) for x in samples):
            if encoder.decode(twin["input_ids"]).startswith(text := encoder.decode(ids.tolist())):
                mine = trained_text(encoder, ids.tolist(), mask)
                # The turns before our first are trained in earlier samples, as they were served.
                assert mine == {at: x for at, x in theirs.items() if min(mine) <= at < len(text)}
                compared += 1
    assert compared


def shown(encoder, messages, **arguments):
    return [runs(encoder, t) for t in encoder.tokens(Sample.from_messages(messages, **arguments))]


def test_turns_share_a_sample_only_while_the_template_keeps_them():
    assert len(shown(chat(stock("qwen2_5")), THINKING)) == 1
    first, second = shown(chat(stock("qwen3")), THINKING)
    assert first.endswith("«<think>\nThink 1.\n</think>\n\nThe Rhine.<|im_end|>»")
    assert "Think 1." not in second
    assert second.count("«") == 1


def test_thinking_is_turned_off_by_setting_and_on_again_by_the_request():
    encoder = chat(stock("qwen3"), template_args={"enable_thinking": False})
    assert shown(encoder, THINKING[:2])[0].endswith("</think>\n\n«The Rhine.<|im_end|>»")
    assert "«<think>" in shown(encoder, THINKING[:2], template_args={"enable_thinking": True})[0]


def test_a_request_cannot_replace_the_template():
    with refused(cause=ChatCause.TEMPLATE_REFUSES):
        shown(chat(), PLAIN, template_args={"chat_template": "{{ messages }}"})


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "mistral_medium_3_5"])
def test_a_generated_reply_is_sent_back_with_its_reasoning_apart(name):
    encoder = chat(stock(name))
    reply = encoder.turn(Sample(), THINKING[:2], finished=True).reply
    expected = {"role": "assistant", "content": "The Rhine.", "reasoning_content": "Think 1."}
    assert encoder.to_message(Sample(), reply) == expected


def test_deepseek_gets_a_calls_arguments_as_text():
    assert '{"river": "Rhine"}' in shown(chat(stock("deepseekv3_v2")), CALLING, tools=TOOLS)[0]


def test_a_template_that_wants_parts_gets_them():
    assert "Name a river." in shown(chat(stock("idefics3")), PLAIN[:2])[0]


def test_a_token_never_spans_prompt_and_reply():
    encoder = chat()
    (tokens,) = encoder.tokens(Sample.from_messages(talk("Hi", "\nHello")))
    ids, mask = tokens.ids, tokens.mask
    assert ids[~mask].tolist() == encoder.prompt(Sample(), talk("Hi"))
    assert encoder.decode(ids[mask].tolist()) == "\nHello<|im_end|>"


def test_only_a_logs_last_turn_is_trained_and_a_cut_reply_gets_no_end():
    choice = {"message": PLAIN[-1], "finish_reason": "length"}
    [tokens] = chat().tokens(
        Sample.from_completion({"messages": PLAIN[:-1]}, {"choices": [choice]})
    )
    assert runs(chat(), tokens).split("«")[1:] == ["The Volga.»"]


def test_a_long_sample_is_cut_unless_that_leaves_no_reply():
    encoder = chat(max_length=40)
    [tokens], cut = encoder.tokens_and_cut(Sample.from_messages(talk("Hi", "word " * 100_000)))
    assert (len(tokens.ids), tokens.mask[-1], cut) == (40, True, True)
    with refused(cause=ChatCause.NO_ROOM, naming=["data.max_length", 40]):
        encoder.tokens(Sample.from_messages(talk("word " * 100_000, "Hi")))


def test_a_base_model_continues_plain_text():
    assert shown(chat(None), talk("One, two,", " three.")) == ["One, two,« three.</s>»"]


@pytest.mark.parametrize("text", ["{% for %}", "no messages at all"])
def test_a_useless_template_file_is_refused_at_once(tmp_path, text):
    (tmp_path / "t.jinja").write_text(text)
    with refused(naming=["data.chat_template"]):
        chat(chat_template=tmp_path / "t.jinja")


def test_a_template_file_replaces_the_targets(tmp_path):
    (tmp_path / "t.jinja").write_text("Listen. " + CHATML, encoding="utf-8-sig")
    assert shown(chat(chat_template=tmp_path / "t.jinja"), PLAIN)[0].startswith("Listen. <|im")


def test_a_real_tokenizer_gives_the_servers_tokens():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    encoder = ChatEncoder(
        Settings(target={"model": "x"}), tokenizer, Vocabulary(len(tokenizer), (2,))
    )
    (tokens,) = encoder.tokens(Sample.from_messages(PLAIN))
    ids, mask = tokens.ids, tokens.mask
    assert ids.tolist() == tokenizer.apply_chat_template(PLAIN)["input_ids"][:-1]
    assert tokenizer.decode(ids[mask]) == "The Rhine.<|im_end|>The Volga.<|im_end|>"
