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
from functools import partial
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
_WORDS_OF_ANOTHER_TEXT = 5


class KeyedRecord(NamedTuple):
    """A record's questions and the hashes that identify them, given which turns are stock.

    If a record is nothing but a shared opening, its last question is both `root` and `measured`.
    """

    questions: Sequence[Question]
    # For each question, its main key, its context key and its exact key. The main key is the text
    # key or, for a stock turn, the context key again.
    keys: list[tuple[int, int, int]]
    # The number of first questions that many conversations share, such as a greeting.
    opening_length: int
    # The index of the question that identifies the conversation.
    root: int
    # The index of the question that evaluation would ask: the first answered one from the root on.
    measured: int

    @property
    def conversation_key(self) -> int:
        """Return the main key of the question that identifies this record's conversation."""
        return self.keys[self.root][0]

    @property
    def is_all_opening(self) -> bool:
        """Return whether the record answers nothing beyond a shared opening, such as a greeting."""
        return self.root < self.opening_length

    def measured_keys(self) -> tuple[int, ...]:
        """Return the distinct keys of the question that evaluation would ask."""
        return tuple(dict.fromkeys(self.keys[self.measured]))

    def keys_after_opening(self) -> list[int]:
        return [key for keys in self.keys[self.opening_length :] for key in keys]

    def answered_keys(self, start: int = 0, stop: int | None = None) -> list[int]:
        """Return the keys of those of `questions[start:stop]` that this record answers."""
        pairs = zip(self.questions[start:stop], self.keys[start:stop], strict=True)
        return [key for question, keys in pairs if question.is_answered for key in keys]


class StockTurns:
    """Counts of the questions in some records, from which the stock turns are told.

    Give every record to `count`, and then every record to `count_follow_ups`, before `assign_keys`.
    A stream does all three for each record as it comes.
    """

    def __init__(self) -> None:
        self._record_count = 0
        # A record that only extends an earlier one is not counted here.
        self._distinct_record_count = 0
        # By text key: the number of different contexts in which the question is answered.
        self._context_counts: Counter[int] = Counter()
        # A set of context keys, oldest first.
        self._answered_contexts: dict[int, None] = {}
        # By the hash of a record's first questions: the number of different next questions.
        self._continuation_counts: dict[int, int] = {}
        # By text key: the text keys of the first few questions that it has followed.
        self._predecessors: dict[int, tuple[int, ...]] = {}
        # By a frequent question's text key: how to read its first contexts and, once there are
        # enough, the number of words in which they typically differ.
        self._sampled_contexts: dict[int, list[Callable[[], Context]]] = {}
        self._context_distances: dict[int, float] = {}

    def count(self, questions: Sequence[Question], context_of: Callable[[int], Context]) -> None:
        """Count one record's questions. `context_of` takes the index of a question."""
        self._record_count += 1
        self._count_continuations(questions)
        for index, question in enumerate(questions):
            if question.is_answered and question.context_key not in self._answered_contexts:
                text_key = question.text_key
                self._answered_contexts[question.context_key] = None
                self._context_counts[text_key] += 1
                if text_key not in self._context_distances and self._is_frequent(text_key):
                    self._sample_context(text_key, partial(context_of, index))

    def count_follow_ups(self, questions: Sequence[Question]) -> None:
        """Note which question each of a record's questions follows, to find those like "continue".

        Counting starts after the shared opening, at the first question that some record answers.
        """
        previous_key = None
        for question in questions[self._opening_length(questions) :]:
            if previous_key is not None:
                known = self._predecessors.get(question.text_key, ())
                if previous_key not in known and len(known) < _MANY_PREDECESSORS:
                    self._predecessors[question.text_key] = (*known, previous_key)
            if previous_key is not None or question.text_key in self._context_counts:
                previous_key = question.text_key

    def forget_follow_ups(self) -> None:
        """Undo `count_follow_ups`, so that further records can be counted before it."""
        self._predecessors.clear()

    def assign_keys(self, questions: Sequence[Question]) -> KeyedRecord:
        """Choose the keys of a record's questions, and the question that names its conversation.

        A stock turn, such as "continue" or "Summarise the text above", is identified only together
        with its context, and any other by its text alone.
        """
        opening_length = self._opening_length(questions)
        keys = []
        root = None
        for index, question in enumerate(questions):
            is_stock_follow_up = index > opening_length and self.is_follow_up(question.text_key)
            if is_stock_follow_up or self._is_stock_instruction(question.text_key):
                main_key = question.context_key
                is_answered_anywhere = main_key in self._answered_contexts
            else:
                main_key = question.text_key
                is_answered_anywhere = main_key in self._context_counts
            keys.append((main_key, question.context_key, question.exact_key))
            # A turn that no record answers is an example, or from before the log began.
            if root is None and index >= opening_length and is_answered_anywhere:
                root = index
        answered = [index for index, question in enumerate(questions) if question.is_answered]
        if root is None or root > answered[-1]:
            root = answered[-1]
        measured = next(index for index in answered if index >= root)
        return KeyedRecord(questions, keys, opening_length, root, measured)

    def is_follow_up(self, text_key: int) -> bool:
        """Return whether this question, like "continue", has followed several different ones."""
        return len(self._predecessors.get(text_key, ())) == _MANY_PREDECESSORS

    def keys_answered_so_far(self, questions: Sequence[Question]) -> set[int]:
        """Return those of these questions' keys that a record counted so far has answered."""
        answered = set()
        for question in questions:
            if question.text_key in self._context_counts:
                answered.add(question.text_key)
            if question.context_key in self._answered_contexts:
                answered.add(question.context_key)
        return answered

    def forget_oldest(self, max_entries: int) -> None:
        """Bound a stream's memory: a table with over `max_entries` loses its older half."""
        tables: list[dict[int, Any]] = [
            self._context_counts,
            self._answered_contexts,
            self._continuation_counts,
            self._predecessors,
        ]
        for table in tables:
            if len(table) > max_entries:
                for key in list(islice(table, len(table) // 2)):
                    del table[key]

    def _count_continuations(self, questions: Sequence[Question]) -> None:
        """Add a record to the prefix tree of questions, in which each node counts its children.

        A record is distinct if it starts a new branch, and does not just extend an earlier record.
        """
        parent = None
        for prefix in _prefix_hashes(questions):
            if prefix not in self._continuation_counts:
                self._continuation_counts[prefix] = 0
                if parent is None or self._continuation_counts[parent]:
                    self._distinct_record_count += 1
                if parent is not None:
                    self._continuation_counts[parent] += 1
            parent = prefix

    def _opening_length(self, questions: Sequence[Question]) -> int:
        """Return how many of a record's first questions many other conversations open with too."""
        length = 0
        for index, prefix in enumerate(_prefix_hashes(questions)):
            if self._is_stock_instruction(questions[index].text_key):
                break
            continuations = self._continuation_counts.get(prefix, 0)
            is_over_a_tenth = continuations > 1 and 10 * continuations > self._distinct_record_count
            if is_over_a_tenth or continuations >= _MANY_CONTINUATIONS:
                length = index + 1
        return length

    def _is_frequent(self, text_key: int) -> bool:
        """Return whether a question is answered in many different contexts.

        Many is over a tenth of the number of records, or over the number of different questions.
        """
        contexts = self._context_counts[text_key]
        return 10 * contexts > self._record_count or contexts > len(self._context_counts)

    def _is_stock_instruction(self, text_key: int) -> bool:
        """Return whether a question is frequent, and is asked about a different text each time."""
        if text_key not in self._context_distances or not self._is_frequent(text_key):
            return False
        # If all records have this one question, any difference tells them apart.
        min_distance = 1 if len(self._context_counts) == 1 else _WORDS_OF_ANOTHER_TEXT
        return self._context_distances[text_key] >= min_distance

    def _sample_context(self, text_key: int, read_context: Callable[[], Context]) -> None:
        """Keep one context of a frequent question.

        Once there are enough, replace them by the median distance from one to its nearest other.
        That tells whether the question is asked about a different text each time.

        None is read before then: among the first few records every question is frequent, and each
        turn of a long conversation would read all before it.
        """
        sampled = self._sampled_contexts.setdefault(text_key, [])
        sampled.append(read_context)
        if len(sampled) == _COMPARED_CONTEXTS:
            contexts = [read() for read in self._sampled_contexts.pop(text_key)]
            self._context_distances[text_key] = median(
                min(_distance(first, other) for other in contexts if other is not first)
                for first in contexts
            )


def _distance(first: Context, other: Context) -> int:
    """Count the words of the first context's instructions that the other's lack.

    Any change in an earlier turn, or in the date or id that is asked about, counts as another text.
    """
    if first.earlier_turn_words != other.earlier_turn_words or first.subjects != other.subjects:
        return _WORDS_OF_ANOTHER_TEXT
    return len(first.instruction_words - other.instruction_words)


def _prefix_hashes(questions: Sequence[Question]) -> Iterator[int]:
    """Yield, for each question, a hash of its text together with those of all before it."""
    text_keys = (question.text_key for question in questions)
    return accumulate(text_keys, lambda prefix, text_key: hash((prefix, text_key)))
