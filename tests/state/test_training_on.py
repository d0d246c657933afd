"""Training goes on for several steps after each change of layout, as if there had been none.

Equal values after a restore do not show this: a shared step counter has the right value too.
"""

import functools
import itertools

import pytest
import torch

import shardkeep
from tests.support import layouts
from tests.support.layouts import LAYOUTS
from tests.support.same import by_key

BEFORE, AFTER = 2, 4
NAMES = list(LAYOUTS)
QUICK = set(zip(NAMES, NAMES[5 % len(NAMES) :] + NAMES[: 5 % len(NAMES)], strict=True))
"""Each layout saves for one other, and restores from one other."""
PAIRS = [
    pytest.param(*pair, marks=() if pair in QUICK else pytest.mark.slow)
    for pair in itertools.product(NAMES, NAMES)
]


def trained(job, steps):
    for step in steps:
        job.train(step)
    return job


@pytest.fixture(scope="module")
def unbroken():
    return trained(layouts.Single(), range(BEFORE + AFTER))


@pytest.fixture(scope="module")
def sources_of(ranks, tmp_path_factory):
    """For a layout's name, its checkpoint and the export of that, made when first needed."""

    def save(rank, layout, path):
        if (job := layout()).takes_part:
            shardkeep.save(trained(job, range(BEFORE)).state, path, **job.options)

    @functools.cache
    def sources(name):
        folder, (layout, size) = tmp_path_factory.mktemp(name), LAYOUTS[name]
        ranks.run(size, save, layout, saved := folder / "saved")
        if name == "interleaved-2":  # Its order is not stored, so it is exported as the docs say.
            shardkeep.restore(saved, (whole := layouts.Single(seed=2)).state)
            shardkeep.export(whole.state, folder / "all.pt")
        else:
            shardkeep.export(saved, folder / "all.pt")
        return {"checkpoint": saved, "export": folder / "all.pt"}

    return sources


def assert_follows(whole, rates, unbroken):
    torch.testing.assert_close(whole, unbroken.whole(), rtol=1e-3, atol=1e-5, check_device=False)
    assert rates.items() <= unbroken.rates().items()


@pytest.mark.parametrize(("saved", "live"), PAIRS)
def test_a_layout_trains_on_from_another_layouts_checkpoint_and_export(
    saved, live, sources_of, unbroken, ranks
):
    def resume(rank, layout, source):
        if (job := layout(seed=1)).takes_part:
            shardkeep.restore(source, job.state, **job.options)
            trained(job, range(BEFORE, BEFORE + AFTER))
            return by_key(job.whole()), job.rates()

    (layout, size), sources = LAYOUTS[live], dict(sources_of(saved))
    if issubclass(layout, layouts.Pipeline) and LAYOUTS[saved][0] is not layouts.Pipeline:
        del sources["export"]  # A stage needs `param_names`, which only a pipeline's export has.
    for source in sources.values():
        for result in filter(None, ranks.run(size, resume, layout, source)):
            assert_follows(*result, unbroken)


@pytest.mark.parametrize("saved", NAMES)
def test_stock_torch_trains_on_from_a_layouts_export(saved, sources_of, unbroken):
    job, exported = layouts.Single(seed=1), torch.load(sources_of(saved)["export"])
    for key, part in job.state.items():
        part.load_state_dict(exported[key])
    trained(job, range(BEFORE, BEFORE + AFTER))
    assert_follows(job.whole(), job.rates(), unbroken)
