"""What a run keeps, what it does about files that were lost or damaged, and what it logs."""

import errno
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nemo_distloss.cli.main import main
from nemo_distloss.data.module import Tokenizer
from nemo_distloss.models.checkpoint.vetting import check_index
from nemo_distloss.runs.store import lock
from nemo_distloss.runs.store.checkpoints import step_of, surplus_checkpoints
from tests.recipes.harness import assert_same_run, evaluate, lines, train
from tests.recipes.test_stored_runs import TINY

FIXTURES = Path(__file__).parents[1] / "fixtures"
EVERY_2 = "trainer.checkpoint_interval=2"


def names(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


@pytest.mark.slow
def test_the_best_and_the_last_are_kept_and_can_be_chosen(megatron_ranks, tmp_path, capsys):
    run, rising = tmp_path / "run", "trainer.lr=0.5 trainer.warmup_steps=12 trainer.checkpoint_interval=1"
    train(megatron_ranks, run, f"{rising} trainer.keep_checkpoints=2 trainer.max_steps=4 parallel.pp=2")
    train(megatron_ranks, run, f"{rising} trainer.max_steps=9")
    losses = {row["step"]: row["val_loss"] for row in lines(run / "validation.jsonl")}
    best, second = sorted(losses, key=losses.get)[:2]
    assert names(run) == sorted(f"step={step}-last" for step in (best, second, 8))
    assert evaluate(megatron_ranks, run, which="best")["val_loss"] == pytest.approx(losses[best], 1e-5)
    by_path = evaluate(megatron_ranks, run / f"checkpoints/step={second}-last")
    assert (by_path["step"], by_path["val_loss"]) == (second, pytest.approx(losses[second], 1e-5))

    for name, flags in {"best": ["--checkpoint=best"], "step": [f"--checkpoint={best}"], "last": []}.items():
        assert main(["export", str(run), str(tmp_path / name), *flags]) == 0
    weights = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("best", "step", "last")]
    assert weights[0] == weights[1] != weights[2]
    assert main(["export", str(run), str(tmp_path / "none"), "--checkpoint=77"]) == 1
    assert "a step that" in capsys.readouterr().err
    shutil.rmtree(run / f"checkpoints/step={best}-last")
    with pytest.raises(ValueError, match=f"best at step {best}, .* --checkpoint {second}"):
        evaluate(megatron_ranks, run, which="best")


@pytest.mark.parametrize(
    ("keep", "losses", "surplus"),
    [(0, [1, 2, 3], [0, 1, 2]), (1, [2, 1, 3], [0, 2]), (2, [], [0, 1]), (1, [float("nan"), 2, 2], [0, 1])],
)
def test_which_checkpoints_go(tmp_path, keep, losses, surplus):
    for name in ("0-last", "1-last", "2-last", "3-last", "4-last", "4-last-unfinished", "0-last.bak", "9-copy-last"):
        (tmp_path / f"checkpoints/step={name}").mkdir(parents=True)
    rows = (json.dumps({"step": step, "val_loss": loss}) + "\n" for step, loss in enumerate(losses))
    (tmp_path / "validation.jsonl").write_text("".join(rows))
    assert sorted(map(step_of, surplus_checkpoints(tmp_path, keep))) == surplus


def test_a_lost_validation_is_made_up_and_copies_are_left_alone(megatron_ranks, tmp_path):
    whole, run = tmp_path / "whole", tmp_path / "run"
    expected = train(megatron_ranks, whole, f"{EVERY_2} model.dropout=0.1 trainer.max_steps=5")
    train(megatron_ranks, tmp_path / "moved", f"{EVERY_2} model.dropout=0.1 trainer.max_steps=2")
    (tmp_path / "moved").rename(run)
    copies = ["backup", "step=1-last copy", "step=1-saved-last"]
    for name in copies:
        shutil.copytree(run / "checkpoints/step=1-last", run / "checkpoints" / name)
    for _ in ("with steps left", "without"):
        kept = (run / "validation.jsonl").read_text().splitlines(keepends=True)[:-1]
        (run / "validation.jsonl").write_text("".join(kept))
        rows = train(megatron_ranks, run, f"{EVERY_2} model.dropout=0.1 trainer.max_steps=5")
        assert_same_run(rows, expected, 0)
        assert lines(run / "validation.jsonl") == lines(whole / "validation.jsonl")
        assert names(run) == [*copies, "step=4-last"]


def test_metrics_outlive_the_checkpoints(megatron_ranks, tmp_path, capsys):
    whole = "data.validation_fraction=0"
    rows = train(megatron_ranks, tmp_path, whole)
    (tmp_path / "loss.png").unlink()  # as if it had not ended
    shutil.rmtree(tmp_path / "checkpoints")
    train(megatron_ranks, tmp_path, whole, refused="metrics of 3 steps, but its checkpoints/ is missing")
    assert main(["train", f"out_dir={tmp_path}"]) == 1
    assert "checkpoints/ is missing" in capsys.readouterr().err
    assert lines(tmp_path / "metrics.jsonl") == rows

    (tmp_path / ".has-saved").unlink()  # as if it was killed before its first checkpoint
    assert "Steps 0 to 2 have no checkpoint" in train(megatron_ranks, tmp_path, whole, says=True)
    assert lines(tmp_path / "logs/superseded-metrics.jsonl") == rows


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def garble(path):
    path.write_bytes(bytes(range(256)) * 4)


def stored_run(tmp_path):
    run = shutil.copytree(FIXTURES / "dpo", tmp_path / "run")
    Tokenizer().tokenizer.save_pretrained(run / "tokenizer")
    return run


WEIGHTS = "checkpoints/step=1-last/weights"
READERS = {
    "run.json": "train source eval export",
    "metrics.jsonl": "train",
    "reference.safetensors": "train eval",
    "tokenizer/tokenizer.json": "eval export tokenizer",
    "tokenizer/tokenizer_config.json": "eval export tokenizer",
    "checkpoints/step=1-last/context/io.json": "source eval",
    f"{WEIGHTS}/.metadata": "train source eval export",
    f"{WEIGHTS}/metadata.json": "train source eval export",
    f"{WEIGHTS}/__0_1.distcp": "train source eval export",
    f"{WEIGHTS}/common.pt": "train source eval export",
}


DAMAGES = [
    *((name, garble) for name in READERS),
    *((name, cut) for name in READERS if name != "metrics.jsonl"),  # whose last line a kill may cut
    *((name, Path.unlink) for name in READERS if name.startswith("checkpoints") or name == "tokenizer/tokenizer.json"),
]


@pytest.mark.parametrize(("name", "damage"), DAMAGES, ids=lambda value: getattr(value, "__name__", value))
@pytest.mark.usefixtures("released_inputs")
def test_a_damaged_file_is_named_in_one_line_before_any_rank_starts(tmp_path, capsys, name, damage):
    run = stored_run(tmp_path)
    damage(run / name)
    commands = {
        "train": f"train recipe=dpo out_dir={run}",
        "source": f"train model.source={run} out_dir={tmp_path}/new",
        "tokenizer": f"train data.tokenizer={run}/tokenizer out_dir={tmp_path}/new",
        "eval": f"eval {run}",
        "export": f"export {run} {tmp_path}/new",
    }
    for reader in READERS[name].split():
        assert main(commands[reader].split()) == 1
        printed = capsys.readouterr()
        (line,) = printed.err.splitlines()
        assert "damaged" in line
        assert str(run / ("tokenizer" if name.startswith("tokenizer") else name)) in line
        assert (printed.out, (tmp_path / "new").exists()) == ("", False)


@pytest.mark.parametrize("command", ["train recipe=dpo out_dir=run", "eval run", "export run new"])
def test_a_lost_record_is_named(tmp_path, capsys, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (stored_run(tmp_path) / "run.json").unlink()
    assert main(command.split()) == 1
    assert "no run.json" in capsys.readouterr().err


def test_a_lost_tokenizer_config_is_named(megatron_ranks, capsys):
    train(megatron_ranks, "run")
    Path("run/tokenizer/tokenizer_config.json").unlink()
    for command in ("eval run", "export run new"):
        assert main(command.split()) == 1
        assert "tokenizer_config.json" in capsys.readouterr().err


RESUMING = f"recipe=dpo {TINY} data.tokenizer=bytes data.path=tests/fixtures/pairs.jsonl trainer.max_steps=3"


@pytest.mark.usefixtures("released_inputs")
def test_a_lost_reference_stops_a_resumed_run(megatron_ranks, tmp_path):
    run = stored_run(tmp_path)
    (run / "reference.safetensors").unlink()
    train(megatron_ranks, run, RESUMING, refused="reference.safetensors")


@pytest.mark.parametrize(("damage", "steps"), [(Path.unlink, [2]), (cut, [0, 2])], ids=["lost", "cut"])
@pytest.mark.usefixtures("released_inputs")
def test_a_run_resumes_without_all_its_metrics(megatron_ranks, tmp_path, damage, steps):
    run = stored_run(tmp_path)
    with (run / "metrics.jsonl").open("a") as file:
        file.write(" " * 50)  # so that half of the file holds the first line
    damage(run / "metrics.jsonl")
    rows = train(megatron_ranks, run, RESUMING)
    assert [row["step"] for row in rows] == steps
    assert rows[-1]["loss"] == pytest.approx(lines(FIXTURES / "dpo-4-steps.jsonl")[2]["loss"], 1e-4)


RECORDS = {
    "[]": "format is missing",
    "{}": "format is missing",
    '{"format": "2"}': "format is '2'",
    '{"format": 2, "recipe": "gpt", "model": 1}': "model.class is missing",
}


@pytest.mark.parametrize(("content", "problem"), RECORDS.items())
def test_a_record_of_another_shape_is_damaged(tmp_path, capsys, content, problem):
    (tmp_path / "run.json").write_text(content)
    assert main(["eval", str(tmp_path)]) == 1
    assert f"run.json is damaged: {problem}" in capsys.readouterr().err


def flip_a_bit(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


def test_a_flipped_bit_is_found(megatron_ranks, tmp_path, capsys):
    run = tmp_path / "run"
    train(megatron_ranks, run, "recipe=dpo")
    entries = check_index(run / "checkpoints/step=2-last/weights", False)
    entry = next(entry for entry in entries if entry.key == "module.output_layer.weight")
    flip_a_bit(entry.file, entry.offset + entry.length // 2)
    train(megatron_ranks, run, "recipe=dpo trainer.max_steps=4 parallel.dp=2", refused="distcp .*a checksum differs")
    assert main(["export", str(run), str(tmp_path / "out")]) == 1
    assert "a checksum differs" in capsys.readouterr().err

    flip_a_bit(entry.file, entry.offset + entry.length // 2)
    flip_a_bit(run / "reference.safetensors", -1)
    train(megatron_ranks, run, "recipe=dpo trainer.max_steps=4", refused="reference.safetensors is damaged")


@pytest.mark.parametrize("name", ["tokens.bin", "offsets.bin", "about.json"])
def test_a_damaged_token_cache_is_made_again(megatron_ranks, tmp_path, name):
    data = f"data.path={FIXTURES}/text.txt data.cache_dir={tmp_path}/cache trainer.max_steps=1"
    expected = train(megatron_ranks, tmp_path / "first", data)
    (path,) = tmp_path.glob(f"cache/*/{name}")
    path.write_bytes(path.read_bytes()[:8])
    assert "is damaged, and is made again" in train(megatron_ranks, tmp_path / "second", data, says=True)
    assert_same_run(lines(tmp_path / "second/metrics.jsonl"), expected, 0)


def offline(mode):
    wandb.teardown()
    os.environ["WANDB_MODE"] = mode


def test_the_loggers_get_every_step_across_a_resume(megatron_ranks, tmp_path):
    keys = f"{EVERY_2} trainer.tensorboard=true trainer.wandb=our-project parallel.pp=2"
    megatron_ranks(2, offline, "offline")
    try:
        train(megatron_ranks, tmp_path, f"{keys} trainer.max_steps=2")
        rows = train(megatron_ranks, tmp_path, f"{keys} trainer.max_steps=4")
    finally:
        megatron_ranks(2, offline, "disabled")
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for tag, key, written in [
        ("reduced_train_loss", "loss", rows),
        ("accuracy", "accuracy", rows),
        ("val_loss", "val_loss", lines(tmp_path / "validation.jsonl")),
    ]:
        logged = [(event.step, pytest.approx(event.value, 1e-5)) for event in events.Scalars(tag)]
        assert [(row["step"], row[key]) for row in written] == logged
    logs = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {log.name for log in logs} == {f"run-{json.loads((tmp_path / 'run.json').read_text())['id']}.wandb"}
    assert all(word in log.read_bytes() for log in logs for word in (b"our-project", b"val_loss"))


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_is_named_and_gets_no_marker(tmp_path, capsys, number):
    with mock.patch("fcntl.flock", side_effect=OSError(number, "no locks")):
        for _ in range(2):
            lock.acquire(tmp_path)
            assert "has no locks" in capsys.readouterr().out
