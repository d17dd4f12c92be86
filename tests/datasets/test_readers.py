import codecs
import csv
import gzip
import io
import json
import tracemalloc
from pathlib import Path
from random import Random
from unittest.mock import patch

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_agentrft.datasets import check_dataset
from airflow_agentrft.datasets.read import json_stream, limits, text
from airflow_agentrft.errors import InvalidInputError

ROWS = [
    {"prompt": "Plain", "completion": "ASCII first"},
    {"prompt": "Café, or “thé”?", "completion": 'Say "tea"; it costs 3 €'},
    {"prompt": "Two\nlines", "completion": "007"},
]


def jsonl(rows=ROWS, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows)


def table(rows=ROWS, header=None, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([header or list(rows[0]), *([row[name] for name in rows[0]] for row in rows)])
    return out.getvalue()


def parquet(rows=ROWS):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), out)
    return out.getvalue()


SAVED_AS = {
    "byte-order mark": ("a.jsonl", jsonl().encode("utf-8-sig")),
    "in the middle": ("a.jsonl", b"".join(jsonl([row]).encode("utf-8-sig") for row in ROWS)),
    "UTF-16": ("a.jsonl", jsonl(end="\r\n").encode("utf-16")),
    "is UTF-16": ("a.jsonl", jsonl().encode("utf-16-be")),
    "UTF-32": ("a.jsonl", jsonl().encode("utf-32")),
    "carriage returns": ("a.jsonl", jsonl(end="\r")),
    "blank lines": ("a.jsonl", "\n" + jsonl(end="\n \r\n")),
    "end-of-file mark": ("a.jsonl", jsonl() + "\x1a"),
    "JSON array": ("a.jsonl", json.dumps(ROWS)),
    "is a JSON array": ("a.jsonl", json.dumps(ROWS, indent=2, ensure_ascii=False)),
    "several lines": ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
    "gzip": ("a.jsonl.gz", gzip.compress(jsonl().encode())),
    "with gzip": ("a.jsonl", gzip.compress(jsonl().encode("utf-16"))),
    "another case": ("a.jsonl", jsonl().replace('"prompt"', '" Prompt"')),
    "semicolons": ("a.csv", table(delimiter=";")),
    "tabs": ("a.txt", table(delimiter="\t").encode("utf-16")),
    "above its header": ("a.csv", "Support prompts, May\r\n,\r\n" + table()),
    "lines above": ("a.csv", "sep=;\r\n" + table(delimiter=";")),
    "has lines above": ("a.csv", "Prompt\n" + table()),
    "with spaces": ("a.csv", table(header=["PROMPT ", "completion"])),
    "after its separators": ("a.csv", table(quoting=csv.QUOTE_ALL).replace('","', '", "')),
    "repeats its header": ("a.csv", table(ROWS[:1]) + table(ROWS[1:])),
    "uneven length": ("a.csv", table().replace("007", "007,,")),
    "is CSV": ("a.jsonl", table()),
    "is Parquet": ("a.jsonl", parquet()),
}


@pytest.mark.parametrize("technique", ["SFT", "AgentRFT"])
@pytest.mark.parametrize("cause", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_clean_rows(check, rows_of, cause, technique):
    name, content = SAVED_AS[cause]
    report = check(content, technique, name)
    assert (report.errors, report.rows) == ([], 3)
    assert rows_of(report.usable_uri) == ROWS
    (warning,) = report.warnings
    assert cause in warning
    assert Path(report.source).read_bytes() == (content.encode() if isinstance(content, str) else content)


@pytest.mark.parametrize(
    ("technique", "name", "content"),
    [
        ("SFT", "a.jsonl", jsonl(end="\r\n")),
        ("SFT", "part-00000", jsonl().rstrip()),
        ("AgentRFT", "a.jsonl", jsonl()),
        ("AgentRFT", "a.json", json.dumps(ROWS, indent=2)),
        ("AgentRFT", "a.csv", table()),
        ("AgentRFT", "a.csv", 'prompt\n"a; b, c"\nd; e\n"{""task"": 1}"\n'),
        ("AgentRFT", "a.csv", ",prompt\n0,a\n1,b\n2,c\n"),
        ("AgentRFT", "a.parquet", parquet()),
    ],
)
def test_a_file_that_sagemaker_reads_is_not_copied(check, technique, name, content):
    report = check(content, technique, name)
    assert (report.errors, report.warnings, report.rows, report.usable_uri) == ([], [], 3, report.source)


def test_a_table_without_a_prompt_column_keeps_its_first_column_first(check, rows_of):
    report = check("task;kind\nFly, then drive;trip\nWalk;other\n", "AgentRFT", "a.csv")
    assert "takes the first column, 'task'" in report.warnings[0]
    assert [next(iter(row.values())) for row in rows_of(report.usable_uri)] == ["Fly, then drive", "Walk"]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_table_of_one_column_gains_no_cell_and_no_row(check, rows_of, end):
    report = check(end.join(["Prompt", '"Fly, then drive, please"', "a;b", ""]), "AgentRFT", "a.csv")
    assert rows_of(report.usable_uri) == [{"prompt": "Fly, then drive, please"}, {"prompt": "a;b"}]


def test_roles_in_another_case_are_respelt_and_the_text_is_not(check, rows_of):
    saved = [{"Role": "User ", "content": "User"}, {"role": "ASSISTANT", "Content": " Hi"}]
    clean = [{"role": "user", "content": "User"}, {"role": "assistant", "content": " Hi"}]
    report = check([{"messages": clean}, {"messages": saved}])
    assert (report.errors, report.duplicates, rows_of(report.usable_uri)) == ([], 1, [{"messages": clean}] * 2)


def test_a_copy_keeps_numbers_as_they_were_written(check):
    line = b'{"prompt": "a", "completion": "b", "id": 123456789012345678901234567890, "price": 1.10}\n'
    assert Path(check(codecs.BOM_UTF8 + line).usable_uri).read_bytes() == line


def test_an_accent_far_into_the_file_or_in_an_extra_field_is_found(check, rows_of):
    rows = [{"prompt": f"q{n}", "completion": "a", "note": "é" if n == 9000 else ""} for n in range(9001)]
    assert "line 9001: the text is not UTF-8" in check(jsonl(rows).encode("cp1252")).errors[0]
    assert rows_of(check(jsonl(rows).encode("cp1252"), encoding="cp1252").usable_uri) == rows


@pytest.mark.parametrize(
    ("save", "line"), [(jsonl, 2), (table, 3), (lambda rows: json.dumps(rows, indent=0, ensure_ascii=False), 8)]
)
@pytest.mark.parametrize(("answer", "codec"), [("Dziękuję", "cp1250"), ("Привет", "cp1251"), ("表示", "shift_jis")])
def test_a_code_page_is_never_guessed(check, rows_of, save, line, answer, codec):
    rows = [ROWS[0], {"prompt": "Say it", "completion": answer}]
    (error,) = check(save(rows).encode(codec)).errors
    assert (f"line {line}: the text is not UTF-8" in error, "`encoding`" in error) == (True, True)
    assert rows_of(check(save(rows).encode(codec), encoding=codec).usable_uri) == rows


@pytest.mark.parametrize("codec", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_outranks_the_named_encoding(check, rows_of, codec):
    assert rows_of(check(jsonl().encode(codec), encoding="cp1250").usable_uri) == ROWS


@pytest.mark.parametrize("name", ["polish", "base64"])
def test_an_unknown_encoding_is_refused(check, name):
    with pytest.raises(InvalidInputError, match=f"encoding is '{name}'"):
        check(jsonl(), encoding=name)


@pytest.mark.parametrize(
    "content",
    [
        "question\nBook a flight\nPrompt\nWhere is it\n",
        "question\n\nBook a flight\n\nPrompt\n\nWhere is it\n",
        "question\nPrompt\nWhere is it\n",
        "question,id\nBook a flight,\nPrompt,2\n",
        "task;kind\nFly;Prompt\n",
        "My tasks\nPrompt\nFly\n",
    ],
)
def test_a_cell_that_says_prompt_does_not_drop_the_rows_above_it(check, content):
    (error,) = check(content, "AgentRFT", "a.csv").errors
    assert "'Prompt' could be the header or a value" in error


@pytest.mark.parametrize("above", ["Prompt\n\n", "My tasks\n", "# Exported: today\n# By: me\n", "My tasks\nMay\n\n"])
def test_a_title_above_the_header_is_no_row(check, rows_of, above):
    report = check(f"{above}Prompt;id\nFly;1\n", "AgentRFT", "a.csv")
    assert rows_of(report.usable_uri) == [{"prompt": "Fly", "id": "1"}]


@pytest.mark.parametrize("above", ["Tasks\n\n", "sep=;\n", "# Exported: today\n# By: me\n"])
def test_a_table_of_one_column_may_have_a_title(check, rows_of, above):
    assert rows_of(check(f"{above}Prompt\nFly\n", "AgentRFT", "a.csv").usable_uri) == [{"prompt": "Fly"}]


def test_a_row_of_an_array_keeps_its_text_and_its_line(check):
    row = r'{"prompt": "NaN} \ud83d", "completion": "\\udc", "score": NaN, "price": 1.10, "id": 123456789012345678901}'
    report = check(f"[\n\n{row}]")
    assert Path(report.usable_uri).read_text() == f"{row}\n"
    assert "line 3: the row holds NaN" in report.warnings[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "holds no rows"),
        ("a.jsonl", "\n\n", "holds no rows"),
        ("a.json", "[]", "holds no rows"),
        ("a.csv", "prompt\n", "holds no rows"),
        ("a.jsonl", "My prompts\n" + jsonl(), "line 1: this is not a JSON object"),
        ("a.jsonl", str(ROWS[0]), "line 1: this is a Python dict"),
        ("a.jsonl", jsonl(end=",\n"), "line 1: more follows the row"),
        ("a.jsonl", jsonl()[:-9], "line 3: this is not valid JSON"),
        ("a.jsonl", jsonl().encode() + jsonl().encode("cp1252"), "line 5: the text is not UTF-8"),
        ("a.jsonl", jsonl().encode("utf-16")[:-1], "line 3: the text is not UTF-16"),
        ("a.jsonl", jsonl().encode("utf-8-sig") + b"\xe9\n", "line 4: the text is not UTF-8"),
        ("a.json", '[{"prompt": "a"},\n"b"]', "line 2: the row is text"),
        ("a.json", '[{"prompt": "a"},\n]', "line 2: a value is missing. Remove any comma"),
        ("a.jsonl", gzip.compress(jsonl().encode(), mtime=0)[:-12], "gzip data is damaged or cut short"),
        ("a.json", json.dumps(ROWS)[:-1], "never closed"),
        ("a.json", json.dumps(ROWS, indent=1).replace("},", "}"), "line 6: a comma is missing"),
        ("a.json", json.dumps(ROWS) * 2, "more follows the JSON array"),
        ("a.csv", "prompt\nFly,42\n", "line 2: the row has 2 cells, but the header has 1"),
        ("a.csv", 'prompt\na\n"b\nc\n', "line 3: a quote is not closed"),
        ("a.csv", "prompt,id\n,1\n,2\n", "'prompt' is empty (2 rows). No row is fit"),
        ("a.csv", "prompt,prompt\na,b\n", "two columns are named 'prompt'"),
        ("a.csv", "My tasks\ntask,id\na,1\nb,2\n", "line 1: this is either a title or a header"),
        ("a.csv", b"PK\x03\x04\x14\x00\x06\x00", "Excel workbook"),
        ("a.csv", "```csv\nprompt,id\na,1\n```\n", "line 1: it is wrapped in a Markdown code fence"),
        ("a.json", f"```\n{json.dumps(ROWS)}\n```", "line 1: it is wrapped in a Markdown code fence"),
        ("a.csv", "prompt\nFly, then drive\n", "Put double quotes around text that holds commas"),
        ("a.json", '[{"prompt": "a"},\n{"prompt":\n b}]', "line 3: this is not valid JSON"),
        ("a.parquet", parquet()[:-20], "Parquet data is damaged"),
        ("a.parquet", parquet([{"prompt": "a"}, {"prompt": None}]), "row 2: 'prompt' is null"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_an_ambiguous_or_broken_file_names_the_cause(check, name, content, message):
    report = check(content, "AgentRFT", name)
    assert message in report.errors[0]
    assert report.usable_uri == report.source


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.jsonl", '{"prompt": "', "x"), ("a.json", '[{"prompt": "', "x"), ("a.csv", 'prompt\n"', "x" * 99 + "\n")],
)
def test_a_row_past_the_length_limit_is_refused(check, monkeypatch, name, start, filler):
    monkeypatch.setattr(limits, "MAX_ROW_BYTES", limits.MIB)
    assert (
        "longer than the limit" in check(start + filler * (3 * limits.MIB // len(filler)), "AgentRFT", name).errors[0]
    )


@pytest.mark.parametrize("wrap", ["{0}\n{1}\n", "[{0},{1}]"])
@pytest.mark.parametrize(("depth", "passes"), [(limits.MAX_DEPTH, True), (limits.MAX_DEPTH + 1, False), (10**5, False)])
def test_nesting_has_an_exact_limit(check, wrap, depth, passes):
    deep = '{"prompt": "b", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"
    errors = check(wrap.format('{"prompt": "a", "x": []}', deep), "AgentRFT").errors
    assert ["nested deeper" in error for error in errors] == ([] if passes else [True])


@pytest.mark.parametrize(
    ("filler", "limit"),
    [
        (b"\n" * 1024, "blank lines"),
        (b" " * 1024, "longer than the limit"),
        (b"{}\n" * 341, "after 1,000 errors"),
    ],
    ids=["newlines", "spaces", "rows"],
)
def test_a_gzip_bomb_is_refused(check, filler, limit):
    bomb = gzip.compress(filler * 8192) * 1000
    assert limit in check(bomb).errors[-1]


def test_gzip_has_a_limit_on_its_ratio(check, monkeypatch):
    monkeypatch.setattr(limits, "GZIP_RATIO_FROM", limits.MIB)
    assert "times its size" in check(gzip.compress(b" " * 8 * limits.MIB)).errors[0]


@pytest.mark.parametrize("content", [gzip.compress(jsonl().encode()), parquet()], ids=["gzip", "parquet"])
def test_unpacked_size_has_a_limit(check, monkeypatch, content):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 100)
    assert "unpacks to more than the limit" in check(content).errors[0]


@pytest.mark.parametrize("save", [jsonl, json.dumps, table])
def test_a_file_is_streamed_and_so_is_its_copy(tmp_path, save):
    path = tmp_path / "a.jsonl"
    path.write_text(save([{"prompt": f"{n} " + "x" * 10_000} for n in range(2000)]), encoding="utf-8-sig")
    tracemalloc.start()
    try:
        report = check_dataset(str(path), "AgentRFT", destination=str(tmp_path / "clean"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (report.rows, report.usable_uri != report.source) == (2000, True)
    assert peak < path.stat().st_size / 3


WRITERS = {
    "lines": jsonl,
    "crlf": lambda rows: jsonl(rows, "\r\n\r\n"),
    "array": json.dumps,
    "indented": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    "bare returns": lambda rows: jsonl(rows, "\r"),
    "commas": table,
    "semicolons": lambda rows: table(rows, delimiter=";"),
}
CELLS = st.text(st.characters(codec="utf-8") | st.sampled_from('",;\t\r\n\\[]{}'), max_size=30).map(lambda s: f"<{s}")


@settings(max_examples=200)
@given(
    rows=st.lists(st.fixed_dictionaries({"prompt": CELLS, "completion": CELLS}), min_size=1, max_size=8),
    form=st.sampled_from(list(WRITERS)),
    codec=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]),
    packed=st.booleans(),
    chunk=st.integers(100, 200),
)
def test_rows_survive_any_way_of_saving_and_any_chunking(tmp_path_factory, rows, form, codec, packed, chunk):
    folder = tmp_path_factory.getbasetemp()
    content = WRITERS[form](rows).encode(codec)
    (folder / "saved").write_bytes(gzip.compress(content) if packed else content)
    with patch.object(text, "CHUNK_BYTES", chunk), patch.object(json_stream, "CHUNK_BYTES", chunk):
        report = check_dataset(str(folder / "saved"), "SFT", destination=str(folder / "clean"))
    assert report.errors == []
    assert [json.loads(line) for line in Path(report.usable_uri).read_bytes().splitlines()] == rows


def test_a_damaged_file_is_refused_or_its_copy_is_clean(tmp_path):
    random, accepted, refused = Random(0), set(), set()
    for cause, (name, saved) in SAVED_AS.items():
        content = saved.encode() if isinstance(saved, str) else saved
        for _ in range(16):
            at = random.randrange(len(content))
            junk = bytes(random.choices(b'ab",;{}[]\\\n\x00\xff', k=random.randrange(3)))
            (tmp_path / name).write_bytes(content[:at] + junk + content[at + random.randrange(1, 3) :])
            report = check_dataset(str(tmp_path / name), "AgentRFT", destination=str(tmp_path / "clean"))
            if report.errors:
                refused.add(cause)
                continue
            accepted.add(cause)
            again = check_dataset(report.usable_uri, "AgentRFT", destination=str(tmp_path / "again"))
            assert (again.errors, again.rows, again.usable_uri) == ([], report.rows, report.usable_uri)
    # Damage inside a value leaves a valid file, so a reader that refuses everything fails here.
    assert min(len(accepted), len(refused)) > len(SAVED_AS) / 2


@pytest.mark.parametrize("nested", [False, True])
def test_parquet_that_repeats_one_long_value_is_refused_before_it_is_unpacked(check, monkeypatch, nested):
    monkeypatch.setattr(limits, "MAX_ROW_BYTES", limits.MIB)
    values = pyarrow.DictionaryArray.from_arrays([None] + [0] * 63, ["x" * 2 * limits.MIB])
    if nested:
        values = pyarrow.ListArray.from_arrays(range(65), pyarrow.StructArray.from_arrays([values], ["content"]))
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a"] * 64, "more": values}), out, store_schema=False)
    tracemalloc.start()
    try:
        (error,) = check(out.getvalue(), "AgentRFT", "a.parquet").errors
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert ("row 2: the row is longer than the limit" in error, peak < 32 * limits.MIB) == (True, True)


def test_parquet_with_lists_structs_and_maps_is_read(check, rows_of):
    rows = [{"prompt": "a", "turns": [{"role": "user", "tags": ["x"]}], "none": []}] * 70
    columns = pyarrow.Table.from_pylist(rows).append_column(
        "map", pyarrow.array([[("k", "v")]] * 70, pyarrow.map_(pyarrow.string(), pyarrow.string()))
    )
    out = io.BytesIO()
    pyarrow.parquet.write_table(columns, out, row_group_size=30)
    assert rows_of(check(out.getvalue(), "AgentRFT").usable_uri) == [rows[0] | {"map": {"k": "v"}}] * 70


@pytest.mark.parametrize(
    ("above", "second"),
    [
        ("", "completion,prompt\nd,c\n"),
        ("", '\ufeff"prompt","completion"\nc,d\n'),
        ("", "Prompt,COMPLETION \nc,d\n"),
        ("", "completion,,prompt\nd,,c\n"),
        ("Export,May\n\n", "Export,June\n\nprompt,completion\nc,d\n"),
        ("Export,May\n\n", "prompt,completion\nc,d\n"),
    ],
)
def test_joined_tables_are_each_read_by_their_own_header(check, rows_of, above, second):
    report = check(f"{above}prompt,completion\na,b\n{second}", name="a.csv")
    assert rows_of(report.usable_uri) == [{"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": "d"}]


def test_joined_tables_with_two_separators_are_refused(check):
    (error,) = check("prompt,completion\na,b\nprompt;completion\nc, d;e\n", name="a.csv").errors
    assert "line 3: this header has another separator" in error
