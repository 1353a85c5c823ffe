"""Stamps: the times, dates and ids that an application adds to a text, anew for each request.

The keys of questions depend on these patterns, and are stored in runs' folders, so the patterns
must never change.
"""

import re

from asyncdflash.data.chat.caches import cached_for_long_texts

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_DATE = (
    rf"(?:{_WEEKDAY},? )?(?:\d{{4}}[-/.年]\d\d?[-/.月]\d\d?日?|\d\d?[-/.]\d\d?[-/.]\d{{4}}"
    rf"|{_MONTH} {_DAY},? \d{{4}}|{_DAY} {_MONTH},? \d{{4}})"
)
_AFTER_TIME = r"(?:[.,]\d+)?(?: ?[ap]m)?(?:z| ?[+-]\d\d:?\d\d)?"
_TIME = (
    rf"{_DATE}(?:[t_]|,? (?:at |- )?)?\d\d?:\d\d(?::\d\d)?{_AFTER_TIME}"
    rf"|(?:{_WEEKDAY} {_MONTH} {_DAY} )?\d\d?:\d\d:\d\d{_AFTER_TIME}"
)
_REQUEST_ID = (
    r"(?:request|req|trace|span|session|message|msg|correlation|conversation|user)"
    r"(?:[-_ ]?id[\"':=# ]{1,4}|[-_:=#]| #)(?=[a-z_-]{0,40}\d)[a-z\d_-]++"
)
# A UUID, a hash, or Unix time.
_BARE_ID = (
    r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}"
    r"|(?=\d{0,64}[a-f])(?=[a-f]{0,64}\d)[\da-f]{8,64}"
    r"|1[5-9]\d{8}(?:\d{3}|\.\d+)?"
)
_STAMP = re.compile(
    rf"(?<![a-z\d])(?:{_TIME}|(?P<date_or_id>{_DATE}|{_REQUEST_ID}|{_BARE_ID}))(?![a-z\d])"
)
_ENDS_IN_A_WORD = re.compile(r"[^\W\d_] ?\Z")
# An id of any other form: a word with four digits.
_NUMBERED_WORD = re.compile(r"(?<![a-z\d_:./+#-])(?:[a-z_:./+#-]*+\d){4}[a-z\d_:./+#-]*+")
# Thai, Lao, Burmese, Khmer, Japanese and Chinese have no spaces, so each character is a word.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")


@cached_for_long_texts
def without_stamps(question: str) -> tuple[str, tuple[str, ...]]:
    """Remove the times, dates and ids from a user's turn, so that its repeats hash alike.

    Returns:
        The rest in lower case, or the whole turn if no word is left; and the dates and ids that it
        may ask about, which are those that follow a word, as in "Where is order 3fa85f64?".
    """
    question = question.casefold()
    subjects: list[str] = []

    def remove_stamp(stamp: re.Match[str]) -> str:
        two_characters_before = question[max(stamp.start() - 2, 0) : stamp.start()]
        if stamp["date_or_id"] and _ENDS_IN_A_WORD.search(two_characters_before):
            subjects.append(stamp[0])
        return ""

    remainder = _STAMP.sub(remove_stamp, question)
    if not _WORD.search(remainder):
        return question, ()
    return remainder, tuple(subjects)


@cached_for_long_texts
def without_ids(context: str) -> str:
    """Return a system prompt or an earlier turn in lower case, without times, dates or any ids."""
    return _NUMBERED_WORD.sub("", _STAMP.sub("", context.casefold()))


def stable_words(context: str) -> list[str]:
    """Split a text into lower-case words, leaving out its times, dates and ids."""
    return _WORD.findall(without_ids(context))
