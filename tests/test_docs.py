"""The docs' Python runs, page by page, and their commands and links are real."""

import ast
import re
import shlex
from itertools import pairwise
from pathlib import Path

import pytest

from nemo_distloss import __version__
from nemo_distloss.cli.main import _parse
from nemo_distloss.recipes import recipes
from nemo_distloss.runs.config import schema
from nemo_distloss.runs.config.compose import load

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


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
    for target, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"


def anchors(page):
    """As GitHub makes them of the headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_config_key_is_described_beside_its_definition():
    for group in ast.parse(Path(schema.__file__).read_text()).body:
        if isinstance(group, ast.ClassDef) and group.name != "Config":
            for key, following in pairwise([*group.body, None]):
                assert not isinstance(key, ast.AnnAssign) or isinstance(following, ast.Expr), key.target.id


def test_the_tutorial_shows_the_loss_that_the_tests_run():
    assert (ROOT / "examples/focal_loss.py").read_text().partition("def ")[2] in (ROOT / "docs/tutorial.md").read_text()


def test_the_way_of_a_micro_batch_names_real_functions_and_their_arguments():
    rows = re.findall(r"^\| (`\w+\(.*?) \| `(\S+\.py)` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert len(rows) > 10
    for calls, file in rows:
        nodes = ast.walk(ast.parse((ROOT / "nemo_distloss" / file).read_text()))
        functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
        defined = [[node.name, *(each.arg for each in node.args.args if each.arg != "self")] for node in functions]
        for call in re.findall(r"`(.*?)`", calls):
            assert re.findall(r"\w+", call) in defined


def test_the_changelog_begins_with_this_version():
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == __version__
