from pathlib import Path

import pytest

from nemo_distloss.data.files.paths import has_validation_split, held_out_paths, training_paths


def make(names):
    for name in names.split():
        Path("test", name).parent.mkdir(parents=True, exist_ok=True)
        Path("test", name).touch()


def names(paths):
    return " ".join(path.relative_to("test").as_posix() for path in paths)


@pytest.mark.parametrize("pattern", ["test", "test/**"])
@pytest.mark.parametrize(
    ("training", "validation", "others"),
    [
        ("data/train-00000-of-00001.pq", "data/validation-00000-of-00001.pq", "data/test-00000-of-00001.pq"),
        ("train_sft-00000-of-00001.parquet", "", "test_sft-00000-of-00001.parquet unsupervised-00000-of-00001.parquet"),
        ("Training/a.csv Training/b.csv", "DEV/a.csv", "evaluation/a.csv"),
        ("extra.jsonl my_train2.jsonl", "wiki.valid.jsonl", "eval.jsonl.gz"),
        ("contest.txt interval.txt latest.txt the_test_of_time.txt", "", ""),
        ("c4-train.00000-of-01024.json.gz", "c4-validation.00000-of-00008.json.gz", "en_test_x.json.gz"),
        ("corpus.txt", "wiki.dev.txt.gz", "my_test.txt"),
        ("part-00000-of-00002.jsonl part-00001-of-00002.jsonl", "val.jsonl", ""),
    ],
)  # fmt: skip
def test_splits_are_told_by_their_names(pattern, training, validation, others):
    make(f"{training} {validation} {others} README.md")
    if pattern != "test":
        Path("test/README.md").unlink()
    assert names(training_paths(pattern, None, by_split=True)) == training
    assert has_validation_split(pattern) == bool(validation)
    assert not validation or names(held_out_paths(pattern, pattern, by_split=True)) == validation


@pytest.mark.parametrize("held_out", ["test/apart", "test/apart/*"])
def test_all_of_a_validation_path_is_held_out(held_out):
    make("a.jsonl apart/math.jsonl apart/web_dev.jsonl")
    assert names(training_paths("test", held_out, by_split=True)) == "a.jsonl"
    assert names(held_out_paths(held_out, "test", by_split=True)) == "apart/math.jsonl apart/web_dev.jsonl"


@pytest.mark.parametrize("pattern", ["test/test.jsonl", "test/test*", "test/*t.jsonl"])
def test_a_split_can_be_chosen_on_purpose(pattern):
    make("train.jsonl test.jsonl")
    assert names(training_paths(pattern, None, by_split=True)) == "test.jsonl"


@pytest.mark.parametrize(
    ("files", "message"),
    [("test.csv dev.csv", "no training split"), ("test.csv", "but only test"), ("a.csv train_test.csv", "is unclear")],
)
def test_what_is_unclear_is_refused(files, message):
    make(files)
    with pytest.raises(ValueError, match=message):
        training_paths("test", None, by_split=True)
