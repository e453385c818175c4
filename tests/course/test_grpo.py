"""The first turns of lesson 8's GRPO loop, on the real model."""

import re
from statistics import mean

import pytest

from tests import tiny


@pytest.mark.trial
def test_the_reward_rises(tmp_path):
    program = tiny.ROOT / "docs/examples/train_and_sample.py"
    printed = tiny.python(program, "--turns", 3, "--plot", tmp_path / "grpo.svg").stdout
    rewards = [float(reward) for reward in re.findall(r"reward ([\d.]+)", printed)]
    # Without training, these turns give 0.19, 0.25 and 0.12.
    assert len(rewards) == 3 and mean(rewards[1:]) > rewards[0] + 0.12
    # After the first turn, this holds only if the engine has the trainer's new weights.
    assert printed.count("first ratios 1.000 to 1.000") == 3
    assert "mean reward" in (tmp_path / "grpo.svg").read_text("utf-8")
