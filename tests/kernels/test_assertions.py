"""On a GPU, Triton's kernel makes the checks that ``Shard`` makes elsewhere. Here its interpreter runs them."""

import contextlib
import itertools

import pytest
import torch

from nemo_distloss.vocab.geometry import Shard

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a failed assertion would stop the GPU")


@pytest.fixture
def failed(monkeypatch):
    """The messages of the kernel's failed assertions, for these labels and widths."""
    language = pytest.importorskip("triton.language")
    from nemo_distloss.kernels.triton.summary import finish_rows

    def run(labels, size, widths):
        messages = []
        monkeypatch.setattr(language, "device_assert", lambda ok, text: ok.handle.data.all() or messages.append(text))
        finish_rows(
            torch.ones(len(widths), len(labels), 6), torch.tensor(labels), 1.0, size, torch.tensor(widths) * 1.0
        )
        return messages

    return run


def test_labels(failed):
    assert failed([-1, 0, 6], 7, [4, 3]) == []
    assert failed([0] * 200 + [7], 7, [4, 3]) == ["labels must be in the vocabulary or equal ignore_index"]


@pytest.mark.parametrize("size", [4, 7, None])
def test_widths(failed, size):
    for widths in itertools.product([0, 1, 2, 3], repeat=3):
        shard = Shard(None, size or 3 * max(1, widths[0]), size is not None, widths[0], 0, 0)
        is_known = False
        with contextlib.suppress(ValueError):
            shard.check_widths(torch.tensor(widths))
            is_known = any(widths)
        assert (not failed([0], shard.size, widths)) == is_known, widths
