"""Rows keep their own values, whatever Arrow or a table made of them."""

import csv
import hashlib
import json

import pyarrow
import pyarrow.parquet
import pytest

from paceline.config.schema import DataConfig
from paceline.data import each_row, read_rows
from paceline.errors import PacelineError


def rows_of(source):
    data = DataConfig(train=str(source))
    return read_rows(data.train, data)


def written(path, records):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def chat(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "ok"},
    ]


PAINT, MOVE = tool("paint", colour={"type": "string"}), tool("move", metres={"minimum": 0})
UNEVEN = [
    {"prompt": chat({"colour": "green"}), "tools": [PAINT], "info": {"a": [{"b": 1}]}},
    {"prompt": chat({"metres": 3}), "tools": [MOVE, tool("wait")], "info": {"a": [{"c": 2}]}},
    {"prompt": chat({}), "tools": None, "info": {"d": "x"}},
]
MIXED = [
    {"prompt": [{"role": "user", "content": "a"}], "answer": 12, "info": {"v": [1, "x"]}},
    {"prompt": [{"role": "user", "content": "b"}], "answer": r"\frac{1}{2}", "info": {"v": [{}]}},
    {
        "prompt": [{"role": "user", "content": "c", "name": "Al"}],
        "answer": "007",
        "info": {"v": []},
    },
]
PARTS = [{"type": "text", "text": "What is it?"}, {"type": "image", "url": "data:image;base64,"}]


def test_parquet_rows_lose_the_keys_of_other_rows(tmp_path):
    assert list(rows_of(written(tmp_path / "a.parquet", UNEVEN))) == UNEVEN


@pytest.mark.parametrize("records", [UNEVEN, MIXED], ids=["uneven keys", "mixed types"])
@pytest.mark.parametrize("source", ["hf:{}/json", "hf:{}/saved", "{}/a.parquet"])
def test_what_datasets_stores_reads_as_it_was_written(tmp_path, monkeypatch, records, source):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "json").mkdir()
    written(tmp_path / "json/train.jsonl", records)
    data = datasets.load_dataset(str(tmp_path / "json"), split="train")
    data.save_to_disk(tmp_path / "saved")
    data.to_parquet(tmp_path / "a.parquet")
    assert list(rows_of(source.format(tmp_path))) == records


def test_a_parquet_map_is_an_object(tmp_path):
    info = pyarrow.array([{"a": 1}], pyarrow.map_(pyarrow.string(), pyarrow.int64()))
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["q"], "info": info}), tmp_path / "a.pq")
    assert rows_of(tmp_path / "a.pq")[0]["info"] == {"a": 1}


def test_content_parts_lose_their_padding(tmp_path):
    records = [{"prompt": [{"role": "user", "content": PARTS}]}]
    data = DataConfig(train=str(written(tmp_path / "a.parquet", records)))
    assert list(read_rows(data.train, data)) == list(each_row(data.train, data)) == records


def test_the_digest_of_padded_parts_is_the_one_that_checkpoints_hold(tmp_path):
    path = written(tmp_path / "a.parquet", [{"prompt": [{"role": "user", "content": PARTS}]}])
    padded = pyarrow.parquet.read_table(path).to_pylist()[0]["prompt"][0]["content"]
    assert rows_of(path).digest == hashlib.sha256(f"user\0{padded}\0\0".encode()).hexdigest()


@pytest.mark.parametrize(
    ("given", "arguments"), [('{"a": 1}', {"a": 1}), ("", {}), ({"a": None}, {"a": None})]
)
def test_a_calls_arguments_become_an_object(tmp_path, given, arguments):
    path = written(tmp_path / "a.jsonl", [{"prompt": chat(given)}])
    assert rows_of(path)[0]["prompt"] == chat(arguments)


@pytest.mark.parametrize(
    ("given", "tools"),
    [
        (json.dumps([PAINT]), [PAINT]),
        ([json.dumps(PAINT)], [PAINT]),
        (PAINT, [PAINT]),
        ([{"name": "f", "parameters": "{}"}], [{"name": "f", "parameters": {}}]),
        ("", None),
        ("[]", None),
    ],
)
def test_tools_become_a_list_of_objects(tmp_path, given, tools):
    path = written(tmp_path / "a.jsonl", [{"prompt": "q", "tools": given}])
    assert rows_of(path)[0]["tools"] == tools


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_table_may_hold_tools_as_text(tmp_path, spell):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Prompt", "Tools"], ["a", spell([PAINT])], ["b", ""]])
    assert [row["tools"] for row in rows_of(tmp_path / "a.csv")] == [[PAINT], None]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "q", "tools": "a hammer"}, "a.jsonl:1: tools must be JSON.* rename it"),
        ({"prompt": "q", "tools": [3]}, "a.jsonl:1: each of tools must be an object"),
        ({"prompt": chat('{"a": ')}, "a.jsonl:1: a tool call's arguments must be JSON"),
    ],
)
def test_broken_tools_and_arguments_are_refused(tmp_path, record, message):
    with pytest.raises(PacelineError, match=message):
        rows_of(written(tmp_path / "a.jsonl", [record]))


def test_a_template_refuses_a_user_message_that_has_only_tool_calls(tmp_path):
    message = {"role": "user", "tool_calls": [{"name": "f", "arguments": {}}]}
    path = written(tmp_path / "rows.jsonl", [{"prompt": [message]}])
    data = DataConfig(train=str(path), template="Q: {{prompt}}")
    with pytest.raises(PacelineError, match=r"rows.jsonl:1: data.template needs a user message"):
        read_rows(data.train, data)
