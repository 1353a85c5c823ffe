"""No file is passed over in silence, and tables are read as they are saved."""

import bz2
import datetime
import gzip
import io
import json
import lzma

import pyarrow
import pyarrow.ipc
import pytest

from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.data.io import limits
from asyncdflash.data.io.causes import FileCause, ReadCause
from asyncdflash.data.store import intake
from asyncdflash.data.store.prepared import DataFault
from tests.data.kit import configure, dumped, load, write
from tests.formats.test_sources import PAIRS, as_csv, expected, saved
from tests.refusals import refused

RECORDS = [{"prompt": q, "response": a} for q, a in PAIRS]


def census(folder, *paths, **data):
    return load(configure(folder, *paths, data=data)).census


def workbook(path, **sheets):
    book = pytest.importorskip("openpyxl").Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_rotated_and_compressed_files_are_all_read(tmp_path):
    (folder := tmp_path / "logs").mkdir()
    packers = {
        "a.log-20260101": bytes,
        "b.log.2026-01-02_13": bytes,
        "c.log-20260103.gz": gzip.compress,
        "d.jsonl.bz2": bz2.compress,
        "e.JSONL.XZ": lzma.compress,
        "f.jsonl.1.zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
    }
    for (name, pack), record in zip(packers.items(), RECORDS, strict=True):
        saved(folder, name, pack(json.dumps(record).encode()))
    assert dumped(tmp_path, folder) == [*expected(PAIRS)]


def test_every_file_is_listed_as_read_or_passed_over(tmp_path):
    (folder := tmp_path / "export").mkdir()
    others = [".DS_Store", "LICENSE.txt", "more.zip", "notes.txt", "~$book.xlsx"]
    for name in [*others, "prompts.txt"]:
        saved(folder, name, "Some words.")
    write(folder / "a.jsonl", RECORDS)
    corpus = load(configure(tmp_path, folder))
    assert corpus.census.files == ((f"{folder}/a.jsonl", 6), (f"{folder}/prompts.txt", 1))
    assert [name for name, _ in corpus.census.passed_over] == [f"{folder}/{x}" for x in others]
    assert all(name in corpus.notices[0] for name in others)
    named = census(tmp_path, folder, folder / "notes.txt")
    assert (named.records, len(named.passed_over)) == (8, 4)


def test_a_folder_that_datasets_saved(tmp_path):
    (folder := tmp_path / "saved").mkdir()
    table = pyarrow.Table.from_pylist(RECORDS)
    with pyarrow.ipc.new_stream(file := io.BytesIO(), table.schema) as stream:
        stream.write_table(table)
    for name in ("data-00000-of-00001.arrow", "cache-1f.arrow"):
        saved(folder, name, file.getvalue())
    for name in ("state.json", "dataset_info.json"):
        saved(folder, name, "{}")
    assert dumped(tmp_path, folder) == [*expected(PAIRS)]


def test_a_workbook_gives_its_cells_as_they_were_typed(tmp_path):
    cells = [42, 0.1 + 0.2, True, datetime.date(2024, 1, 5), "007", "a\r\nb"]
    typed = ["42", "0.3", "TRUE", "2024-01-05", "007", "a\nb"]
    rows = [[None, "Q3 report"], [], [None, "Prompt", "Response"]]
    rows += [[None, "Say it.", cell] for cell in cells]
    hidden = [["prompt"], ["Secret?"]]
    path = workbook(tmp_path / "a.xlsx", notes=[["Read me"]], pairs=rows, hidden=hidden)
    assert dumped(tmp_path, path) == [*expected(("Say it.", text) for text in typed)]
    places = {name.removeprefix(f"{path}:") for name, _ in census(tmp_path, path).passed_over}
    assert places == {"notes", "pairs!1", "hidden"}
    with refused(naming=[FormatCause.UNKNOWN_SHAPE, "'ask'", "a.xlsx:odd!3"]):
        dumped(tmp_path, workbook(path, odd=[[], ["ask"], ["Why?"]]))


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.txt"])
@pytest.mark.parametrize(
    "title",
    ["Support, by quarter\n", "Question\n\n", "# prompt, response\n# v2\n", "Q3,\n,\nBy,us\n"],
)
def test_what_stands_above_the_header_is_passed_over_and_said(tmp_path, name, title):
    path = saved(tmp_path, name, title + as_csv(RECORDS, delimiter="," if "csv" in name else "\t"))
    assert dumped(tmp_path, path) == [*expected(PAIRS)]
    assert [name for name, _ in census(tmp_path, path).passed_over] == [f"{path}:1"]


def test_joined_and_pasted_tables(tmp_path):
    text = f"```csv\n{as_csv(RECORDS[:2])}# and more\n{as_csv(RECORDS[2:])}```\n"
    assert dumped(tmp_path, path := saved(tmp_path, "a.csv", text)) == [*expected(PAIRS)]
    assert len(census(tmp_path, path).passed_over) == 4


def test_a_cell_that_is_a_columns_name_makes_no_header(tmp_path):
    with refused(naming=[f"2 x {FormatCause.UNKNOWN_SHAPE}"]):
        dumped(tmp_path, saved(tmp_path, "a.csv", "ask,kind\nWhy?,text\nHow?,other\n"))
    prompts = ["Why?", "Text", "Give input, output and errors."]
    path = saved(tmp_path, "a.txt", "\n".join(prompts))
    assert dumped(tmp_path, path) == [*expected((q, "") for q in prompts)]


@pytest.mark.parametrize(
    "pairs",
    [
        [('"Hi" in French?', "Salut."), ("A fruit?", '"Pear"')],
        [('"To be - who?', "Hamlet."), ("A fruit?", "Pear."), ("How long?", '12"')],
        [("Who?", '"I am'), ("A fruit?", "Pear.")],
        [('"Open', 'and shut"')],
    ],
)
def test_bare_quotes_between_tabs_stay_and_swallow_nothing(tmp_path, pairs):
    text = "".join(f"{q}\t{a}\n" for q, a in [("prompt", "response"), *pairs])
    assert dumped(tmp_path, saved(tmp_path, "a.tsv", text)) == [*expected(pairs)]


@pytest.mark.parametrize("between", ["Alone", "A fruit?\tPear."])
def test_a_quote_that_may_have_swallowed_rows_is_named(tmp_path, between):
    text = f'prompt\tresponse\n"To be?\tHamlet.\n{between}\nIs it 12"\tYes.\n'
    with refused(cause=FileCause.UNCLOSED_QUOTE, naming=["a.tsv:2:", "line 4"]):
        dumped(tmp_path, saved(tmp_path, "a.tsv", text))


@pytest.mark.parametrize("mark", ",\t")
def test_a_cell_keeps_its_indent(tmp_path, mark):
    pairs = [("Go on.", "    return 1"), ("Again.", "def f():\n\treturn 1")]
    text = as_csv([{"prompt": q, "response": a} for q, a in pairs], delimiter=mark)
    assert dumped(tmp_path, saved(tmp_path, "a.csv", text)) == [*expected(pairs)]


@pytest.mark.parametrize("cell", ["x" * 200_000, "x" * 400_000, "x,\n" * 150_000], ids=len)
def test_a_huge_cell_costs_only_its_row(tmp_path, monkeypatch, cell):
    monkeypatch.setattr(limits, "MAX_RECORD_CHARS", 300_000)
    path = saved(tmp_path, "a.csv", as_csv([{"prompt": cell, "response": "Long."}, *RECORDS]))
    assert dumped(tmp_path, path, max_skipped=0.2, max_length=200) == [*expected(PAIRS)]


def test_a_text_file_that_is_something_else(tmp_path):
    assert dumped(tmp_path, write(tmp_path / "a.txt", RECORDS)) == [*expected(PAIRS)]
    with refused(naming=[f"2 x {ReadCause.TABLE_WITHOUT_HEADER}"]):
        dumped(tmp_path, saved(tmp_path, "b.txt", "Why?\tSo.\nHow?\tThus.\n"))


@pytest.mark.parametrize(("name", "unit"), [("a.json", "0"), ("a.jsonl", "0\n"), ("a.json", "[],")])
def test_reading_stops_after_a_long_run_of_unusable_records(tmp_path, monkeypatch, name, unit):
    monkeypatch.setattr(intake, "MAX_UNUSABLE_IN_A_ROW", 64)
    monkeypatch.setattr(limits, "MAX_BLANK_LINES", 64)
    with refused("data.path", DataFault.TOO_MANY_UNUSABLE, naming=["64 of 64 ", "after 64 "]):
        dumped(tmp_path, saved(tmp_path, name, unit * 100_000))


@pytest.mark.parametrize(("name", "unit"), [("a.jsonl", "\n"), ("a.csv", ",\n")])
def test_reading_stops_after_a_long_run_of_nothing(tmp_path, monkeypatch, name, unit):
    monkeypatch.setattr(limits, "MAX_BLANK_LINES", 100)
    with refused(cause=FileCause.TOO_MANY_BLANK_LINES, naming=[name, " 100 "]):
        dumped(tmp_path, saved(tmp_path, name, unit * 1000))
