"""The questions of all records of a data set, kept as integers so that millions fit in memory."""

from array import array
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.split.questions import Question, context_of, questions_of
from asyncdflash.data.split.stock import KeyedRecord, StockTurns


@dataclass(frozen=True)
class QuestionTable:
    """The `KeyedRecord` of every record, as arrays with one row for each question."""

    # [questions, 3]: the main key, the context key and the exact key.
    keys: np.ndarray
    # [questions]: the number of the question's record.
    record: np.ndarray
    # [questions], bool: whether a reply to it is trained, and whether it is in a shared opening.
    is_answered: np.ndarray
    in_opening: np.ndarray
    # [records]: the row of each record's first question, of the one that identifies its
    # conversation, and of the one that evaluation would ask.
    first_row: np.ndarray
    root_row: np.ndarray
    measured_row: np.ndarray

    def has_key_in(self, keys: np.ndarray | tuple[int, ...]) -> np.ndarray:
        """Return a mask [questions], true where any of a question's three keys is among `keys`."""
        matches: np.ndarray = np.isin(self.keys, np.asarray(keys, np.int64))
        return np.asarray(matches.any(axis=1))

    def records_with(self, question_mask: np.ndarray) -> np.ndarray:
        """Return a mask [records] of those that have a question in `question_mask` [questions]."""
        record_mask = np.zeros(len(self.first_row), bool)
        record_mask[self.record[question_mask]] = True
        return record_mask

    def trained_keys(self, is_training: np.ndarray) -> np.ndarray:
        """Return the sorted keys of the questions trained on, given the mask [records]."""
        return np.unique(self.keys[self.is_answered & is_training[self.record]])


class RecordQuestions:
    """The questions of records that are known by their numbers. Add all before reading any."""

    def __init__(self, chat: ChatEncoder | None) -> None:
        self._chat = chat
        self._stock = StockTurns()
        # The fields of all questions, end to end, and where each record's fields begin.
        self._fields = array("q")
        self._offsets = array("q", [0])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def add(self, sample: Sample) -> None:
        """Find and count the questions of the next record."""
        questions = questions_of(sample, self._chat)
        self._stock.count(questions, partial(context_of, sample, self._chat))
        for question in questions:
            self._fields.extend(question)
        self._offsets.append(len(self._fields))

    def reopen(self) -> None:
        """Forget what was worked out from all records, so that more can be added."""
        self._stock.forget_follow_ups()
        for cached in ("stock", "table"):
            vars(self).pop(cached, None)

    def questions(self, number: int) -> list[Question]:
        """Unpack the questions of the record with this number."""
        size = len(Question._fields)
        starts = range(self._offsets[number], self._offsets[number + 1], size)
        return [Question._make(self._fields[start : start + size]) for start in starts]

    def keyed(self, number: int) -> KeyedRecord:
        """Return the keys of one record's questions, given the stock turns of all records."""
        return self.stock.assign_keys(self.questions(number))

    @cached_property
    def stock(self) -> StockTurns:
        """Return which turns are common, like "hi" or "continue". All records must be added."""
        for number in range(len(self)):
            self._stock.count_follow_ups(self.questions(number))
        return self._stock

    @cached_property
    def table(self) -> QuestionTable:
        """Assign the keys of every record, once, and gather them in arrays."""
        question_rows = array("q")
        record_rows = array("q")
        first_row = 0
        for number in range(len(self)):
            record = self.keyed(number)
            for index, question in enumerate(record.questions):
                in_opening = index < record.opening_length
                question_rows.extend(record.keys[index])
                question_rows.extend((number, question.is_answered, in_opening))
            record_rows.extend((first_row, first_row + record.root, first_row + record.measured))
            first_row += len(record.questions)
        # A question's row is its three keys, its record's number, is_answered and in_opening.
        by_question = np.frombuffer(question_rows, np.int64).reshape(-1, 6)
        by_record = np.frombuffer(record_rows, np.int64).reshape(-1, 3)
        return QuestionTable(
            keys=by_question[:, :3],
            record=by_question[:, 3],
            is_answered=by_question[:, 4].astype(bool),
            in_opening=by_question[:, 5].astype(bool),
            first_row=by_record[:, 0],
            root_row=by_record[:, 1],
            measured_row=by_record[:, 2],
        )
