"""Tokenising texts, without doing again the turns that an earlier text had too."""

import operator
import re
from array import array
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

from asyncdflash.data.chat.caches import BoundedCache

# Token ids as int32, which are copied and compared many times as fast as a list.
Ids: TypeAlias = "array[int]"

_CACHE_BYTES = 128 << 20
# Shorter texts are tokenised whole, as that is faster than looking up their parts.
_MIN_SPLIT_CHARACTERS = 1024


class TextEncoder:
    """A tokenizer with a cache. Its ids are always the tokenizer's own. Threads may share one.

    A tokenizer cuts a text at its added tokens before it does anything else. So a text that is
    cut before each of `end_ids`, which close the turns, can be tokenised part by part.
    """

    def __init__(self, tokenizer: Any, end_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        # For a short text, transformers' wrapping takes as long as the encoding.
        self._fast_tokenizer = getattr(tokenizer, "backend_tokenizer", None)
        self._ids_by_part: BoundedCache[Ids] = BoundedCache(_CACHE_BYTES)
        separators = [re.escape(text) for text in self._separators(end_ids)]
        self._separator = re.compile(f"({'|'.join(separators)})") if separators else None

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        """Return the ids of each text, with no special token added."""
        if not self._separator or max(map(len, texts)) < _MIN_SPLIT_CHARACTERS:
            return self._tokenise(texts)
        parts_by_text = []
        for text in texts:
            first, *rest = self._separator.split(text)
            parts_by_text.append([first, *map(operator.add, rest[::2], rest[1::2])])
        known = {part: self._ids_by_part.get(part) for part in set().union(*parts_by_text)}
        new_parts = [part for part, ids in known.items() if ids is None]
        for part, ids in zip(new_parts, self._tokenise(new_parts), strict=True):
            known[part] = ids
            self._ids_by_part.put(part, ids, size=len(part) + ids.itemsize * len(ids))
        return [
            array("i", b"".join(known[part] or b"" for part in parts)) for parts in parts_by_text
        ]

    def _tokenise(self, texts: Sequence[str]) -> list[Ids]:
        if self._fast_tokenizer:
            encodings = self._fast_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            return [array("i", encoding.ids) for encoding in encodings]
        encoded = self._tokenizer(texts, add_special_tokens=False, verbose=False)
        return [array("i", ids) for ids in encoded["input_ids"]]

    def _separators(self, end_ids: Collection[int]) -> list[str]:
        """Return the texts of the end tokens that are tokens whatever precedes them."""
        if not self._fast_tokenizer or self._fast_tokenizer.encode_special_tokens:
            return []
        added = self._fast_tokenizer.get_added_tokens_decoder()
        texts = [token.content for token in added.values()]
        separators = []
        for token in (added[token_id] for token_id in end_ids if token_id in added):
            text = token.content
            starts = tuple(text[:length] for length in range(1, len(text)))
            overlaps = any(text in other[1:] or other.endswith(starts) for other in texts)
            if not (overlaps or token.lstrip or token.single_word or token.normalized):
                separators.append(text)
        return separators
