"""Why a record or a live sample cannot be read as a conversation."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum

from asyncdflash.data.io.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MAX_MESSAGES
from asyncdflash.errors import InputError, UnusableRecord


class FormatCause(StrEnum):
    """The cause of an `UnusableRecord`. Reports show the value, so it quotes no record."""

    # The record as a whole.
    UNKNOWN_SHAPE = "an unknown shape"
    NOT_A_RECORD = "a value that is neither a record nor a prompt"
    UNKNOWN_LIST = "a list that is neither a chat nor a pair; give its items names"
    COLUMN_NAMES = "the names of columns, in the place of a record"
    TOO_DEEP = "nested too deeply"
    TOO_MANY_MESSAGES = f"a conversation of more than {MAX_MESSAGES:,} messages"
    VIDEO = "a video; only text and images are read"
    AUDIO = "audio; only text and images are read"
    NOT_TEXT = "content that is neither text nor an image in a known form, such as a document"
    NOT_WORDS = (
        "an object in the place of a prompt or a reply; to train on its JSON, give that as text"
    )
    REDACTED = "a redaction mark in the place of a prompt or a reply"

    # A piece of something larger.
    ONE_TURN = (
        "a single turn of a conversation; put each conversation's turns in one record, under "
        "messages"
    )
    MIXED_TURNS = (
        "the turns of several conversations in one list; put each conversation's turns in one "
        "record, under messages"
    )
    ACCESS_LOG_ENTRY = "an entry of an access log, without the body of its request"
    REPLY_WITHOUT_PROMPT = "a reply without its prompt"
    RESPONSE_WITHOUT_REQUEST = "a server's response without its request"
    BATCH_OUTPUT_WITHOUT_INPUT = "a batch's output without its input"
    REPEATED_CUSTOM_ID = "a custom_id that several requests have"

    # The prompt or the request.
    NO_PROMPT = "no prompt"
    NUMBER_AS_PROMPT = "a number or a truth value in the place of a prompt"
    SEVERAL_PROMPTS = "a list of prompts, with no list of as many replies"
    PROMPT_OUTSIDE_CHAT = "a chat, and a prompt that is not in it"
    ENCODED_RECORD = (
        "a record as JSON in a string, in the place of a prompt; decode it, as with jq's "
        "fromjson. If this JSON is the prompt, give it as a turn of messages"
    )
    SEVERAL_REQUESTS = "several requests in one record"
    EARLIER_TURNS_MISSING = "a request whose earlier turns are not in it"
    TEMPLATE_OVERRIDDEN = "a request that changes how the template renders its prompt"

    # The reply or the response.
    FAILED_REQUEST = "a failed request"
    ABORTED_REPLY = "a reply that the server aborted or failed to finish"
    EMPTY_REPLY = "an empty reply"
    SEVERAL_REPLIES = "a list of replies to one prompt"
    UNKNOWN_API = "a response that is not of a known API"
    GEMINI_RESPONSE = "a response of Gemini's API; give its turns as messages"
    TEXT_AS_RESPONSE = (
        "text in the place of a server's response, such as an error message; if such texts are "
        "the replies, name their column with data.reply_column"
    )
    ENCODED_RESPONSE = (
        "a response as JSON in a string, which is cut short or not of a known API. If this JSON "
        "is the reply, give it as a turn of messages"
    )

    # Turns and tools.
    NO_ROLE = "a turn without a role"
    UNKNOWN_ROLE = "a turn whose role is not system, user, assistant or tool"
    UNKNOWN_PART = "a part of a turn that only its own API can render"
    UNKNOWN_ITEM = "an item that only its own API can render"
    UNNAMED_TOOL = "a tool without a name; give tools as OpenAI's API takes them"

    # Ready tokens.
    NO_LOSS_MASK = "input_ids without loss_mask"
    MASK_LENGTH = "input_ids and loss_mask differ in length"

    # A field of the wrong type or structure; see `malformed_as`.
    MALFORMED_MESSAGES = "malformed messages or tools"
    MALFORMED_TOOL_CALL = "malformed tool call"
    MALFORMED_HISTORY = "malformed history"
    MALFORMED_REQUEST = "malformed request"
    MALFORMED_RESPONSE = "malformed response"
    MALFORMED_TOKENS = "malformed input_ids or loss_mask"
    MALFORMED_LABELS = "malformed labels"


class ImageCause(StrEnum):
    """Why a record's image cannot be used. Reports show the value, so it quotes no record."""

    # Finding it.
    MISSING = "an image that is missing; if its path starts elsewhere, set data.image_folder"
    UNREADABLE = "an image's file that cannot be opened"
    AT_URL = "an image at a URL; a data file's is fetched only if data.image_hosts has its host"
    NOT_FETCHED = "an image that its host does not give"
    OUTSIDE_FOLDER = "an image outside its data file's folder; allow it with data.image_folder"
    NO_FOLDER = "a path to an image, in a sample that is from no folder; give the image itself"
    MISCOUNTED = "more or fewer images than placeholders for them"
    COLUMNS_DIFFER = (
        "columns such as image and images that give different images; list them in one, or number "
        "the columns"
    )
    WITHOUT_CHAT = "an image beside raw text; give its turns as messages"
    TOKENS_WITHOUT_IMAGE = "token ids that have places for an image, without the image"
    IN_REPLY = "an image in an assistant's turn"

    # Decoding it.
    DAMAGED = "an image that is damaged, or is no PNG, JPEG, WebP, GIF, BMP, TIFF, AVIF or PPM"
    TOO_MANY_BYTES = f"an image of more than {MAX_IMAGE_BYTES >> 20} MiB"
    TOO_MANY_PIXELS = f"an image of more than {MAX_IMAGE_PIXELS:,} pixels"

    # Giving it to the target.
    TEXT_ONLY_TARGET = "an image, for a target that takes only text"
    TURNED_OFF = "an image, and data.images is false"
    ON_TARGET_SERVER = "an image, which target.server cannot be sent"
    PROCESSOR_REFUSES = "an image that the target's processor refuses"
    TEMPLATE_DROPS = "an image that the chat template does not show"
    TOKEN_IN_TEXT = "an image, beside text that spells the target's token for images"
    OTHER_TOKEN_COUNT = (
        "token ids that give an image another number of tokens than the target's processor does; "
        "set data.image_args as the server's --mm-processor-kwargs"
    )


@contextmanager
def malformed_as(cause: FormatCause, details: str = "") -> Iterator[None]:
    """Turn the errors that JSON of an unexpected structure provokes into an `UnusableRecord`.

    Foreign JSON can be wrong in endless ways, which all mean the same to the user.
    """
    try:
        yield
    except InputError:  # A ValueError too, but one that has its own cause.
        raise
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
        RecursionError,
    ) as error:
        raise UnusableRecord(cause, details) from error
