"""One set of conversations gives the same tokens, in whatever shape and file it comes."""

import csv
import gzip
import io
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncdflash.config.settings import DataSettings
from asyncdflash.data.chat.causes import ChatCause
from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.data.formats.grouping import record_hints
from asyncdflash.data.io import limits
from asyncdflash.data.io.causes import FileCause, ReadCause
from asyncdflash.data.io.readers import read_source
from asyncdflash.data.store.prepared import DataFault
from tests.data.kit import configure, dumped, load, talk, target, write
from tests.refusals import refused

PAIRS = [
    ('Say "größer", twice; slowly.', 'Größer,\n\n"größer".'),
    *((f"Repeat {text}", text) for text in ["42", "null", "007", "N/A", "2024-01-05"]),
]
SHAPES = {
    "messages": lambda q, a: {"messages": talk(q, a)},
    "parts": lambda q, a: {
        "messages": talk(*([{"type": "text", "text": text}] for text in (q, a))),
        "tools": None,
    },
    "sharegpt": lambda q, a: {
        "conversations": [
            {"from": who, "value": text}
            for who, text in [("gpt", "Welcome!"), ("human", q), ("gpt", a), ("human", "Thanks.")]
        ]
    },
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "answer": lambda q, a: {"Question ": q, "ANSWER": a},
    "input": lambda q, a: {"input": talk(q), "output": a},
    "chats": lambda q, a: {"prompt": talk(q), "completion": talk(q, a)[1:]},
    "log": lambda q, a: {
        "request": {"messages": talk(q)},
        "response": {"choices": [{"message": talk(q, a)[1]}]},
    },
}


def as_csv(records, **dialect):
    text = io.StringIO()
    cells = [[x if isinstance(x, str) else json.dumps(x) for x in r.values()] for r in records]
    csv.writer(text, lineterminator="\n", **dialect).writerows([records[0], *cells])
    return text.getvalue()


def as_parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


TEXTS = {
    "jsonl": lambda records: "".join(json.dumps(r, ensure_ascii=False) + "\n" for r in records),
    "json": lambda records: json.dumps(records, indent=2),
    "lines.json": lambda records: "\n".join(map(json.dumps, records)),
    "csv": as_csv,
    "semicolons.csv": lambda records: as_csv(records, delimiter=";"),
    "excel.csv": lambda records: "sep=;\n" + as_csv(records, delimiter=";"),
    "spaced.csv": lambda r: as_csv(r, delimiter="^", quoting=csv.QUOTE_ALL).replace("^", ", "),
    "tsv": lambda records: as_csv(records, delimiter="\t"),
}
FILES = {name: lambda r, f=f: f(r).encode() for name, f in TEXTS.items()} | {"parquet": as_parquet}


def expected(pairs):
    tokenizer = target()[0]
    for q, a in pairs:
        prompt = tokenizer.apply_chat_template(talk(q), add_generation_prompt=True)["input_ids"]
        reply = tokenizer.encode(f"{a}<|im_end|>") if a else []
        yield {"input_ids": prompt + reply, "loss_mask": [0] * len(prompt) + [1] * len(reply)}


def records_of(path):
    return list(read_source(path, record_hints(DataSettings())))


def saved(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_in_every_format(tmp_path, shape):
    records = [SHAPES[shape](*pair) for pair in PAIRS]
    paths = []
    for suffix, encode in FILES.items():
        paths.append(saved(tmp_path, f"a.{suffix}", encode(records)))
        paths.append(saved(tmp_path, f"a.{suffix}.gz", gzip.compress(encode(records))))
    samples = dumped(tmp_path, *paths)
    wanted = [*expected(PAIRS)]
    for index, path in enumerate(paths):
        assert samples[index * len(wanted) : (index + 1) * len(wanted)] == wanted, path.name
    assert len(samples) == len(paths) * len(wanted)


@pytest.mark.parametrize("suffix", TEXTS)
def test_a_file_as_windows_saves_it(tmp_path, suffix):
    text = TEXTS[suffix]([SHAPES["alpaca"](*pair) for pair in PAIRS])
    path = saved(tmp_path, f"A.{suffix.upper()}", f"\ufeff\n{text}\n \n".replace("\n", "\r\n"))
    assert dumped(tmp_path, path) == [*expected(PAIRS)]


def test_prompts_alone(tmp_path):
    prompts = [q for q, _ in PAIRS]
    files = [saved(tmp_path, "a.txt", "\n\n".join(prompts)), write(tmp_path / "b.jsonl", prompts)]
    files.append(write(tmp_path / "c.jsonl", [{"turns": [q]} for q in prompts]))
    assert dumped(tmp_path, *files) == [*expected((q, "") for q in prompts)] * 3
    with refused(naming=[ChatCause.NO_REPLY_TO_KEEP, "a.txt:1", "a.txt:3"]):
        dumped(tmp_path, files[0], replies="keep")


def test_folders_and_globs_are_read_in_order_and_once(tmp_path):
    folder = tmp_path / "logs [old]"
    (folder / "b").mkdir(parents=True)
    for name, pair in zip(["a.jsonl", "b/c.log.1", ".hidden.jsonl", "x.md"], PAIRS, strict=False):
        write(folder / name, [SHAPES["log"](*pair)])
    assert dumped(tmp_path, folder, tmp_path / "*" / "a.*") == [*expected(PAIRS[:2])]


def test_tools_agree_between_shapes_and_parquet_adds_no_keys(tmp_path):
    def tool(name):
        return {"name": "f", "parameters": {"properties": {name: {"type": "number", "max": 2}}}}

    def openai(name):
        call = {"id": "call_1", "function": {"name": "f", "arguments": json.dumps({name: 1})}}
        turns = [{"role": "developer", "content": "Be exact."}, *talk("Go.", None)]
        turns[-1]["tool_calls"] = [call]
        turns += [{"role": "tool", "content": "3"}, {"role": "assistant", "content": "Three."}]
        return {"tools": [{"type": "function", "function": tool(name)}], "messages": turns}

    def sharegpt(name):
        call = json.dumps({"name": "f", "arguments": {name: 1}})
        turns = [("human", "Go."), ("function_call", call), ("observation", "3"), ("gpt", "Three.")]
        turns = [{"from": who, "value": text} for who, text in turns]
        return {"system": "Be exact.", "tools": json.dumps([tool(name)]), "conversations": turns}

    first = dumped(tmp_path, write(tmp_path / "a.jsonl", map(openai, "za")))
    assert json.dumps(tool("z")) in target()[0].decode(first[0]["input_ids"])
    assert dumped(tmp_path, write(tmp_path / "b.jsonl", map(sharegpt, "za"))) == first
    assert dumped(tmp_path, saved(tmp_path, "c.parquet", as_parquet([*map(openai, "za")]))) == first


def test_raw_text_and_ready_tokens(tmp_path):
    ready = {"input_ids": [7, 8, 9, 10], "loss_mask": [0, 0, 1, 1]}
    text = {"input_ids": target()[0].encode("Once upon"), "loss_mask": [1] * 9}
    path = write(tmp_path / "a.jsonl", [ready, {"text": "Once upon"}])
    assert dumped(tmp_path, path) == [ready, text]


def test_an_instruction_is_joined_with_its_input(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"instruction": "Add.", "input": "1 2", "response": 3}])
    assert dumped(tmp_path, path) == [*expected([("Add.\n\n1 2", "3")])]


def test_an_unknown_shape_names_its_columns_and_can_be_mapped(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"Ask": q, "Tell": a} for q, a in PAIRS])
    with refused(naming=["'ask', 'tell'", "data.prompt_column", "a.jsonl:1"]):
        dumped(tmp_path, path)
    with refused("data.reply_column", DataFault.UNKNOWN_COLUMN, naming=["'tel'", "'tell'"]):
        dumped(tmp_path, path, prompt_column="Ask", reply_column="tel")
    assert dumped(tmp_path, path, prompt_column="Ask", reply_column="tell") == [*expected(PAIRS)]


def test_a_hub_dataset_is_read_by_name_config_and_split(tmp_path, monkeypatch):
    pytest.importorskip("datasets")
    monkeypatch.chdir(tmp_path)  # datasets takes a local folder of the same name for the Hub's.
    (folder := tmp_path / "org" / "chats").mkdir(parents=True)
    for split, pairs in [("train", PAIRS[:2]), ("test", PAIRS[2:])]:
        saved(folder, f"{split}.parquet", as_parquet([SHAPES["messages"](*p) for p in pairs]))
    assert dumped(tmp_path, "hub:org/chats", "hub:org/chats:default:test") == [*expected(PAIRS)]
    with refused(cause=FileCause.UNREADABLE, naming=["hub:org/chats::none"]):
        dumped(tmp_path, "hub:org/chats::none")


def short_id(value):
    return value[:20] if isinstance(value, str) else type(value).__name__


@pytest.mark.parametrize(
    ("name", "content", "cause", "named"),
    [
        ("a.docx", "x", FileCause.NO_DATA_FILE, ".jsonl"),
        ("a.xlsx", "x", FileCause.UNREADABLE, "a.xlsx"),
        ("a.jsonl.zst", "x", FileCause.UNREADABLE, "a.jsonl.zst"),
        ("a.jsonl.xz", lzma.compress(b'"Hi"\n' * 99)[:-9], FileCause.UNREADABLE, "a.jsonl.xz"),
        ("a.txt", "\u4f60\u597d\u4f60\u597d".encode("utf-16"), FileCause.NOT_UTF8, "a.txt"),
        ("a.csv", "prompt\nHi".encode("utf-16"), FileCause.NOT_UTF8, "a.csv"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": "b",\n}]', FileCause.NOT_JSON, "a.json:4:"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "b"},\n', FileCause.NOT_JSON, "a.json:3:"),
        ("a.csv", 'prompt\nHi\n"Open\nquote\n', FileCause.UNCLOSED_QUOTE, "a.csv:3:"),
        ("a.jsonl", '[\n{"prompt": "a"}\n]', FileCause.NOT_JSON_LINES, "a.jsonl"),
        ("a.csv", "prompt,Prompt\na,b\n", FileCause.DUPLICATE_COLUMN, "a.csv:1:"),
        ("a.jsonl.gz", gzip.compress(b'"Hi"\n' * 99)[:-12], FileCause.UNREADABLE, "a.jsonl.gz"),
        ("a.parquet", "text", FileCause.UNREADABLE, "a.parquet"),
    ],
    ids=short_id,
)
def test_an_unreadable_file_is_named_with_the_cause(tmp_path, name, content, cause, named):
    with refused(cause=cause, naming=[named]):
        dumped(tmp_path, saved(tmp_path, name, content))


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("a.jsonl", '{"prompt": "é"}'.encode("cp1252"), [ChatCause.NOT_UTF8, "a.jsonl:1"]),
        ("a.csv", "prompt\nHi, you\n", [ReadCause.EXTRA_CELLS, "a.csv:2"]),
        ("a.jsonl", '{"prompt": null, "response": "a"}', [FormatCause.REPLY_WITHOUT_PROMPT]),
    ],
    ids=short_id,
)
def test_a_file_without_a_usable_record_is_refused(tmp_path, name, content, named):
    with refused("data.path", DataFault.TOO_MANY_UNUSABLE, naming=named):
        dumped(tmp_path, saved(tmp_path, name, content))


def test_an_empty_file_is_refused(tmp_path):
    with refused(cause=DataFault.NO_RECORDS, naming=["data.path"]):
        dumped(tmp_path, saved(tmp_path, "a.jsonl", ""))


def test_a_missing_file_names_the_setting(tmp_path):
    with refused(setting="data.path", cause=FileCause.MISSING, naming=["none.jsonl"]):
        dumped(tmp_path, tmp_path / "none.jsonl")


def test_an_oversized_record_is_refused_unparsed(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD_CHARS", 100)
    path = write(tmp_path / "a.jsonl", ["x" * 1000, "Hi"])
    [skipped] = load(configure(tmp_path, path, data={"max_skipped": 0.5})).census.skipped
    assert (skipped.cause, skipped.places) == (ReadCause.TOO_LARGE, (f"{path}:1",))
    for size in (101, 2_000_000):
        with refused(cause=FileCause.RECORD_TOO_LARGE, naming=["b.json:1:", "16 MiB"]):
            dumped(tmp_path, saved(tmp_path, "b.json", json.dumps(["Hi", "x" * size])))


def test_a_json_array_is_read_in_pieces_with_its_lines(tmp_path):
    records = [{"prompt": "é]," * (i % 900)} for i in range(1000)]
    path = saved(tmp_path, "a.json", json.dumps(records, indent=1))
    places = [f"{path}:{2 + 3 * i}" for i in range(1000)]
    assert records_of(path) == [*zip(places, records, strict=True)]


def test_a_long_json_file_of_pairs_has_none_split_into_two_prompts(tmp_path):
    pairs = [[f"Question {i}", "word " * 200] for i in range(3000)]
    path = write(tmp_path / "a.json", pairs)
    assert [record for _, record in records_of(path)] == pairs


def test_a_nan_or_a_bad_byte_in_a_json_file_spoils_no_other_record(tmp_path):
    content = b'[{"prompt": "Hi", "input": NaN},\n{"prompt": "\xe9"},\n{"prompt": "Bye"}]'
    path = saved(tmp_path, "a.json", content)
    assert dumped(tmp_path, path, max_skipped=0.5) == [*expected([("Hi", ""), ("Bye", "")])]


WORDS = st.sampled_from(
    "messages conversations request response choices message delta role content from value user "  # noqa: SIM905
    "assistant tool tools tool_calls function name arguments prompt output input turns text system "
    "type tool_use tool_result reasoning thinking custom_id body chosen weight token_ids usage "
    "columns data prompts 0 labels "
    "input_ids loss_mask history made_with samples version chat_template_kwargs \ud800".split()
)
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=6,
)


@st.composite
def spoilt(draw, value):
    """`value`, with one part of it, at any depth, replaced by junk."""
    if not (value and isinstance(value, dict | list)) or draw(st.integers(0, 4)) == 0:
        return draw(JUNK)
    key = draw(st.sampled_from([*value] if isinstance(value, dict) else range(len(value))))
    value = value.copy()
    value[key] = draw(spoilt(value[key]))
    return value


GOOD = [shape("Hi", "Hello") | {"tools": [{"name": "f"}]} for shape in SHAPES.values()]
GOOD += [{"input_ids": [1, 2, 3], "loss_mask": [0, 1, 1]}, {"text": "Hi you"}, {"turns": ["Hi"]}]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(GOOD).flatmap(spoilt), max_size=8), st.booleans())
def test_any_record_is_either_used_or_counted(tmp_path_factory, records, keep):
    folder = tmp_path_factory.mktemp("junk")
    path = write(folder / "a.jsonl", [*records, GOOD[0]])
    data = {"max_skipped": 1, "replies": "keep" if keep else "regenerate"}
    corpus = load(configure(folder, path, data=data))
    corpus.dump(folder / "dump")
    skipped = sum(s.count for s in corpus.census.skipped)
    assert len((folder / "dump").read_text().splitlines()) + skipped == corpus.census.records
    assert corpus.census.records >= len(records) + 1
