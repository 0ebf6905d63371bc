import pytest
import torch

from nemo_distloss.cli.bench.measure import Case, measure
from nemo_distloss.cli.main import main


def test_a_case_runs_and_is_drawn(tmp_path, capsys):
    assert (
        main(["bench", "sequence_log_probs", "--shrink", "16", "--rounds", "1", "--plot", str(tmp_path / "a.png")]) == 0
    )
    assert "log-softmax and gather" in capsys.readouterr().out
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_contenders_must_agree():
    case = Case("a case", {"ours": lambda: [torch.ones(1)], "theirs": lambda: [torch.zeros(1)]})
    with pytest.raises(ValueError, match="theirs disagrees"):
        measure(case, 1, torch.device("cpu"))
