"""Tells a dataset's splits apart, by the names that Hugging Face's ``datasets`` gives and accepts."""

import glob
import re
from itertools import takewhile
from pathlib import Path

_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SEPARATORS = re.compile(r"[-._ 0-9]+")
_EXTENSIONS = re.compile(r"([-._]\d+-of-\d+)?\.\w+(\.(gz|bz2|xz|zstd?|lz4))?$", re.IGNORECASE)
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}\b.*")  # a split of any name, as push_to_hub writes it


def _root(pattern: str) -> Path:
    """What a person has typed in full is no choice between splits, so only the rest of a file's path counts."""
    path = Path(pattern).expanduser()
    return path if path.exists() else Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))


def _named_splits(path: Path, root: Path, anywhere: bool = True) -> set[str]:
    """Unless ``anywhere``, only a word at either end of a name counts: ``the_test_of_time.txt`` is no test split."""
    parts = path.relative_to(root).parts
    found = set()
    for name in (*parts[:-1], *(_EXTENSIONS.sub("", last) for last in parts[-1:])):
        words = [word for word in _SEPARATORS.split(name.lower()) if word]
        found |= {
            _SPLIT_OF_WORD[word] for word in (words if anywhere else words[:1] + words[-1:]) if word in _SPLIT_OF_WORD
        }
    return found


def names_a_training_split(pattern: str, paths: list[Path]) -> bool:
    root = _root(pattern)
    return any(_named_splits(path, root, anywhere=False) == {"train"} for path in paths)


def splits_of(pattern: str, paths: list[Path]) -> dict[str, list[Path]]:
    """The files of a folder or a glob, by split. One that names no split is for training.

    A glob whose files all name the same split has chosen that one, so it is not split further.
    """
    root = _root(pattern)
    has_train = names_a_training_split(pattern, paths)
    named = {path: _named_splits(path, root, anywhere=has_train) for path in paths}
    first = named[paths[0]]
    is_folder = Path(pattern).expanduser().is_dir()
    if all(splits == first for splits in named.values()) and (not is_folder or "train" in first):
        return {"train": paths}
    found: dict[str, list[Path]] = {}
    for path, splits in named.items():
        if len(splits) > 1:
            raise ValueError(
                f"the name of {path} says {' and '.join(sorted(splits))}, so its split is unclear: "
                "rename it, or choose the files with a glob"
            )
        shard = _SHARD.fullmatch(path.name) if has_train else None
        found.setdefault(min(splits, default=shard[1] if shard else "train"), []).append(path)
    return found
