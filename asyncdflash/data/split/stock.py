"""Which turns are stock: so common in this data that they tell no conversation from another.

There are three kinds, all found by counting, so in any language:

- A shared opening, such as a greeting or few-shot examples, goes on in many different ways.
- A stock follow-up, such as "continue", follows several different questions.
- A stock instruction, such as "Summarise the text above", comes after many different texts.
  One such as "Where is order 3fa85f64?" comes with many different ids.

The last two are known only together with their context.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, islice
from statistics import median
from typing import Any, NamedTuple

from asyncdflash.data.split.questions import Context, Question

# An opening with this many continuations is shared, however much other data there is.
_MANY_CONTINUATIONS = 16
# A follow-up of this many different questions is stock.
_MANY_PREDECESSORS = 3
# The number of an instruction's contexts that are compared.
_COMPARED_CONTEXTS = 8
# System prompts that differ in fewer words than this are one prompt, with a name or a date in it.
_WORDS_OF_A_TEXT = 5


class Reading(NamedTuple):
    """A record's questions, given what is stock.

    `keys[i]` are those by which question i is known, its main key first. The first `opening`
    questions are a shared opening. Question `root` names the conversation, and `measured` is the
    first from there that this record answers. A record that is all opening has its last as both.
    """

    questions: Sequence[Question]
    keys: list[tuple[int, ...]]
    opening: int
    root: int
    measured: int

    @property
    def conversation(self) -> int:
        return self.keys[self.root][0]

    @property
    def is_all_opening(self) -> bool:
        return self.root < self.opening

    def own_keys(self) -> list[int]:
        """Those of the questions after the shared opening."""
        return [key for keys in self.keys[self.opening :] for key in keys]

    def answered_keys(self, stop: int | None = None) -> list[int]:
        """Those of the questions before number `stop` that this record answers."""
        pairs = zip(self.questions[:stop], self.keys, strict=False)
        return [key for question, keys in pairs if question.answered for key in keys]


class StockTurns:
    """Give every record to `count`, then every record to `count_follow_ups`, before `read`.

    A stream does all three for each record as it comes.
    """

    def __init__(self) -> None:
        self._records = 0
        self._distinct_records = 0  # A record that only extends an earlier one is not counted.
        self._contexts_of: Counter[int] = Counter()  # by each answered text
        self._answered_in_context: dict[int, None] = {}
        self._continuations: dict[int, int] = {}  # by each sequence of questions
        self._predecessors: dict[int, tuple[int, ...]] = {}
        self._compared: dict[int, list[Context]] = {}
        self._differences: dict[int, float] = {}

    def count(self, questions: Sequence[Question], context_of: Callable[[int], Context]) -> None:
        """`context_of` takes the number of a question."""
        self._records += 1
        earlier = None
        for path in _paths(questions):
            if path not in self._continuations:
                self._continuations[path] = 0
                if earlier is None or self._continuations[earlier]:
                    self._distinct_records += 1
                if earlier is not None:
                    self._continuations[earlier] += 1
            earlier = path
        for number, question in enumerate(questions):
            if question.answered and question.in_context not in self._answered_in_context:
                self._answered_in_context[question.in_context] = None
                self._contexts_of[question.text] += 1
                if question.text not in self._differences and self._is_frequent(question.text):
                    self._compare(question.text, context_of(number))

    def count_follow_ups(self, questions: Sequence[Question]) -> None:
        previous = None
        for question in questions[self._opening(questions) :]:
            if previous is not None:
                known = self._predecessors.get(question.text, ())
                if previous not in known and len(known) < _MANY_PREDECESSORS:
                    self._predecessors[question.text] = (*known, previous)
            if previous is not None or question.text in self._contexts_of:
                previous = question.text

    def read(self, questions: Sequence[Question]) -> Reading:
        opening = self._opening(questions)
        keys: list[tuple[int, ...]] = []
        root = None
        for number, question in enumerate(questions):
            is_stock_follow_up = number > opening and self.is_follow_up(question.text)
            if is_stock_follow_up or self._is_instruction(question.text):
                keys.append((question.in_context, question.exact))
                is_answered = question.in_context in self._answered_in_context
            else:
                keys.append((question.text, question.in_context, question.exact))
                is_answered = question.text in self._contexts_of
            # A turn that no record answers is an example, or from before the log began.
            if root is None and number >= opening and is_answered:
                root = number
        answered = [number for number, question in enumerate(questions) if question.answered]
        if root is None or root > answered[-1]:
            root = answered[-1]
        measured = next(number for number in answered if number >= root)
        return Reading(questions, keys, opening, root, measured)

    def is_follow_up(self, text: int) -> bool:
        return len(self._predecessors.get(text, ())) == _MANY_PREDECESSORS

    def answered_keys(self, questions: Sequence[Question]) -> set[int]:
        """Those of these questions' keys that a record counted so far has answered."""
        texts = {x.text for x in questions if x.text in self._contexts_of}
        in_context = {x.in_context for x in questions if x.in_context in self._answered_in_context}
        return texts | in_context

    def forget(self, most: int) -> None:
        """Bound a stream's memory: a table with over `most` entries loses its older half."""
        tables: list[dict[int, Any]] = [
            self._contexts_of,
            self._answered_in_context,
            self._continuations,
            self._predecessors,
        ]
        for table in tables:
            if len(table) > most:
                for key in list(islice(table, len(table) // 2)):
                    del table[key]

    def _opening(self, questions: Sequence[Question]) -> int:
        """The number of questions in a record's shared opening."""
        length = 0
        for number, path in enumerate(_paths(questions)):
            if self._is_instruction(questions[number].text):
                break
            count = self._continuations.get(path, 0)
            is_large_share = count > 1 and 10 * count > self._distinct_records
            if is_large_share or count >= _MANY_CONTINUATIONS:
                length = number + 1
        return length

    def _is_frequent(self, text: int) -> bool:
        """Whether its contexts are over a tenth of the records, or outnumber the questions."""
        count = self._contexts_of[text]
        return 10 * count > self._records or count > len(self._contexts_of)

    def _is_instruction(self, text: int) -> bool:
        if text not in self._differences or not self._is_frequent(text):
            return False
        # If all records have this one question, any difference tells them apart.
        least = 1 if len(self._contexts_of) == 1 else _WORDS_OF_A_TEXT
        return self._differences[text] >= least

    def _compare(self, text: int, context: Context) -> None:
        """Once it has enough contexts, note how far one typically is from the nearest other."""
        contexts = self._compared.setdefault(text, [])
        contexts.append(context)
        if len(contexts) == _COMPARED_CONTEXTS:
            self._differences[text] = median(
                min(_difference(one, other) for other in contexts if other is not one)
                for one in self._compared.pop(text)
            )


def _difference(one: Context, other: Context) -> int:
    """In words. Any change in an earlier turn, or in what is asked about, is a whole other text."""
    if one.earlier_turns != other.earlier_turns or one.subjects != other.subjects:
        return _WORDS_OF_A_TEXT
    return len(one.instructions - other.instructions)


def _paths(questions: Sequence[Question]) -> Iterator[int]:
    """For each question, a hash of its text and of those of all before it."""
    return accumulate((x.text for x in questions), lambda path, text: hash((path, text)))
