"""Asking vLLM for a reply's token ids, and hiding them again from a client that did not ask."""

import json
import re

_ROUTES = ("/v1/chat/completions", "/v1/completions")
# With any of these, the ids are the client's own business, or asking would change the reply.
_CONFLICTING_KEYS = ("return_token_ids", "echo", "kv_transfer_params")
# Parsing a larger request would hold up the other streams. Its reply is tokenised from its text.
_MAX_PARSED_BYTES = 2**21
# Inside a JSON string every quote is escaped, so this matches only keys.
_IDS = re.compile(rb'(?<=[{,])("(?:prompt_)?token_ids":)\[[\d,]*\]')
# vLLM sends a chunk with nothing in it only to deliver ids, while a parser holds text back.
_EMPTY_DELTA = b'"delta":{},"logprobs":null,"finish_reason":null'
_EVENT_END = b"\n\n"


def asking_for_ids(route: str, body: bytes) -> bytes | None:
    """Return a request's body with `return_token_ids` added, or None if it must stay as it is."""
    if route not in _ROUTES or len(body) > _MAX_PARSED_BYTES:
        return None
    try:
        request = json.loads(body.decode())
    except (ValueError, RecursionError):
        return None
    if not (isinstance(request, dict) and request) or any(map(request.get, _CONFLICTING_KEYS)):
        return None
    # The client's own bytes are kept, so no number or escape is respelt.
    return body.rstrip().removesuffix(b"}") + b',"return_token_ids":true}'


class IdHider:
    """Turns one response with ids, piece by piece, into the one that vLLM sends without."""

    def __init__(self) -> None:
        self._unfinished = bytearray()

    def feed(self, piece: bytes) -> bytes:
        """Return the server-sent events that `piece` completes. Other bodies wait for `finish`."""
        search_start = max(0, len(self._unfinished) - 1)
        self._unfinished += piece
        end = self._unfinished.rfind(_EVENT_END, search_start)
        if end < 0:
            return b""
        events = bytes(self._unfinished[:end]).split(_EVENT_END)
        del self._unfinished[: end + len(_EVENT_END)]
        kept = b"".join(event + _EVENT_END for event in events if _EMPTY_DELTA not in event)
        return _IDS.sub(rb"\1null", kept)

    def finish(self) -> bytes:
        """Return the rest, once the response has ended."""
        return _IDS.sub(rb"\1null", bytes(self._unfinished))
