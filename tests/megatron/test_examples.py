"""The examples of RL and distillation learn, when run as their docstrings say."""

import re
import subprocess
import sys

import pytest


def printed(example, *names):
    command = [sys.executable, "-m", f"examples.{example}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [[float(number) for number in re.findall(rf"{name} ([\d.]+)", result.stdout)] for name in names]


@pytest.mark.slow
def test_grpo_raises_the_reward():
    rewards, clipped, skipped = printed("grpo", "reward", "clipped", "skipped")
    assert rewards[0] < 0.15
    assert rewards[-1] > 0.9
    assert max(clipped) > 0
    assert skipped[-1] > skipped[0]


@pytest.mark.slow
def test_the_student_becomes_as_good_as_its_teacher():
    divergences, (teacher, first, *_, last) = printed("distillation", "divergence", "held-out loss")
    assert divergences[-1] < 0.02 * divergences[0]
    assert first > 2
    assert max(teacher, last) < 0.8
