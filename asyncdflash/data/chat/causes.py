"""Why a conversation cannot be turned into tokens."""

from enum import StrEnum

# The advice for a logged reply whose tokens cannot be rebuilt from its text.
LOG_IDS_OR_REGENERATE = "log token ids, or set data.replies=regenerate"


class ChatCause(StrEnum):
    """The `cause` of an `UnusableRecord`. Reports show the values, so none quotes a record."""

    NO_PROMPT = "no prompt"
    NO_REPLY = "no reply to train on"
    NO_REPLY_TO_KEEP = "no reply to train on, and data.replies is keep"
    NO_ROOM = "no room for a reply within data.max_length"
    NOT_UTF8 = "not UTF-8 text"
    OTHER_TOKENIZER = "token ids of another tokenizer"
    UNKNOWN_TOKEN = "a token id outside the target's vocabulary"

    NO_TEMPLATE = "a chat for a target without a chat template; give one as data.chat_template"
    TEMPLATE_REFUSES = "the chat template refuses it"
    SYSTEM_PROMPT_DROPPED = "the chat template leaves out one of its system prompts"
    TOOL_CALLS_DROPPED = "the chat template does not show a reply's tool calls"

    OTHER_TEMPLATE = "text in another model's chat template; give its turns as messages"
    TEXT_AFTER_END = "a reply that goes on after the token that ends it"
    UNASKED_REPLY = "a reply after a templated prompt that does not ask for one"

    QUOTES_END_TOKEN = "a reply that quotes the token that ends a reply"
    SPLIT_CONTINUATION = "a continued turn that the server has split into parts"
    REASONING_MISSING = "the prompt opens reasoning, and the reply has none"
    REASONING_HAS_NO_PLACE = "the reply has reasoning, and the template leaves no place for it"
    REASONING_SPACING = "neither the log nor the template shows the spacing of the reasoning"
    ONLY_REASONING = "a reply that is all reasoning, and was not cut"
    UNLOGGED_TOKENS = (
        "the server counted far more tokens than the reply has, as when its reasoning is not logged"
    )
