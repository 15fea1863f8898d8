import datetime
import gzip
import json
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest

from paceline.config.schema import DataConfig
from paceline.data import read_rows
from paceline.errors import PacelineError

ROWS = [
    {"prompt": 'Café, "007";\nwho?', "answer": "007", "level": "1"},
    {"prompt": "What is €1 + €1?", "answer": "2.50", "level": "2"},
]
CSV = 'prompt,answer,level\n"Café, ""007"";\nwho?",007,1\nWhat is €1 + €1?,2.50,2\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CHAT = [{"role": "user", "content": "hi"}]


def separated(delimiter):
    return CSV.replace(",", delimiter).replace(f"Café{delimiter}", "Café,")


@pytest.fixture
def read(tmp_path):
    def read(content, name="rows.jsonl", required=(), **settings):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        data = DataConfig(train=str(tmp_path / name), **settings)
        return list(read_rows(data.train, data, required))

    return read


RESAVINGS = {
    "as it is": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16, big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16"), mtime=0),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("resave", RESAVINGS.values(), ids=RESAVINGS)
@pytest.mark.parametrize(("name", "text"), [("a.csv", CSV), ("a.jsonl", JSONL), ("a.txt", CSV)])
def test_a_resaved_file_reads_like_a_clean_one(read, resave, name, text):
    assert read(resave(text), name) == ROWS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("semicolons.csv", separated(";")),
        ("tabs.tsv", separated("\t")),
        ("tabs.csv", separated("\t")),
        ("hint.csv", "sep=;\n" + separated(";")),
        ("title.csv", "Question,,\nExported by the team, 2026\n,,\n" + CSV + ",,\n"),
        (
            "index.csv",
            ',prompt,answer,level,\n0,"Café, ""007"";\nwho?",007,1,\n1,What is €1 + €1?,2.50,2,',
        ),
        ("joined.csv", CSV.replace("What", "\ufeffprompt,answer,level\nWhat")),
        ("array.json", json.dumps(ROWS, indent=2)),
        ("wrapped.json", json.dumps({"version": 1, "data": ROWS})),
        ("lines.json", JSONL),
        ("pretty.jsonl", "\n".join(json.dumps(row, indent=1) for row in ROWS)),
    ],
)
def test_other_layouts_read_the_same(read, name, text):
    assert read(text, name) == ROWS


def test_a_json_array_larger_than_the_window_keeps_its_rows_and_lines(read):
    rows = [{"prompt": f"{n} " + "é" * 997} for n in range(1500)]
    assert read(json.dumps(rows), "a.json") == rows
    with pytest.raises(PacelineError, match=r"a\.json:4502: prompt is empty"):
        read(json.dumps([*rows, {"prompt": ""}], indent=1), "a.json")


@pytest.mark.parametrize(
    ("record", "prompt", "answer"),
    [
        ({" Question ": "q", "SOLUTION": "s"}, "q", "s"),
        ({"problem": "q", "solution": "worked", "answer": 0}, "q", 0),
        ({"question": "q", "solution": ["worked"], "final_answer": ["$2$"]}, "q", ["$2$"]),
        ({"question": "q", "solution": "worked", "ground_truth": "2"}, "q", "2"),
        ({"question": "q", "solution": "worked", "final_answer": []}, "q", "worked"),
        ({"prompt": CHAT, "reward_model": {"ground_truth": "7"}}, CHAT, "7"),
        ({"messages": [*CHAT, {"role": "assistant", "content": "hello"}]}, CHAT, "hello"),
        ({"prompt": [CHAT[0] | {"name": None}], "Ground Truth": " 1 "}, CHAT, "1"),
    ],
)
def test_common_columns_are_found_in_any_case(read, record, prompt, answer):
    (row,) = read([record], required=["answer"])
    assert (row["prompt"], row["answer"]) == (prompt, answer)


@pytest.mark.parametrize("cell", [json.dumps(CHAT).replace('"', '""'), repr(CHAT)])
def test_a_table_may_hold_a_chat_as_text(read, cell):
    assert read(f'prompt\n"{cell}"\n', "a.csv") == [{"prompt": CHAT}]


def test_columns_and_a_template_can_be_set(read):
    record = {"Text": "2+2", "gold": "4", "answer": "no", "Unit": "cm"}
    settings = {"prompt_column": "text", "answer_column": "gold"}
    (row,) = read([record], template=r"{{prompt}} in {{ unit }}, in \boxed{answer}", **settings)
    assert (row["prompt"], row["answer"]) == (r"2+2 in cm, in \boxed{answer}", "4")
    assert read([{"a": "{{b}}", "b": 2}], template="{{a}}+{{b}}")[0]["prompt"] == "{{b}}+2"
    assert read([{"prompt": CHAT}], template="{{prompt}}!")[0]["prompt"][0]["content"] == "hi!"


def test_rows_with_different_keys_load_alike(read):
    rows = read([{"prompt": "a", "answer": 7, "x": 1}, {"prompt": "b", "answer": "7", "y": [2]}])
    assert [(row["x"], row["y"]) for row in rows] == [(1, None), (None, [2])]


def test_parquet_patterns_lists_and_datasets_folders(tmp_path):
    import datasets

    when = datetime.date(2026, 1, 2)
    for index, row in enumerate(ROWS):
        table = pyarrow.Table.from_pylist([row | {"when": when}])
        pyarrow.parquet.write_table(table, tmp_path / f"train-{index}.parquet")
    splits = {"test": datasets.Dataset.from_list([row | {"when": when} for row in ROWS])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / ".saved")
    for source in [
        f"{tmp_path}/train-*.parquet",
        [f"{tmp_path}/train-{index}.parquet" for index in (0, 1)],
        f"hf:{tmp_path}",
        f"hf:{tmp_path}/.saved@test",
    ]:
        data = DataConfig(train=source)
        assert list(read_rows(data.train, data)) == [row | {"when": "2026-01-02"} for row in ROWS]
    with pytest.raises(PacelineError, match=r"cannot load hf:.*split dev"):
        read_rows(f"hf:{tmp_path}@dev", data)


GOOD = '{"prompt": "a", "answer": 1}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + '\n{"prompt": "b"}', ":3: the field 'answer' is missing"),
        ("a.jsonl", GOOD + '{"prompt": "b",\n' + GOOD, ":2: not valid JSON"),
        ("a.jsonl", GOOD + '{"prompt": "cut', ":2: not valid JSON: Unterminated string"),
        ("a.jsonl", GOOD + '{"text": "b"}', ":2: expected a column named prompt"),
        ("a.jsonl", GOOD + '"bare"', ":2: expected an object"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', ":1: the field 'prompt' is there twice"),
        ("a.jsonl", '{"Prompt": "a", "PROMPT": "b"}', ":1: both 'Prompt' and 'PROMPT'"),
        ("a.jsonl", '{"prompt": [{"from": "human"}]}', ":1: prompt must be text, or a list"),
        ("a.jsonl", r'{"prompt": "\ud800"}', r":1: '\ud800' is half of a character"),
        ("a.jsonl", '{"x": ' + "[" * 40 + "]" * 40 + "}", ":1: the row nests deeper than"),
        ("a.jsonl", '{"x": ' + "[" * 100_000, ":1: the row nests deeper than"),
        (
            "a.jsonl",
            GOOD + '{"prompt": "' + "x" * (17 << 20) + '"}',
            ":2: the row is over the limit",
        ),
        (
            "a.jsonl",
            '{"prompt": "é", "answer": 1}\n'.encode() + b'{"prompt": "\xe9"}',
            ":2: not UTF-8",
        ),
        ("a.jsonl", "\n\n", "has no rows"),
        ("a.json", f"[{GOOD}", "not valid JSON"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode() * 999, mtime=0)[:-20], "cannot read"),
        ("a.csv", "prompt,answer\na,1\nb,\n", ":3: the field 'answer' is missing"),
        ("a.csv", "prompt,answer\na, b,1\n", ":2: the header has 2 cells and this row 3"),
        ("a.csv", "prompt,answer\na,1\nTotal\n", ":3: the header has 2 cells and this row 1"),
        ("a.csv", "prompt,answer,x\na,1,\nTotal,1,\n", ":3: this looks like a row of totals"),
        ("a.csv", "prompt,answer\na,1\nTotal,1\n", ":3: this looks like a row of totals"),
        ("a.csv", 'prompt,answer\n"a,1\nb,2\n', ":2: a quote is out of place"),
        ("a.csv", "prompt,answer,answer\n", ":1: the column 'answer' is there twice"),
        ("a.csv", "a,1\nb,2\n", ":1: no header"),
        ("a.csv", "prompt,answer\n", "has no rows"),
        ("a.csv", b"PK\x03\x04rest", "it is a zip or Excel file"),
        ("a.parquet", b"PAR1 and nothing else", "cannot read"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_gets_its_name_its_line_and_the_cause(read, name, content, message):
    with pytest.raises(PacelineError) as error:
        read(content, name, required=["answer"])
    assert name in str(error.value) and message in str(error.value)


ENCODED = [
    ("cp1251", "Сколько?"),
    ("windows-1253", "Πόσο;"),
    ("latin_1", "café"),
    ("cp850", "café"),
    ("shift_jis", "東京"),
    ("utf-16-be", "café"),
    ("utf_32", "café"),
]


@pytest.mark.parametrize(("encoding", "prompt"), ENCODED)
def test_an_encoding_is_never_guessed(read, encoding, prompt):
    line = 1 if encoding.startswith("utf") else 3
    with pytest.raises(PacelineError, match=rf"a\.csv:{line}: not UTF-8 .* data\.encoding="):
        read(f"prompt\rplain\r\n{prompt}\n".encode(encoding), "a.csv")


@pytest.mark.parametrize(("encoding", "prompt"), ENCODED)
def test_any_of_pythons_encodings_can_be_set(read, encoding, prompt):
    content = f"prompt\n{prompt}\n".encode(encoding)
    assert read(content, "a.csv", encoding=encoding) == [{"prompt": prompt}]


def test_a_byte_order_mark_wins_over_the_set_encoding(read):
    assert read(CSV.encode("utf-8-sig"), "a.csv", encoding="cp1251") == ROWS


def test_a_bad_byte_far_into_a_file_gets_its_line(read):
    content = ("prompt\r\n" + ("é" * 1000 + "\r\n") * 1500).encode() + b"\xe9"
    with pytest.raises(PacelineError, match=r"a\.csv:1502: not UTF-8"):
        read(content, "a.csv")


@pytest.mark.parametrize(
    ("delimiter", "answer", "advice"),
    [
        (";", "3,5", "write 3.5 for the number, or '3, 5' for the list"),
        (";", "-0,125", "write -0.125"),
        (";", "1.234,5", "write 1234.5"),
        (";", "3,50 €", "write 3.50"),
        (";", "1,5E-05", "write 1.5E-05"),
        (";", "1,234", "write 1234, or 1.2340"),
        (";", "1.234", "write 1234, or 1.2340"),
        ("\t", "3,5", "write 3.5"),
    ],
)
def test_a_number_that_depends_on_the_country_is_refused(read, delimiter, answer, advice):
    with pytest.raises(PacelineError, match=r"a\.csv:2: ") as error:
        read(f"prompt{delimiter}answer\nq{delimiter}{answer}\n", "a.csv")
    assert advice in str(error.value)


@pytest.mark.parametrize(
    ("delimiter", "answer"),
    [(";", "3.5"), (";", "1, 2"), (";", "(1,2)"), (";", "1,2,3"), ("\t", "1,234"), (",", "1,2")],
)
def test_other_answers_with_commas_stay_as_typed(read, delimiter, answer):
    (row,) = read(f'prompt{delimiter}answer\n"3,5"{delimiter}"{answer}"\n', "a.csv")
    assert row == {"prompt": "3,5", "answer": answer}


@pytest.mark.parametrize(
    ("cell", "answer"),
    [
        ('[""$2$""]', ["$2$"]),
        (r"['\\pi', '3']", [r"\pi", "3"]),
        ("['2' '3']", ["2", "3"]),
        ("[1, 2]", "[1, 2]"),
        ("[0, 1)", "[0, 1)"),
    ],
)
def test_a_table_may_hold_final_answers_as_text(read, cell, answer):
    assert read(f'question,Final Answer\nq,"{cell}"\n', "a.csv")[0]["answer"] == answer


def test_a_table_may_hold_a_chat_as_numpy_prints_it(read):
    cell = f"[{CHAT[0]}\n {CHAT[0]}]"
    assert read(f'prompt\n"{cell}"\n', "a.csv") == [{"prompt": CHAT * 2}]


def test_paceline_data_shows_the_rows_as_they_will_be_read(tmp_path):
    (tmp_path / "my [1].csv").write_text(CSV)
    (tmp_path / "run.yaml").write_text("data: {train: 'my [1].csv', template: '{{level}}'}")

    def shown(*arguments):
        command = [sys.executable, "-m", "paceline", "data", *arguments]
        lines = subprocess.check_output(command, cwd=tmp_path, timeout=60).splitlines()
        return list(map(json.loads, lines))

    assert shown("my [1].csv") == ROWS
    assert shown("run.yaml", "--limit", "1") == [ROWS[0] | {"prompt": "1"}]
    assert shown("my [1].csv", "data.template={{answer}}?")[1]["prompt"] == "2.50?"


def test_a_hub_source_with_a_line_break_is_refused_in_words(tmp_path):
    data = DataConfig(train=f"hf:{tmp_path}\n")  # As YAML reads a value after `>` or `|`.
    with pytest.raises(PacelineError, match="cannot load hf:"):
        read_rows(data.train, data)
