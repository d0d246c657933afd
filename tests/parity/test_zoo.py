"""Whatever stock torch resumes, every route resumes to the same training, bit for bit."""

import copy
import io
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardkeep
from harness import needs
from tests.parity import libraries  # noqa: F401  (It adds to the zoo.)
from tests.parity.zoo import ZOO
from tests.support.same import assert_same

STEPS = 3
pytestmark = pytest.mark.filterwarnings("ignore", "error::shardkeep.errors.CheckpointWarning")


def trained(entry, seed, steps):
    torch.manual_seed(seed)
    run = entry.build()
    for _ in range(steps):
        run.step()
    return run


def goes_on(run):
    """All that the run shows in the next steps. The last losses depend on every earlier update."""
    torch.manual_seed(99)
    seen = [run.step() for _ in range(STEPS + 1)]
    return [seen, [it.detach() for it in run.model.parameters() if type(it) is torch.nn.Parameter]]


def state_dicts(run):
    return {key: it.state_dict() for key, it in run.objects.items()}


def load_each(run, saved):
    for key, it in run.objects.items():
        it.load_state_dict(saved[key])


def stock(old, new, _):
    torch.save(state_dicts(old), file := io.BytesIO())
    load_each(new, torch.load(io.BytesIO(file.getvalue()), weights_only=False))


def checkpoint(old, new, folder):
    shardkeep.save(old.objects, folder)
    shardkeep.restore(folder, new.objects)


def export(old, new, folder):
    shardkeep.save(old.objects, folder)
    shardkeep.export(folder, folder / "a.pt")
    load_each(new, torch.load(folder / "a.pt", weights_only=True))


def load(old, new, folder):
    shardkeep.save(old.objects, folder)
    load_each(new, shardkeep.load(folder))


def stock_file(old, new, folder):
    torch.save(state_dicts(old), folder / "a.pt")
    shardkeep.restore(folder / "a.pt", new.objects)


def load_of_a_stock_file(old, new, folder):
    torch.save(state_dicts(old), folder / "a.pt")
    load_each(new, shardkeep.load(folder / "a.pt"))


def export_of_a_stock_file(old, new, folder):
    torch.save(state_dicts(old), folder / "a.pt")
    shardkeep.export(folder / "a.pt", folder / "b.pt")
    load_each(new, torch.load(folder / "b.pt", weights_only=True))


def dcp_directory(old, new, folder):
    dcp.save(state_dicts(old), checkpoint_id=folder, no_dist=True)
    shardkeep.restore(folder, new.objects)


def under_lightning(adapter):
    """Lightning hands an adapter the state dicts, and loads what the adapter reads back."""

    def route(old, new, folder):
        lightning, ours = needs.module("lightning"), needs.module("shardkeep.launch.lightning")
        io_plugin, saved = ours.ShardkeepIO(), state_dicts(old)
        whole = {"state_dict": saved.pop("model"), "optimizer_states": [saved.pop("optimizer")]}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*pickled objects")
            if adapter == "plugin":
                io_plugin.save_checkpoint(whole | saved, folder / "last.ckpt")
            else:
                strategy = ours.ShardkeepStrategy()
                trainer = lightning.Trainer(accelerator="cpu", strategy=strategy, logger=False)
                trainer.strategy.save_checkpoint(whole | saved, folder / "last.ckpt")
        found = io_plugin.load_checkpoint(folder / "last.ckpt", weights_only=False)
        load_each(
            new, found | {"model": found["state_dict"], "optimizer": found["optimizer_states"][0]}
        )

    return route


ROUTES = {
    "checkpoint": (checkpoint, "checkpoint"),
    "export": (export, "export"),
    "load": (load, "load"),
    "stock file": (stock_file, "stock"),
    "load of a stock file": (load_of_a_stock_file, "load"),
    "export of a stock file": (export_of_a_stock_file, "export"),
    "DCP": (dcp_directory, "dcp"),
    "Lightning's plugin": (under_lightning("plugin"), "plugin"),
    "Lightning's strategy": (under_lightning("strategy"), "strategy"),
}
CASES = [
    pytest.param(name, route, marks=[pytest.mark.slow] * (entry.slow or "Lightning" in route))
    for name, entry in ZOO.items()
    for route, (_, kind) in ROUTES.items()
    if kind not in entry.without
]
_expected = {}


def expected(name):
    """What stock torch gives. A run that was not resumed must differ, or nothing is shown."""
    if name not in _expected:
        old, new = trained(ZOO[name], 1, STEPS), trained(ZOO[name], 2, 0)
        stock(old, new, None)
        _expected[name] = copy.deepcopy(goes_on(new))
        with pytest.raises(AssertionError):
            assert_same(goes_on(trained(ZOO[name], 2, 0)), _expected[name])
    return _expected[name]


def assert_goes_on(new, old, name):
    found, wanted = goes_on(new), expected(name)
    try:
        assert_same(found, wanted)
    except (
        AssertionError
    ):  # Where stock torch is not exact, we may equal the run that never stopped.
        assert_same(found, goes_on(old))


@pytest.mark.parametrize(("name", "route"), CASES)
def test_training_goes_on_as_under_stock_torch(name, route, tmp_path):
    old, new = trained(ZOO[name], 1, STEPS), trained(ZOO[name], 2, 0)
    if name == "SWALR" and "anneal_func" in old.objects["scheduler"].state_dict():
        pytest.skip("this torch pickles a method of the scheduler, which is refused")
    ROUTES[route][0](old, new, tmp_path)
    assert_goes_on(new, old, name)


@pytest.mark.parametrize(("name", "route"), [it for it in CASES if it.values[1] == "checkpoint"])
def test_objects_that_have_trained_on_go_back(name, route, tmp_path):
    old, new = trained(ZOO[name], 1, STEPS), trained(ZOO[name], 2, STEPS + 2)
    checkpoint(old, new, tmp_path)
    assert_goes_on(new, old, name)
