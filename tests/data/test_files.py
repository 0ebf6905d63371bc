"""The same records give the same tokens, in whichever files they come."""

import bz2
import csv
import gzip
import json
import lzma
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from nemo_distloss.data.files import text
from nemo_distloss.data.files.paths import data_files
from nemo_distloss.data.module import BertData, PreferenceData, SupervisedData, TextData, Tokenizer, TripletData
from tests.data.test_rendering import TOOLS, call, turns

TOKENIZER = Tokenizer()
TEXTS = [
    'café, "au lait";\n\tnoir',
    "007",
    "NaN",
    "[1, 2]",
    "null",
    " a. b! ",
    "it's",
    "1.10",
    "x|y",
    "{}",
    "text?",
    "end",
]
RECORDS = {
    TextData: [{"id": n, "text": each} for n, each in enumerate(TEXTS)],
    TripletData: [{"query": each, "pos": [each + "!"], "neg": TEXTS[:n]} for n, each in enumerate(TEXTS)],
    PreferenceData: [
        {"prompt": turns(each), "chosen": each, "rejected": "no", "ref_chosen_logps": -0.1, "ref_rejected_logps": -2.0}
        for each in TEXTS
    ],
    SupervisedData: [{"messages": turns(each, "yes"), "tools": None} for each in TEXTS[2:]]
    + [{"messages": [*turns("a"), call(**{key: 1})], "tools": TOOLS} for key in ("Ripe", "age")],
}
RECORDS[SupervisedData] = json.loads(json.dumps(RECORDS[SupervisedData], sort_keys=True))  # as pyarrow orders keys


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def table(path, records, spell=json.dumps, title=(), header=str, encoding="utf-8", **options):
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, **options)
        writer.writerows([*title, map(header, records[0])])
        for record in records:
            writer.writerow(spell(value) if isinstance(value, list) else value for value in record.values())
            writer.writerows([[""] * len(record), []] if title else [])


def shards(folder, records):
    folder.mkdir()
    for name in ("README.md", ".gitattributes", "_SUCCESS", "dataset_info.json"):
        (folder / name).write_text("no data")
    for number, record in enumerate(records):
        (folder / f"part-{number}.jsonl").write_bytes(jsonl([record]))


FORMS = {
    "a.JSONL.GZ": lambda path, records: path.write_bytes(b"".join(gzip.compress(jsonl([each])) for each in records)),
    "a.jsonl.bz2": lambda path, records: path.write_bytes(bz2.compress(jsonl(records))),
    "a.json.xz": lambda path, records: path.write_bytes(lzma.compress(json.dumps(records).encode())),
    "a.jsonl.zst": lambda path, records: path.write_bytes(pyarrow.compress(jsonl(records), "zstd", asbytes=True)),
    "a.parquet": lambda path, records: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path, 5),
    "a.csv": table,
    "a.tsv": lambda path, records: table(path, records, delimiter="\t", encoding="utf-16"),
    "pandas.csv": lambda path, records: table(path, records, spell=repr),
    "excel.csv": lambda path, records: table(
        path, records, title=[["My data, final"], []], header=str.upper, encoding="utf-8-sig", delimiter=";"
    ),
    "shards[1]": shards,
}


def loaded(kind, path, **arguments):
    options = {"num_hard_negatives": 3, "mask_probability": 0.15, "packed": False}
    arguments = {"validation_fraction": 0, "cache_dir": str(path.parent / ".cache"), "options": options} | arguments
    data = kind(TOKENIZER, str(path), 400, **arguments)
    data.setup("fit")
    return data


@pytest.mark.parametrize("kind", RECORDS)
@pytest.mark.parametrize("name", FORMS)
def test_the_same_records_in_any_form(tmp_path, kind, name):
    (tmp_path / "clean.jsonl").write_bytes(jsonl(RECORDS[kind]))
    FORMS[name](tmp_path / name, RECORDS[kind])
    assert loaded(kind, tmp_path / name).identity == loaded(kind, tmp_path / "clean.jsonl").identity


def test_the_header_shows_whether_spaces_follow_the_separator(tmp_path):
    (tmp_path / "typed.csv").write_text('id, text\n1, "a, b"\n2, c\n')
    (tmp_path / "saved.csv").write_text("id,text\n1, a\n")
    for name, texts in {"typed.csv": ["a, b", "c"], "saved.csv": [" a"]}.items():
        (file,) = data_files(str(tmp_path / name), None, False)
        assert [record.get("text") for record in file.records(["text"])] == texts


def test_a_glob_and_a_format_for_names_that_say_nothing(tmp_path):
    records = RECORDS[TextData]
    (tmp_path / "clean.jsonl").write_bytes(jsonl(records))
    (tmp_path / "part.jsonl.00").write_bytes(jsonl(records[:5]))
    (tmp_path / "part.jsonl.01").write_bytes(jsonl(records[5:]))
    ours = loaded(TextData, tmp_path / "part.*", format="jsonl")
    assert ours.identity == loaded(TextData, tmp_path / "clean.jsonl").identity
    assert ours.store.notes == ["2 files are read, from part.jsonl.00 to part.jsonl.01."]


@pytest.mark.parametrize(
    ("name", "content"),
    [("part.jsonl.00", b"{}"), ("xaa", jsonl(RECORDS[TextData])), ("dump", b"id;Text\n1;a\n"), ("blob", b"PAR1\x15\0")],
)
def test_records_are_never_silently_taken_for_prose(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=r"set data\.format"):
        loaded(TextData, tmp_path / name)


def test_prose_is_read_under_any_name_and_the_run_says_so(tmp_path):
    for name in ("book", "book.txt", "book.csv"):
        (tmp_path / name).write_text("Once, upon a time.\n")
    (tmp_path / "records.txt").write_bytes(jsonl(RECORDS[TextData]))
    clean = loaded(TextData, tmp_path / "book.txt")
    assert clean.store.notes == []
    assert loaded(TextData, tmp_path / "book").identity == clean.identity
    assert loaded(TextData, tmp_path / "book.csv", format="text").identity == clean.identity
    assert "is read as plain text" in loaded(TextData, tmp_path / "book").store.notes[0]
    assert "starts like records" in loaded(TextData, tmp_path / "records.txt").store.notes[0]
    with pytest.raises(ValueError, match=r"holds records, as in book\.csv, and plain text"):
        loaded(TextData, tmp_path / "book.*")
    both = loaded(TextData, tmp_path / "*.txt")
    assert TOKENIZER.ids_to_text(both.store[0].tolist()) == "Once, upon a time.\n<|eos|>"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"title\nid,body\n1,a\n", "has no header"),
        ("a.csv", b'query,pos\n"a\nb",c\nd,e,f\n', "line 4: the row has 3 cells, and the header 2"),
        ("a.csv", b'query,pos\na,b\nc,"d\n', "line 3: the row cannot be read"),
        ("a.csv", b"query,pos,neg\na,b\n", "line 2: the row has 2 cells, and the header 3"),
        ("a.csv", b"query,pos,Pos\na,b,c\n", "line 2: 'pos' is given twice"),
        (
            "a.csv",
            b"query,pos\na,['b' 'c']\n",
            "line 2: a positive must be a list, or a string that spells one in JSON",
        ),
        ("a.jsonl.gz", gzip.compress(jsonl(RECORDS[TripletData]))[:-20], "cannot be read as gzip"),
        (
            "a.jsonl.zst",
            pyarrow.compress(jsonl(RECORDS[TripletData]), "zstd", asbytes=True)[:-9],
            "cannot be read as zstd",
        ),
        ("a.parquet", b"PAR1", "cannot be read as parquet"),
    ],
    ids=range(9),
)
def test_a_damaged_or_ambiguous_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name},? {message}"):
        loaded(TripletData, tmp_path / name)


@pytest.mark.parametrize("kind", [*RECORDS, BertData])
def test_a_validation_file_is_held_out_whole_even_inside_the_folder(tmp_path, kind):
    records = RECORDS.get(kind, RECORDS[TextData])
    (tmp_path / "all").mkdir()
    (tmp_path / "all/train.jsonl").write_bytes(jsonl(records[:7]))
    (tmp_path / "all/test.jsonl").write_bytes(jsonl(records[7:]))
    both = loaded(kind, tmp_path / "all", validation_path=str(tmp_path / "all/test.jsonl"))
    for indices, name in ((both.training.tolist(), "train"), (both.held_out, "test")):
        alone = loaded(kind, tmp_path / f"all/{name}.jsonl")
        ours = both.collate([both.sample(index) for index in indices])
        theirs = alone.collate([alone.sample(index) for index in range(alone.num_samples())])
        if kind is BertData:  # whose draws depend on the index
            ours, theirs = ({"tokens": np.sort(batch["labels"])} for batch in (ours, theirs))
        assert all(map(np.array_equal, ours.values(), theirs.values()))


@pytest.mark.parametrize("name", ["a.json", "a.jsonl.bz2", "a.csv", "a.parquet"])
def test_reading_holds_no_more_for_ten_times_the_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr(text, "BLOCK", 2**14)
    write = FORMS.get(name, lambda path, records: path.write_text(json.dumps(records)))
    peaks = []
    for count in (500, 5000):
        write(tmp_path / name, [{"text": f"{number} }}" * 30} for number in range(count)])
        (file,) = data_files(str(tmp_path / name), None, True)
        tracemalloc.start()
        assert sum(1 for _ in file.records(["text"])) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 2**17
