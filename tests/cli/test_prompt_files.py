"""Prompt files as people save them. Any bytes give records, or one clear error."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanoserve.cli import text_file
from nanoserve.cli.prompt_file import read_records
from nanoserve.refusals import BadInput

TWO = [{"id": "1", "prompt": "Hello, you"}, {"id": "2", "prompt": 'Two "lines"\nof text; yes'}]
CSV = 'id,prompt\n1,"Hello, you"\n2,"Two ""lines""\nof text; yes"\n'
TEXTS = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff"))


def read(name, data, form=None, key="", encoding="utf-8", copied=""):
    data = data.encode() if isinstance(data, str) else data
    return read_records(
        name, text_file.decode(name, data, encoding), form, key.split(), copied.split()
    )


def fields(*arguments, **options):
    return [record.fields for record in read(*arguments, **options)]


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        'sep=;\nid;prompt\n1;Hello, you\n2;"Two ""lines""\nof text; yes"',
        'id\tprompt\n1\tHello, you\n\t\n2\t"Two ""lines""\nof text; yes"\n\n',
        'My prompts,\n\n"id","prompt",\n1,"Hello, you",\n2,"Two ""lines""\nof text; yes",\n,,\n',
        'id, prompt\n1, "Hello, you"\n2, "Two ""lines""\nof text; yes"\n',
        CSV.replace("\n2,", "\n\ufeffid,prompt\n2,"),
    ],
    ids=["plain", "Windows", "semicolons", "tabs", "a title", "padded", "two files joined"],
)
def test_a_table(text):
    assert fields("a.csv", text) == fields("A.TSV", text) == fields("-", text, "csv") == TWO


def test_a_table_of_one_column_and_one_in_another_encoding():
    assert [r.prompt for r in read("a.csv", 'Prompt\nYes, no\n"a\nb"')] == ["Yes, no", "a\nb"]
    data = "prompt;id\ncafé;1".encode("cp1252")
    with pytest.raises(ValueError, match="line 2.*--input-encoding"):
        read("a.csv", data)
    assert read("a.csv", data, encoding="cp1252")[0].prompt == "café"


def test_a_header_of_two_lines_and_a_tsv_without_quoting():
    assert fields("a.csv", '"long\nname",prompt\n1,a') == [{"long\nname": "1", "prompt": "a"}]
    assert read("a.tsv", 'id\tprompt\n1\t"Hello" she said')[0].prompt == '"Hello" she said'


@pytest.mark.parametrize(
    "text",
    [
        "question,answer\nWhy?,Because",
        "the question, the answer\nWhy is it?, It just is",
        "My own questions\n\nquestion;answer\nWhy?;Because",
        "the question\tthe answer\nWhy?\tBecause",
        "question\nWhy?",
        "question,answer\nWhich; a; b; c?,b",
        'the question\n"Why,\nthen?"',
        "id,type,question\n1,prompt,What?\n2,answer,Why?",
    ],
)
def test_a_table_without_the_column_is_refused_with_both_ways_out(text):
    with pytest.raises(BadInput, match="question'.*--prompt-key.*--input-format text"):
        read("a.csv", text)
    lines = [line for line in text.split("\n") if line]
    assert [record.prompt for record in read("a.csv", text, form="text")] == lines


@pytest.mark.parametrize("name", ["-", "a.jsonl.1"])
@pytest.mark.parametrize(
    "text", ['{"q": "1+1?", "answer": "2"}', "prompt\tanswer\n1+1?\t2", "answer,Prompt\n2,1+1?"]
)
def test_keys_in_a_file_whose_name_gives_no_format(name, text):
    with pytest.raises(BadInput, match="--input-format jsonl, csv or text"):
        read(name, text)
    assert fields(name, text, form="text") == fields("a.txt", text)
    assert len(read(name, "Define quick, prompt, fast\n" + text)) > 1


def test_a_csv_that_has_only_sentences_is_a_list_of_prompts():
    text = "Say hello\nDefine quick, prompt, fast\nBye"
    assert [record.prompt for record in read("a.csv", text)] == text.split("\n")


ALPACA = [
    {"instruction": "Name a cat.", "input": "", "output": "Tom"},
    {"instruction": "Translate.", "input": "a", "output": "un"},
]
ALPACA_FILES = {
    "a.json": json.dumps(ALPACA),
    "b.json": json.dumps([{"instruction": "Name a cat.", "output": "Tom"}, ALPACA[1]]),
    "a.csv": "Instruction,input,output\nName a cat.,,Tom\nTranslate.,a,un",
}


@pytest.mark.parametrize("name", ALPACA_FILES)
def test_a_filled_input_is_left_out_only_if_that_is_asked_for(name):
    def prompts(**options):
        return [record.prompt for record in read(name, ALPACA_FILES[name], **options)]

    with pytest.raises(BadInput, match="(item 2|line 3): 'input'.*--prompt-key.*--copy-key input"):
        prompts(key="instruction")
    assert prompts(key="instruction input") == ["Name a cat.", "Translate.\n\na"]
    assert prompts(key="instruction", copied="input") == ["Name a cat.", "Translate."]
    with pytest.raises(BadInput, match="has the key 'inptu'"):
        prompts(key="instruction inptu", copied="input")


def test_a_context_counts_as_a_part_unless_the_prompt_is_called_so():
    with pytest.raises(BadInput, match="'context' would not reach"):
        read("a.json", '{"question": "Who?", "context": "Tom did."}', key="question")
    assert read("a.json", '{"prompt": "Who?", "context": "Tom did."}')[0].prompt == "Who?"


def test_a_conversation_that_ends_with_its_answer():
    messages = [{"role": "user", "content": "1+1?"}, {"role": "assistant", "content": "2"}]
    with pytest.raises(BadInput, match='line 1: .*assistant.*"answer"'):
        read("a.jsonl", json.dumps({"messages": messages}))
    assert read("a.jsonl", json.dumps({"messages": messages + messages[:1]}))


def zipped(data):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("sheet.xml", data)
    return file.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize(
    "name, pack",
    [
        ("a.jsonl.gz", gzip.compress),
        ("-", gzip.compress),
        ("a.jsonl.bz2", bz2.compress),
        ("a.csv.xz", lzma.compress),
        ("a.xlsx", zipped),
        ("a.parquet", lambda data: b"PAR1\x15\x04\x15\x0e\x12\0\0" + data + b"\x9c\x01\0\0PAR1"),
    ],
)
def test_a_file_that_is_not_text_is_not_blamed_on_its_encoding(name, pack, encoding):
    with pytest.raises(BadInput, match="not text. Unpack.*Parquet") as refusal:
        read(name, pack(b'{"prompt": "a"}'), encoding=encoding)
    assert "cp1252" not in str(refusal.value)


@pytest.mark.parametrize("indent", [None, 2])
def test_json_as_an_array_or_as_objects(indent):
    assert fields("a.json", json.dumps(TWO, indent=indent)) == TWO
    assert fields("a.json", "\n".join(json.dumps(row, indent=indent) for row in TWO)) == TWO


def test_null_is_absent_and_any_key_can_hold_the_prompt():
    messages = [{"role": "user", "content": "b"}]
    lines = [{"prompt": "a", "messages": None}, {"prompt": None, "messages": messages}]
    assert [record.prompt for record in read("a.json", json.dumps(lines))] == ["a", messages]
    lines = [{"q": "a", "prompt": "carried"}, {"q": messages}]
    assert [r.prompt for r in read("a.json", json.dumps(lines), key="q")] == ["a", messages]


def test_joined_text_files():
    assert [record.prompt for record in read("a.txt", "\ufeffa\r\n\ufeffb\n")] == ["a", "b"]


@pytest.mark.parametrize("key", ["max_tokens", "Temperature", "temprature", "system", "tools", "n"])
def test_a_key_that_was_meant_for_the_model_is_refused_unless_it_is_to_be_copied(key):
    files = {"a.jsonl": json.dumps({"prompt": "a 0", key: 0}), "a.csv": f"prompt,{key}\na 0,0"}
    for name, text in files.items():
        with pytest.raises(BadInput, match=f"'{key}' would not.*sampling_params.*--copy-key {key}"):
            read(name, text)
        (record,) = read(name, text, copied=key)
        assert key in record.fields and not record.options
    assert read("a.jsonl", json.dumps({"prompt": "a", key: None, "answer": 1}))


@pytest.mark.parametrize(
    "name, text, options, message",
    [
        ("a.csv", "id,prompt\n1,Hello, you", {}, "line 2 has 3 cells for 2"),
        ("a.csv", 'id,prompt\n1,a\n2,"open\n3,b', {}, "line 3.*quotes"),
        ("a.csv", "id,prompt\n1,", {}, "line 2.*empty"),
        ("a.csv", "prompt,prompt\n1,2", {}, "same name"),
        ("a.csv", "id,question\n1,a", {"key": "q"}, "'id', 'question'"),
        ("a.json", '[{"prompt": "a"},\n{"question": "b"}]', {}, "item 2.*'question'"),
        ("a.json", "[" * 50_000, {}, "not JSON"),
        ("a.json", '{"prompt": "a", "sampling_params": 1}', {}, "sampling_params"),
        ("a.txt", "a", {"key": "q"}, "--input-format"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_is_ambiguous_is_refused(name, text, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read(name, text, **options)


def test_an_input_without_end(monkeypatch):
    class Endless(io.RawIOBase):
        def read(self, size):
            return b"y" * size

    monkeypatch.setattr(text_file, "MAX_PIPED_BYTES", 2**20)
    monkeypatch.setattr("sys.stdin", type("Stdin", (), {"buffer": Endless()}))
    with pytest.raises(ValueError, match="not ended after 1 MiB"):
        text_file.read_text("-")


PIECES = st.sampled_from(
    [*'{}[]",;:\n\r\t |\ufeff1', "prompt", '"prompt"', "null", "sampling_params"]
)


@given(
    st.sampled_from(["a.txt", "a.json", "a.csv"]),
    st.binary() | st.lists(PIECES, max_size=30).map("".join),
)
def test_any_bytes_give_records_or_one_clear_error(name, data):
    try:
        records = read(name, data)
    except BadInput as error:
        assert str(error).startswith(name)
    else:
        assert all(isinstance(record.prompt, str | list) for record in records)


@given(st.lists(TEXTS.filter(str.strip), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_whatever_the_standard_library_writes_is_read_back(prompts, delimiter):
    rows = [{"id": str(i), "prompt": prompt} for i, prompt in enumerate(prompts)]
    file = io.StringIO()
    writer = csv.DictWriter(file, ["id", "prompt"], delimiter=delimiter)
    writer.writeheader(), writer.writerows(rows)
    assert fields("a.csv", file.getvalue()) == rows
    assert fields("a.json", json.dumps(rows, ensure_ascii=False)) == rows


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_bad_byte_is_blamed_and_a_real_replacement_character_is_not(encoding):
    data = "a \ufffd\nb\r\nc\n".encode(encoding) + b"\xff\xdc\xff\xff"
    with pytest.raises(ValueError, match="line 4"):
        read("a.txt", data)
