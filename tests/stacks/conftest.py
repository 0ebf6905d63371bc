import pytest


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Two datasets: of short documents, and of long ones."""
    from tests.stacks.harness import write_corpus

    folder = tmp_path_factory.mktemp("corpus")
    return write_corpus(folder / "short", 3), write_corpus(folder / "long", 30)
