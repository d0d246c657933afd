"""Parameters that FSDP1 flattened together each get a step counter of their own."""

from pathlib import Path

import pytest
import torch

import shardkeep
from tests.support import layouts
from tests.support.same import by_key

STORED_BY_0_2 = Path(__file__).parents[1] / "released/format-2/fsdp1"
"""Two steps of `layouts.FSDP1` on one rank. Its counters are stored as one tied tensor."""


@pytest.fixture(params=["this release", pytest.param("0.2.0", marks=pytest.mark.host)])
def source(request, ranks, tmp_path):
    def train_and_save(rank):
        job = layouts.FSDP1()
        job.train(0)
        job.train(1)
        shardkeep.save(job.state, tmp_path / "saved", step=2)

    if request.param == "0.2.0":
        return STORED_BY_0_2
    ranks.run(1, train_and_save)
    return tmp_path / "saved"


@pytest.mark.parametrize("route", ["restore", "load", "export"])
def test_training_goes_on_from_flat_parameters_as_if_it_never_stopped(source, route, tmp_path):
    unbroken, resumed = layouts.Single(), layouts.Single(seed=1)
    if route == "restore":
        shardkeep.restore(source, resumed.state)
    else:
        shardkeep.export(source, tmp_path / "all.pt")
        plain = shardkeep.load(source) if route == "load" else torch.load(tmp_path / "all.pt")
        for key, entry in resumed.state.items():
            entry.load_state_dict(plain[key])
    for step in range(5):
        unbroken.train(step)
    for step in range(2, 5):
        resumed.train(step)
    assert {int(entry["step"]) for entry in resumed.optimizer.state.values()} == {5}
    got, wanted = by_key(resumed.weights()), by_key(unbroken.weights())
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-6)


def test_a_counter_that_an_optimizer_shares_on_purpose_stays_shared(tmp_path):
    def make():
        model = torch.nn.Linear(2, 2)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters())}

    saved, restored, counter = make(), make(), torch.tensor(3.0)
    for parameter in saved["model"].parameters():
        saved["optimizer"].state[parameter]["step"] = counter
    shardkeep.save(saved, tmp_path)
    shardkeep.restore(tmp_path, restored)
    first, second = (entry["step"] for entry in restored["optimizer"].state.values())
    assert first is second and first == 3
