import torch

from nemo_distloss.cli.bench.measure import Case, measure
from nemo_distloss.cli.main import main


def test_a_case_runs_and_is_drawn(tmp_path, capsys):
    assert (
        main(["bench", "sequence_log_probs", "--shrink", "16", "--rounds", "1", "--plot", str(tmp_path / "a.png")]) == 0
    )
    assert "log-softmax and gather" in capsys.readouterr().out
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_contender_that_fails_is_named_and_not_timed():
    results = {"ours": lambda: [torch.ones(1)], "wrong": lambda: [torch.zeros(1)], "broken": lambda: 1 / 0}
    results |= {"nan": lambda: [torch.ones(1) * torch.nan], "right": results["ours"]}
    result = measure(Case("a case", results), 1, torch.device("cpu"))
    assert [row["name"] for row in result["rows"]] == ["ours", "right"]
    assert [" ".join(problem.split()[:2]) for problem in result["problems"]] == [
        "wrong disagrees",
        "broken raised",
        "nan disagrees",
    ]
