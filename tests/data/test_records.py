import json

import pytest

from nemo_distloss.data.files import json_records as module
from nemo_distloss.data.files import text
from nemo_distloss.data.files.json_records import records

CLEAN = '{"text": "café"}\n{"text": "b\\nc"}\n'


@pytest.fixture(params=[7, 2**20], autouse=True)
def _block(request, monkeypatch):
    """With tiny blocks, every record and character straddles some."""
    monkeypatch.setattr(text, "BLOCK", request.param)


def read(tmp_path, content):
    (tmp_path / "data.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
    return [record.text(record.require("text"), "text") for record in records(tmp_path / "data.jsonl")]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.rstrip(),
        CLEAN.replace("é", "e\\u0301").replace("\\n", "\\r\\n"),
        CLEAN.replace('{"text"', '{"id": [1, {}], " Text"'),
        json.dumps([{"text": "café"}, {"text": "b\nc"}], indent=2),
        json.dumps([{"text": "café"}, {"text": "b\nc"}]).replace("]", ",\n]").encode("utf-32"),
        "".join(json.dumps({"text": text}, indent=1) for text in ("café", "b\nc")),
        "".join(f"\ufeff{line}\u00a0" for line in CLEAN.splitlines()),
        CLEAN.replace('{"text"', '{"a": [NaN, -Infinity, 1e999], "b": "\\ud83d,]", "b": "\\uDE00", "text"'),
    ],
    ids=range(12),
)
def test_the_same_records_however_the_file_was_saved(tmp_path, content):
    assert read(tmp_path, content) == ["café", "b\nc"]


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (b'{"text": "caf\xe9"}', "line 4: the byte 0xe9 is not UTF-8"),
        (b'{"text": "cut', "line 4: the record is not valid JSON"),
        (b"{'text': 1}\n{}\n", "line 4: the record is not valid JSON"),
        (b'{"txt": "a"}', r"line 4: there is no 'text'; the keys are \['txt'\]"),
        (b'{"text": "a", "TEXT": "b"}', "line 4: 'text' is given twice"),
        (b'{"text": 5}', "line 4: text must be a string"),
        (b'"a"', "line 4: a record must be a JSON object"),
        (b'[{"text": "a"}]', "line 4: a record must be a JSON object"),
        (b'{"text": "\\ud83d"}', "line 4: text holds half of a surrogate pair"),
        (b'{"text": "a\tb"}', "line 4: the record is not valid JSON: Invalid control character"),
        (b'{"text": "' + b"a" * 200 + b'"}', "line 4: the record is longer than the limit of 100"),
    ],
    ids=range(11),
)
def test_what_is_wrong_is_named_by_its_line(tmp_path, monkeypatch, last, message):
    monkeypatch.setattr(module, "MAX_RECORD", 100)
    with pytest.raises(ValueError, match=f"data.jsonl, {message}"):
        read(tmp_path, CLEAN.encode() + b"\n" + last)


@pytest.mark.parametrize("rest", ["", ",", ' {"text": "b"}]', '] {"text": "b"}', "][]"])
def test_a_broken_array_is_not_taken_for_whole(tmp_path, rest):
    with pytest.raises(ValueError, match=r"line 2: the array .* cut off"):
        read(tmp_path, '[\n{"text": "a"}' + rest)


def test_plain_text_loses_nothing(tmp_path):
    (tmp_path / "a.txt").write_bytes("a very long line, é\r\n\r\nend".encode("utf-8-sig"))
    assert "".join(text.blocks(tmp_path / "a.txt")) == "a very long line, é\n\nend"
