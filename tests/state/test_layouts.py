"""Every layout saves, and every other restores it."""

import pytest
import torch

import shardkeep
from tests.support import layouts
from tests.support.layouts import LAYOUTS
from tests.support.same import assert_same, by_key

STEPS = 2


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-5, check_device=False)


@pytest.fixture(scope="module")
def unsharded():
    """The plain run's state after each number of steps."""
    job, states = layouts.Single(), {}
    for step in range(STEPS + 2):
        job.train(step)
        states[step + 1] = job.whole()
    return states


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    """For each layout, its checkpoint and the state that it had."""

    def train_and_save(rank, layout, path):
        job = layout()
        if job.takes_part:
            for step in range(STEPS):
                job.train(step)
            shardkeep.save(job.state, path, **job.options)
            return job.whole()

    root = tmp_path_factory.mktemp("layouts")
    return {
        name: (root / name, ranks.run(size, train_and_save, layout, root / name)[-1])
        for name, (layout, size) in LAYOUTS.items()
    }


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_exports_the_plain_model_and_optimizer(name, saved, unsharded, tmp_path):
    path, had = saved[name]
    assert_close(had, unsharded[STEPS])
    plain = layouts.Single(seed=1)
    if name == "interleaved-2":  # Its stages delete each other's layers, and so lose their order.
        with pytest.raises(shardkeep.StateMismatchError, match="in which order"):
            shardkeep.export(path, tmp_path / "all.pt")
        shardkeep.restore(path, (whole := layouts.Single(seed=2)).state)
        shardkeep.save(whole.state, path := tmp_path / "whole")
    for entry in plain.state:
        shardkeep.export(path, tmp_path / f"{entry}.pt", only=entry)
        plain.state[entry].load_state_dict(torch.load(tmp_path / f"{entry}.pt", weights_only=True))
    assert_same(plain.whole(), had)
    plain.train(STEPS)
    plain.train(STEPS + 1)
    assert_close(plain.whole(), unsharded[STEPS + 2])


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.slow
def test_a_layout_restores_what_each_layout_saved_and_trains_on(name, saved, unsharded, ranks):
    def restore_each(rank, layout):
        for source, (path, had) in saved.items():
            job = layout(seed=1)
            if job.takes_part:
                shardkeep.restore(path, job.state, **job.options)
                assert_same(job.whole(), had, source)
                job.train(STEPS)
                assert_close(by_key(job.weights()), unsharded[STEPS + 1]["weights"])
                assert job.rates().items() <= rates.items(), source

    plain = layouts.Single()
    for step in range(STEPS + 1):
        plain.train(step)
    rates = plain.rates()
    layout, size = LAYOUTS[name]
    ranks.run(size, restore_each, layout)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_run_that_saves_at_every_step_equals_one_that_never_saves(name, ranks, tmp_path):
    def run(rank, layout):
        quiet, saving = layout(), layout()
        if not quiet.takes_part:
            return
        for step in range(3):
            quiet.train(step)
        generator = torch.get_rng_state()
        with shardkeep.Checkpointer(tmp_path, **saving.options) as checkpointer:
            for step in range(3):
                checkpointer.save(step, saving.state)
                assert step or torch.equal(torch.get_rng_state(), generator)
                saving.train(step)
        assert_same(saving.whole(), quiet.whole())

    layout, size = LAYOUTS[name]
    ranks.run(size, run, layout)


@pytest.mark.parametrize(
    ("name", "size"),
    [("FSDP2", 2), ("FSDP1", 2), ("FSDP1", 1), ("FSDP1Original", 2), ("FSDP1GradOp", 2)],
)
def test_a_forward_without_backward_disturbs_neither_save_nor_resume(name, size, ranks, tmp_path):
    def run(rank):
        layout = getattr(layouts, name)
        first, second = layout(), layout(seed=1)
        first.train(0)
        first.model(layouts.batch(9)[0])
        shardkeep.save(first.state, tmp_path)
        second.train(5)
        second.model(layouts.batch(9)[0])
        shardkeep.restore(tmp_path, second.state)
        never_evaluated = layout()
        never_evaluated.train(0)
        for job in (first, second, never_evaluated):
            job.train(1)
        assert_same(first.whole(), never_evaluated.whole())
        assert_same(second.whole(), never_evaluated.whole())

    ranks.run(size, run)


def test_a_checkpointer_opened_before_the_first_forward_saves_the_newer_weights(ranks, tmp_path):
    def run(rank):
        job = layouts.FSDP2()
        with shardkeep.Checkpointer(tmp_path) as checkpointer:
            checkpointer.save(0, job.state)
            job.train(0)
            checkpointer.save(1, job.state)
        return job.weights()

    weights = ranks.run(4, run)[0]
    assert_same(by_key(shardkeep.load(tmp_path, only="model")), by_key(weights))
    before = shardkeep.load(tmp_path, step=0, only="model")
    assert_same(by_key(before), by_key(layouts.Net().state_dict()))


@pytest.mark.parametrize("name", ["Zero", "FSDP1", "FSDP1Original", "FSDP2"])
def test_saving_and_restoring_gather_nothing(name, ranks, tmp_path):
    def run(rank):
        job = getattr(layouts, name)()
        job.train(0)
        with torch.profiler.profile() as profile:
            shardkeep.save(job.state, tmp_path)
            shardkeep.restore(tmp_path, job.state)
        with torch.profiler.profile() as training:
            job.train(1)
        return [[e.name for e in p.events() if "c10d" in e.name] for p in (profile, training)]

    for checkpointing, training in ranks.run(2, run):
        assert training and not checkpointing
