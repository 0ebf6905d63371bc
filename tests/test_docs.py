"""The docs' Python runs, page by page, and their commands and links are real."""

import re
import shlex
from pathlib import Path

import pytest

from nemo_distloss.cli.main import _parse
from nemo_distloss.recipes import recipes
from nemo_distloss.runs.config.compose import keys_of, load, schema_of

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for code in blocks(page, "python"):
        exec(compile(code, str(page), "exec"), namespace)
    for line in "\n".join(blocks(page, "sh")).splitlines():
        if line.startswith("nemo-distloss "):
            options = _parse(shlex.split(line, comments=True)[1:])
            for name in re.findall(r"data\.path=(\S+)", line):
                Path(name).touch()
            assert options.command != "train" or load(recipes(), options.overrides)
    for target in re.findall(r"\]\(([^):#]+)[)#]", page.read_text()):
        assert (page.parent / target).exists()


def code_words(text):
    return {word for span in re.findall(r"`([^`\n]+)`", text) for word in re.findall(r"\w+", span)}


def test_every_config_key_is_documented_in_its_own_group():
    rows = dict(re.findall(r"^\| `([\w.]+)` \|[^|]*\|(.*)\|$", (ROOT / "docs/recipes.md").read_text(), re.MULTILINE))
    documented = {f"{group}.{word}" for group, cell in rows.items() for word in code_words(cell)}
    keys = {
        key
        for name, recipe in recipes().items()
        for loss in recipe.losses
        for key in keys_of(schema_of(recipes(), name, loss))
    }
    assert {key for key in keys if "." in key} - documented == {"loss.name", "model.moe", "model.lora"}


def test_the_docs_show_the_loss_that_the_tests_run():
    assert (ROOT / "examples/focal_loss.py").read_text().partition("def ")[2] in (ROOT / "docs/losses.md").read_text()
