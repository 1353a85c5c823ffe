"""Times, dates and ids: what an application adds to a text, and changes with each request.

The keys of questions depend on these patterns, and are stored in runs' folders.
"""

import re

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
# Thai, Lao, Burmese, Khmer, Japanese and Chinese have no spaces, so each character counts as one.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")


def without_stamps(text: str) -> tuple[str, tuple[str, ...]]:
    """A user's turn in lower case less its stamps, and those of them that it may be asking about.

    These are the dates and ids within a sentence, as in "Where is order 3fa85f64?". A turn that is
    nothing but stamps stays whole.
    """
    text = text.casefold()
    subjects: list[str] = []

    def remove(stamp: re.Match[str]) -> str:
        before = text[max(stamp.start() - 2, 0) : stamp.start()]
        if stamp["date_or_id"] and _ENDS_IN_A_WORD.search(before):
            subjects.append(stamp[0])
        return ""

    rest = _STAMP.sub(remove, text)
    return (rest, tuple(subjects)) if _WORD.search(rest) else (text, ())


def without_ids(context: str) -> str:
    """A system prompt or an earlier turn in lower case, less its stamps and its long numbers."""
    return _NUMBERED_WORD.sub("", _STAMP.sub("", context.casefold()))


def stable_words(context: str) -> list[str]:
    return _WORD.findall(without_ids(context))
