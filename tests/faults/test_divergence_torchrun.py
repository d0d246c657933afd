"""A real job that diverges is restarted by torchrun, and ends as if it never had."""

import re

import pytest
import torch

import shardkeep
from harness import torchrun
from tests.faults import diverging_worker
from tests.faults.diverging_worker import BAD_STEP, STEPS
from tests.support.same import assert_same


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tier", "ending"), [("durable", "raises"), ("fast", "raises"), ("fast", "killed")]
)
def test_a_restart_goes_on_from_the_last_healthy_step(tmp_path, tier, ending):
    command = (diverging_worker.__file__, tmp_path, tier, ending)
    output = torchrun.run(2, *command, restarts=1, env={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})

    names = re.findall(rf"Step {BAD_STEP} has diverged: (.*?) turned NaN", output)
    assert len(names) == 2 and all("model/2.weight" in it and "0.weight" not in it for it in names)
    assert re.findall(r"rank 1 resumed step (None|\d+)", output) == ["None", str(BAD_STEP - 1)]
    assert f"Fell back to step {BAD_STEP - 1}, the last healthy one" in output

    results = torch.load(tmp_path / "results.pt")
    assert_same(results["restarted"], results["unbroken"])
    assert_same(dict(shardkeep.load(tmp_path / "run", only="model")), results["unbroken"])
    assert shardkeep.checkpoints(tmp_path / "run")[-1].step == STEPS
    assert not list(tmp_path.glob("node-*/*/*/step-*"))
