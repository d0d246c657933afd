"""The figures of `diff` and `stats`, against torch's arithmetic on whole tensors."""

import json
import math

import pytest
import torch
from typer.testing import CliRunner

import shardkeep
from shardkeep import cli
from shardkeep.offline import chunks
from tests.support import faults

NAN, INF = math.nan, math.inf
DTYPES = [
    *(torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn),
    *(torch.complex128, torch.complex64, torch.int64, torch.uint8, torch.bool),
]


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(chunks, "_BATCH_BYTES", 1000)
    monkeypatch.setattr(chunks, "_CHUNK_ELEMENTS", 37)


def output(*arguments):
    return CliRunner().invoke(cli.app, list(map(str, arguments)), catch_exceptions=False).stdout


def by_path(rows):
    return {row["path"]: row for row in rows}


def diff(folder, first, second):
    shardkeep.save(first, folder / "first")
    torch.save(second, folder / "second.pt")
    rows = json.loads(output("diff", folder / "first", folder / "second.pt", "--json"))
    return by_path(rows["differences"])


def stats(source, *options):
    return by_path(json.loads(output("stats", source, "--json", *options)))


def samples(seed, dtypes=DTYPES):
    generator = torch.Generator().manual_seed(seed)
    parts = torch.rand(2, len(dtypes), 3, 7, 11, dtype=torch.float64, generator=generator) * 9
    made = zip(dtypes, torch.complex(*parts), strict=True)
    return {
        str(at): (it if dtype.is_complex else it.real * (it.imag > 2)).to(dtype)
        for at, (dtype, it) in enumerate(made)
    }


def wide(tensor):
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


@pytest.mark.parametrize("dtypes", [DTYPES, DTYPES[::-1]])
def test_diff_measures_every_dtype(tmp_path, dtypes):
    first, second = samples(0), samples(1, dtypes)
    rows = diff(tmp_path, first, second)
    assert rows.keys() == first.keys()
    for path, row in rows.items():
        gaps = (wide(second[path]) - wide(first[path])).abs()
        assert row["differing"] == gaps.count_nonzero()
        assert row["max_difference"] == pytest.approx(gaps.max().item(), rel=1e-15)
        relative = gaps.norm() / wide(first[path]).norm()
        assert row["relative_change"] == pytest.approx(relative.item(), rel=1e-12)


def test_diff_puts_the_tensor_that_blew_up_first(tmp_path):
    ones, mask = torch.ones(400), torch.tensor([-INF, NAN, 2.0])
    first = {"step": 1, "large": ones * 1e6, "mask": mask, "small": ones * 1e-3, "nan": ones}
    second = {"step": 2, "large": ones * 1.1e6, "mask": mask * 2, "small": ones * 1e30}
    second["nan"] = torch.cat([ones[1:], torch.tensor([NAN])])
    rows = diff(tmp_path, first | {"zero": ones * 0}, second | {"zero": ones})
    assert [(path, row.get("relative_change")) for path, row in rows.items()] == [
        ("nan", "nan"),
        ("zero", "inf"),
        ("small", pytest.approx(1e33)),
        ("mask", 1),
        ("large", pytest.approx(0.1)),
        ("step", None),
    ]


def test_stats_measures_every_dtype(tmp_path):
    shardkeep.save(state := samples(0), tmp_path)
    rows = stats(tmp_path)
    assert list(rows) == list(state)
    for path, row in rows.items():
        values = wide(state[path]).abs()
        expected = values.norm(), values.square().mean().sqrt(), values.max(), 0
        measured = [row[it] for it in ("norm", "rms", "max", "non_finite")]
        assert measured == pytest.approx(list(map(float, expected)), rel=1e-12)


def test_stats_takes_extremes_and_sorts(tmp_path):
    def doubles(*values):
        return torch.tensor(values, dtype=torch.float64)

    state = {"tiny": doubles(3e-300, -4e-300), "huge": doubles(3e300, -4e300), "code": print}
    state |= {"bad": doubles(NAN, -INF, 3, -4), "empty": doubles(), "many": torch.ones(900)}
    state["packed"] = torch.ones(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    torch.save(
        state | {"tied": state["many"], "scalar": torch.tensor(7)}, file := tmp_path / "a.pt"
    )
    rows = stats(file, "--sort", "norm")
    assert list(rows) == ["bad", "huge", "many", "tied", "scalar", "tiny", "empty", "packed"]
    norms = [row["norm"] for row in rows.values()]
    assert norms.pop() is None
    assert norms == pytest.approx([5, 5e300, 30, 30, 7, 5e-300, 0], rel=1e-12, abs=0)
    assert (rows["bad"]["max"], rows["bad"]["non_finite"]) == (4, 2)
    assert list(stats(file, "--sort", "max"))[:3] == ["bad", "huge", "scalar"]
    lines = output("stats", file, "--sort", "non-finite").splitlines()
    assert lines[1].split() == ["5", "3.536", "4", "2", "float64", "[4]", "bad"]
    assert lines[-1] == "8 tensors, 1 with NaNs or infinities."


def test_optimizer_state_goes_by_the_parameters_name(tmp_path):
    model = torch.nn.Linear(3, 2)
    for name, parameters in ("a", [model.weight, model.bias]), ("b", [model.bias, model.weight]):
        optimizer = torch.optim.Adagrad(parameters, initial_accumulator_value=1)
        optimizer.state[model.bias]["sum"] += name == "b"
        shardkeep.save({"model": model, "optimizer": optimizer}, tmp_path / name)
    path, only = "optimizer/state/model/bias/sum", ("--only", "optimizer/state")
    assert stats(tmp_path / "b")[path]["max"] == 2
    assert list(stats(tmp_path / "b", "--only", path.removesuffix("/sum"))) == ["step", "sum"]
    assert path in by_path(json.loads(output("show", tmp_path / "b", "--json"))["tree"])
    assert output("diff", tmp_path / "a", tmp_path / "b", *only).splitlines() == [
        "model/bias/sum  relative change 1; 2 of 2 elements, by at most 1",
        "1 different, 3 the same.",
    ]
    shardkeep.export(tmp_path / "b", tmp_path / "b.pt")
    assert output("diff", tmp_path / "b", tmp_path / "b.pt").startswith("0 different")


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint64, torch.float64])
def test_diff_is_exact_for_integers_that_a_float_cannot_hold(tmp_path, dtype):
    first = {"n": torch.tensor([2**62 + 3, 2**62]), "low": torch.tensor([-(2**63)])}
    second = {"n": torch.tensor([2**62] * 2, dtype=dtype), "low": torch.tensor([1 - 2**63])}
    rows = diff(tmp_path, first, second)
    assert (rows["n"]["differing"], rows["n"]["max_difference"]) == (1, 3)
    assert rows["n"]["relative_change"] * 2**62 == pytest.approx(3 / math.sqrt(2))
    assert rows["low"]["max_difference"] == 1


def test_a_norm_that_overflows_spoils_no_other_figure(tmp_path):
    huge = torch.full((100,), 1e308, dtype=torch.float64)
    rows = diff(tmp_path, {"w": huge}, {"w": huge * 0.9})
    assert rows["w"]["relative_change"] == pytest.approx(0.1)
    assert stats(tmp_path / "first")["w"]["rms"] == pytest.approx(1e308)


@pytest.mark.filterwarnings("ignore::shardkeep.CheckpointWarning")
def test_tensors_that_differed_between_ranks_are_shown_rank_by_rank(tmp_path):
    def save(rank, group):
        model = torch.nn.BatchNorm1d(2)
        shardkeep.save({"model": model}, tmp_path / "good", process_group=group)
        if rank:
            model.weight.data[0] = model.running_mean[0] = NAN
        shardkeep.save({"model": model}, tmp_path / "bad", process_group=group)

    faults.in_threads(2, save)
    good, bad = tmp_path / "good", tmp_path / "bad"
    spoiled = ["model/weight/rank 1", "model/running_mean/rank 1"]
    rows = stats(bad)
    assert [path for path, row in rows.items() if row["non_finite"]] == spoiled
    assert rows["model/weight/rank 0"]["rms"] == 1 and "model/bias" in rows
    for pair, expected in [((good, bad), spoiled), ((bad, good), spoiled), ((bad, bad), [])]:
        assert list(by_path(json.loads(output("diff", *pair, "--json"))["differences"])) == expected
