"""`average`: any mix of formats and layouts, against a mean of whole tensors in float64."""

import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard

import shardkeep
from harness import needs
from shardkeep import average
from shardkeep.restoring import averaged_manifest, averaged_source, averaging, equal_tensors
from tests.support import faults

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(averaged_source, "_BYTES_AT_ONCE", 8192)


def model(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(70, 45), torch.nn.Linear(45, 3))


def mean(states, weights=None):
    weights = weights or [1] * len(states)
    return {
        key: (
            sum(w * it[key].double() for w, it in zip(weights, states, strict=True)) / sum(weights)
        ).to(last.dtype)
        for key, last in states[-1].items()
    }


def assert_mean(found, expected):
    """To a few roundings in float32, of inputs that are about 0.1."""
    torch.testing.assert_close(dict(found), expected, rtol=1.2e-7, atol=3e-8, equal_nan=True)


def saved(folder, *states):
    return [shardkeep.save(it, folder / str(number)) for number, it in enumerate(states)]


def in_four_formats(folder):
    states = [model(seed).state_dict() for seed in range(4)]
    paths = [folder / name for name in ("a.pt", "b.safetensors", "dcp", "ours")]
    torch.save(states[0], paths[0])
    safetensors.torch.save_file(states[1], paths[1])
    dcp.save(states[2], checkpoint_id=paths[2], no_dist=True)
    shardkeep.save(states[3], paths[3])
    return paths, states


@pytest.mark.parametrize("weights", [None, [1, 0, 2.5, 4], [0, 1, 1, 0]])
def test_formats_mix_in_a_load_a_restore_and_each_export(tmp_path, weights):
    paths, states = in_four_formats(tmp_path)
    source, expected = average(paths, weights), mean(states, weights)
    assert_mean(shardkeep.load(source), expected)
    shardkeep.restore(source, live := model(9))
    assert_mean(live.state_dict(), expected)
    shardkeep.export(source, tmp_path / "out.pt")
    assert_mean(torch.load(tmp_path / "out.pt"), expected)
    shardkeep.export(source, tmp_path / "out.safetensors", dtype="bfloat16")
    halves = safetensors.torch.load_file(tmp_path / "out.safetensors")
    torch.testing.assert_close(halves, {key: it.bfloat16() for key, it in expected.items()})


def sharded(seed):
    return fully_shard(model(seed), mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))


def restored_on_ranks(rank, paths):
    try:
        shardkeep.restore(average(paths), live := sharded(9))
    except shardkeep.CheckpointError as error:
        return f"{type(error).__name__}: {error}"
    return {key: it.full_tensor() for key, it in live.state_dict().items()}


def test_layouts_mix_in_a_sharded_model_and_in_a_shared_export(ranks, tmp_path):
    paths, states = in_four_formats(tmp_path)
    paths, states = [*paths, tmp_path / "rows"], [*states, model(7).state_dict()]
    ranks.run(3, lambda rank: shardkeep.save(sharded(7).state_dict(), paths[-1]).step)
    for found in ranks.run(2, restored_on_ranks, paths):
        assert_mean(found, mean(states))
    ranks.run(2, lambda rank: shardkeep.export(average(paths), f"{tmp_path}/hub/", collective=True))
    assert_mean(shardkeep.load(tmp_path / "hub"), mean(states))
    for error in ranks.run(2, lambda rank: restored_on_ranks(rank, paths[rank:])):
        assert "Every rank must average the same sources" in error

    data = bytearray(paths[0].read_bytes())
    data[data.index(states[0]["0.weight"].numpy().tobytes())] ^= 1
    paths[0].write_bytes(data)
    for error in ranks.run(2, restored_on_ranks, paths):
        assert "a.pt is damaged" in error


def test_each_rank_s_own_tensors_are_averaged_with_that_rank_s(ranks, tmp_path):
    def save(rank, name, value):
        state = {"own": shardkeep.PerRank(torch.full((2,), value + rank)), "w": torch.ones(1)}
        shardkeep.save(state, tmp_path / name)

    ranks.run(2, save, "a", 0.0)
    ranks.run(2, save, "b", 10.0)
    save(0, "alone", 0.0)
    found = shardkeep.load(average([tmp_path / "a", tmp_path / "b"]))["own"]
    assert [it.tolist() for it in found] == [[5, 5], [6, 6]]
    with pytest.raises(shardkeep.StateMismatchError, match=r"own \(of 2 ranks\)"):
        shardkeep.load(average([tmp_path / "a", tmp_path / "alone"]))


def test_all_but_floating_point_tensors_comes_from_the_last_and_training_goes_on(tmp_path):
    def job(seed):
        live = torch.nn.Sequential(model(seed), torch.nn.BatchNorm1d(3))
        return {"model": live, "optimizer": torch.optim.AdamW(live.parameters()), "note": seed}

    def train(state):
        state["model"](torch.randn(8, 70)).square().mean().backward()
        state["optimizer"].step()

    state = job(0)
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        for step in (1, 2, 3):
            train(state)
            checkpointer.save(step, state | {"note": step})
    each = [shardkeep.load(it) for it in shardkeep.checkpoints(tmp_path)]
    state = job(1)
    assert shardkeep.restore(average(shardkeep.checkpoints(tmp_path)), state).step == 3
    moments = state["optimizer"].state_dict()["state"][0]
    assert state["note"] == moments["step"] == state["model"][1].num_batches_tracked == 3
    expected = mean([it["optimizer"]["state"][0] for it in each])
    torch.testing.assert_close(moments["exp_avg"], expected["exp_avg"])
    train(state)
    assert all(it.isfinite().all() for it in state["model"].parameters())


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
)
def test_the_mean_of_equal_tensors_is_that_tensor(tmp_path, dtype):
    values = torch.randn(2500, dtype=dtype)
    values[:2] = (
        torch.finfo(dtype).max
        if dtype.is_complex
        else torch.tensor([-torch.inf, torch.finfo(dtype).max])
    )
    state = {"w": values, "empty": torch.ones(0, 3), "scalar": torch.tensor(0.1)}
    found = shardkeep.load(average(saved(tmp_path, state) * 7))
    torch.testing.assert_close(found, state, rtol=0, atol=0)


def test_infinities_and_values_whose_difference_overflows(tmp_path):
    big, inf, nan = torch.finfo().max, torch.inf, torch.nan
    rows = [big, inf, 1, inf, nan, -0.0, 0.1], [-big, 1, -inf, -inf, 1, -0.0, 0.1]
    sources = saved(tmp_path, *({"w": torch.tensor(it)} for it in rows))
    found = shardkeep.load(average(sources, [3, 1]), only="w")
    torch.testing.assert_close(
        found, torch.tensor([big / 2, inf, -inf, nan, nan, 0, 0.1]), equal_nan=True
    )
    assert found[5].signbit() and found[6] == torch.tensor(0.1)


def test_a_large_value_with_a_small_weight_does_not_swamp_the_others(tmp_path):
    sources = saved(tmp_path, {"w": torch.tensor(1e8)}, {"w": torch.tensor(1.0)})
    assert shardkeep.load(average(sources, [1e-9, 1]), only="w").item() == pytest.approx(1.1)


def test_an_export_to_float32_keeps_what_bfloat16_would_round_away(tmp_path):
    sources = saved(tmp_path, *({"w": torch.tensor([it]).bfloat16()} for it in (256.0, 258.0)))
    shardkeep.export(average(sources), tmp_path / "out.pt", dtype="float32")
    assert torch.load(tmp_path / "out.pt")["w"].item() == 257


@pytest.mark.parametrize("order", [1, -1])
def test_a_tie_stays_only_if_every_source_has_it(tmp_path, order):
    one = torch.ones(3)
    tied, apart = saved(tmp_path, {"a": one, "b": one}, {"a": one * 3, "b": one * 5})
    both = shardkeep.load(average([tied, tied]))
    assert both["a"] is both["b"]
    source = average([tied, apart][::order])
    assert {key: it[0] for key, it in shardkeep.load(source).items()} == {"a": 2, "b": 3}
    assert shardkeep.load(source, only="b")[0] == 3
    assert shardkeep.load(source, rename={"a": None, "b": "c"})["c"][0] == 3


def test_keys_and_shapes_that_differ_are_named_unless_they_are_left_out(tmp_path):
    one = {"model": {"w": torch.ones(2)}, "wide": torch.ones(2), "old": torch.ones(1)}
    two = {"model": {"w": torch.zeros(2)}, "wide": torch.ones(3), "new": torch.ones(1)}
    source = average(saved(tmp_path, one, two))
    named = r"first has old; only the second has new; .* differ in wide \(\(2,\) and \(3,\)\)"
    with pytest.raises(shardkeep.StateMismatchError, match=named):
        shardkeep.restore(source, two)
    assert two["model"]["w"].tolist() == [0, 0]
    assert shardkeep.load(source, only="model")["w"].tolist() == [0.5, 0.5]
    with pytest.raises(shardkeep.UsageError, match=r"In .*/0/.*There is no new"):
        shardkeep.load(source, only="new")


@pytest.mark.parametrize("kind", ["sparse", "float8_e4m3fn", "float4_e2m1fn_x2"])
def test_a_tensor_that_is_more_than_its_numbers_is_refused(tmp_path, kind):
    if kind == "sparse":
        odd, named = torch.ones(2).to_sparse(), "odd"
    elif hasattr(torch, kind):
        odd, named = torch.ones(2, dtype=torch.uint8).view(getattr(torch, kind)), rf"odd \({kind}\)"
    else:
        pytest.skip(f"This torch has no {kind}.")
    source = average(saved(tmp_path, {"odd": odd, "w": torch.ones(1)}) * 2)
    with pytest.raises(shardkeep.UnsupportedStateError, match=rf"{named} in .* cannot be averaged"):
        shardkeep.load(source)
    assert shardkeep.load(source, only="w") == 1


def test_damage_in_any_source_fails_the_export_and_no_source_is_replaced(tmp_path):
    paths, _ = in_four_formats(tmp_path)
    with pytest.raises(shardkeep.UsageError, match="overwrite"):
        shardkeep.export(average([paths[0], paths[3]]), paths[0])
    faults.flip(next(paths[3].rglob("*.shard")), 100)
    with pytest.raises(shardkeep.CorruptCheckpointError, match="ours"):
        shardkeep.export(average(paths[::-1]), tmp_path / "out.pt")
    assert shardkeep.checkpoints(paths[3])[0].marks == {"damaged"}
    assert not (tmp_path / "out.pt").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        *(("run",), ([],), ([{}],), ({"a", "b"},), (["a"], [0]), (["a"], 1), (["a"], [1, 2])),
        *((["a", "b"], it) for it in ([1, -1], {0: 0.25, 1: 0.75}, {3, 1})),
    ],
)
def test_wrong_arguments_are_refused(arguments):
    with pytest.raises(shardkeep.UsageError):
        average(*arguments)


@pytest.mark.parametrize(
    "weights", [torch.tensor([1, 3]), [np.float32(1), torch.tensor(3)], {"a": 1, "b": 3}.values()]
)
def test_weights_may_be_any_numbers_in_order(weights):
    assert average(["a", "b"], weights).weights == (1, 3)


def test_the_command_takes_the_last_healthy_checkpoints_of_the_lineage(tmp_path):
    def export(*words):
        words = ["-m", "shardkeep", "export", root, tmp_path / "out.pt", "--average", *words]
        done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
        return done.stderr or torch.load(tmp_path / "out.pt")["model"]["weight"].item()

    root, live = tmp_path / "run", torch.nn.Linear(1, 1)
    with shardkeep.Checkpointer(root) as job, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for step, value in {1: 1, 2: 2, 3: 100, 4: 4, 5: torch.nan, 6: 12}.items():
            if step == 4:
                job.resume({"model": live}, step=2)
            live.weight.data.fill_(value)
            job.save(step, {"model": live})
    assert export("3") == (2 + 4 + 12) / 3
    assert export("2", "--step", "4") == (2 + 4) / 2
    assert "only 4 healthy checkpoints" in export("5")
    shardkeep.copy(root, root, step=4)
    assert average(root, torch.tensor([1.0, 1, 2]), last=3).steps == (1, 2, 4)
    assert shardkeep.load(average(root, [1, 1, 2], last=3))["model"]["weight"] == (1 + 2 + 8) / 4


def run_with_optimizer(root, **rules):
    """Steps 1 to 3. Returns the model's state at each."""
    with shardkeep.Checkpointer(root, **rules) as job:
        for step in (1, 2, 3):
            job.save(step, {"model": model(step), "optimizer": torch.randn(300_000)}).result()
    return [model(step).state_dict() for step in (1, 2, 3)]


def test_the_models_of_a_thinned_run_are_averaged(tmp_path):
    root, out = tmp_path / "run", tmp_path / "out.pt"
    states = run_with_optimizer(root, keep_last=1, keep_every=1, keep_only="model")
    found = shardkeep.checkpoints(root)
    assert ["thinned" in it.marks for it in found] == [True, True, False]
    words = ["-m", "shardkeep", "export", root, out, "--average", "3", "--only", "model"]
    subprocess.run([sys.executable, *words], check=True)
    assert_mean(torch.load(out), mean(states))
    shardkeep.restore(average(found[::-1]), live := model(9), only="model")
    assert_mean(live.state_dict(), mean(states))
    with pytest.raises(shardkeep.StateMismatchError, match=r"\(thinned\) .* second has optimizer"):
        shardkeep.load(average(found))


def test_open_takes_an_average_and_a_thinned_checkpoint(tmp_path):
    states = run_with_optimizer(tmp_path, keep_last=1, keep_every=1, keep_only="model")
    thinned = shardkeep.checkpoints(tmp_path)[:2]
    for source, expected in ((thinned[0], states[0]), (average(thinned), mean(states[:2]))):
        with shardkeep.open(source) as opened:
            assert list(opened) == [f"model/{key}" for key in expected]
            assert_mean({key: opened[f"model/{key}"][...] for key in expected}, expected)
            part = opened["model/0.weight"][3:40:2, 5]
            torch.testing.assert_close(part, expected["0.weight"][3:40:2, 5])


@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize("fate", ["deleted", "thinned"])
def test_an_input_that_retention_takes_is_named(tmp_path, monkeypatch, fate, step):
    run_with_optimizer(root := tmp_path / "run")
    found, match_tensors = shardkeep.checkpoints(root), averaged_manifest.match_tensors

    def match_and_take(*arguments):
        if fate == "deleted":
            shutil.rmtree(found[step - 1].path)
        else:
            shardkeep.thin(found[step - 1], only="model", force=True)
        return match_tensors(*arguments)

    monkeypatch.setattr(averaged_manifest, "match_tensors", match_and_take)
    with pytest.raises(shardkeep.CheckpointNotFoundError, match=f"has been {fate} since"):
        shardkeep.load(average(found))
    assert not any("damaged" in it.marks for it in shardkeep.checkpoints(root))


def test_an_export_starts_over_when_an_input_is_thinned(tmp_path, monkeypatch):
    states = run_with_optimizer(root := tmp_path / "run")
    found, match_tensors, calls = shardkeep.checkpoints(root), averaged_manifest.match_tensors, []

    def match_and_thin(*arguments):
        calls.append(shardkeep.thin(found[0], only="model"))
        return match_tensors(*arguments)

    monkeypatch.setattr(averaged_manifest, "match_tensors", match_and_thin)
    shardkeep.export(average(found), tmp_path / "out.pt", only="model")
    assert len(calls) == 2
    assert_mean(torch.load(tmp_path / "out.pt"), mean(states))


def test_an_input_that_is_deleted_before_it_is_opened_is_not_called_corrupt(tmp_path, monkeypatch):
    run_with_optimizer(root := tmp_path / "run")
    found, choose = shardkeep.checkpoints(root), averaging.LocatedAverage.choose

    def choose_and_delete(*arguments):
        names = choose(*arguments)
        shutil.rmtree(found[0].path, ignore_errors=True)
        return names

    monkeypatch.setattr(averaging.LocatedAverage, "choose", choose_and_delete)
    with pytest.raises(shardkeep.CheckpointNotFoundError, match=found[0].path):
        shardkeep.export(average(found), tmp_path / "out.pt")
    assert not (tmp_path / "out.pt").exists()


def test_a_checkpoint_that_is_thinned_while_it_is_open_is_not_marked_as_damaged(tmp_path):
    run_with_optimizer(tmp_path)
    with shardkeep.open(tmp_path, step=1) as opened:
        shardkeep.thin(tmp_path, step=1, only="model")
        with pytest.raises(shardkeep.CheckpointNotFoundError, match="has been thinned since"):
            opened["optimizer"][...]
    assert shardkeep.checkpoints(tmp_path)[0].marks == {"thinned"}


def test_sources_on_a_store_and_on_a_disk_mix(bucket, tmp_path):
    url, options = bucket
    paths, states = in_four_formats(tmp_path)
    paths[3] = shardkeep.copy(paths[3], f"{url}/run", storage_options=options)
    shardkeep.export(paths[0], f"{url}/a.pt", storage_options=options)
    source = average([f"{url}/a.pt", *paths[1:]])
    assert_mean(shardkeep.load(source, storage_options=options), mean(states))


@pytest.mark.slow
def test_an_average_of_a_run_becomes_a_folder_that_transformers_opens(tmp_path):
    transformers = needs.module("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
    models = [transformers.GPT2LMHeadModel(config) for _ in range(2)]
    source = average(saved(tmp_path, *({"model": it} for it in models)))
    shardkeep.export(source, f"{tmp_path}/hub/", only="model")
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hub")
    assert_mean(opened.state_dict(), mean([it.state_dict() for it in models]))


def tied(seed):
    made = model(seed)
    made.append(torch.nn.Linear(45, 3))[2].weight = made[1].weight
    return made


@pytest.mark.parametrize("prefix", ["", "module._orig_mod."])
def test_a_hub_file_is_averaged_with_its_fine_tuning_run(tmp_path, prefix):
    base, tuned = tied(0).state_dict(), tied(1)
    stored = {prefix + key: it for key, it in base.items() if key != "2.weight"}
    safetensors.torch.save_file(stored, tmp_path / "base.safetensors")
    shardkeep.save({"model": tuned, "optimizer": torch.ones(3)}, tmp_path / "run")
    found = shardkeep.load(average([tmp_path / "base.safetensors", tmp_path / "run"]), only="model")
    assert_mean(found, mean([base, tuned.state_dict()]))
    assert found["1.weight"] is found["2.weight"]


def test_the_mean_of_mixed_dtypes_has_one_that_holds_them_all(tmp_path):
    sources = saved(tmp_path, {"w": torch.tensor([1e6])}, {"w": torch.zeros(1).half()})
    assert_mean(shardkeep.load(average(sources)), {"w": torch.tensor([5e5])})


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        *(("int8", (40, 9)), ("int16", (4, 9, 10)), ("int64", (40, 9)), ("uint8", (360,))),
        ("int32", (16,)),  # The shape of a GPU generator's state, but not its dtype.
    ],
)
def test_quantized_weights_are_averaged_only_if_their_integers_are_equal(
    tmp_path, monkeypatch, dtype, shape
):
    monkeypatch.setattr(equal_tensors, "_BATCH_ELEMENTS", 100)
    codes = torch.ones(shape, dtype=getattr(torch, dtype))
    (other := codes.clone()).view(-1)[-1] = 2
    states = [
        {"codes": it, "scale": torch.ones(2) * n} for n, it in enumerate([codes, other, codes])
    ]
    first, differing, last = saved(tmp_path, *states)
    safetensors.torch.save_file(states[0], hub := tmp_path / "a.safetensors")
    for equal in (first, hub):
        found = shardkeep.load(average([equal, last]))
        assert torch.equal(found["codes"], codes) and found["scale"].tolist() == [1, 1]
    live = {"codes": codes * 0, "scale": torch.zeros(2)}
    with pytest.raises(shardkeep.UnsupportedStateError, match=r"differ in codes.*Dequantize"):
        shardkeep.restore(average([first, differing, last]), live)
    assert not any(it.any() for it in live.values())


def test_counters_indexes_and_generators_may_differ(tmp_path):
    def state(seed):
        torch.manual_seed(seed)
        return {
            "w": torch.rand(3),
            "count": torch.tensor([[seed]], dtype=torch.int32),
            "order": torch.randperm(50),
            "cpu": torch.get_rng_state(),
            "rng": shardkeep.RNG(),
            "loader": {"left": torch.randperm(50).int()},
        }

    found = shardkeep.load(average(saved(tmp_path, state(0), last := state(1))))
    assert all(torch.equal(found[it], last[it]) for it in ("count", "order", "cpu"))


@pytest.mark.parametrize("kind", ["replicated", "own"])
def test_integers_that_differ_in_one_rank_s_share_are_refused_on_all(ranks, tmp_path, kind):
    def state(rank, last):
        codes = torch.zeros(3, 2 << 20 if kind == "replicated" else 2, dtype=torch.int8)
        codes[-1, -1] = last * (rank or kind == "replicated")
        return {"codes": codes if kind == "replicated" else shardkeep.PerRank(codes)}

    def run(rank):
        source = average([shardkeep.save(state(rank, n), tmp_path / str(n)) for n in range(2)])
        with pytest.raises(shardkeep.UnsupportedStateError, match="differ in codes"):
            shardkeep.restore(source, state(rank, 0))
        with pytest.raises(shardkeep.UnsupportedStateError, match="differ in codes"):
            shardkeep.export(source, f"{tmp_path}/hub/", collective=True)

    ranks.run(2, run)


def test_adapters_are_averaged_only_within_a_run(tmp_path):
    states = [{f"q.lora_{it}.weight": torch.rand(4, 4) for it in "AB"} for _ in range(2)]
    with shardkeep.Checkpointer(tmp_path / "run") as job:
        one_run = [job.save(step, it).result() for step, it in enumerate(states)]
    files = [tmp_path / f"{run}/checkpoint-{n}/a.safetensors" for run in "ab" for n in (1, 2)]
    for file, state in zip(files, states * 2, strict=True):
        file.parent.mkdir(parents=True)
        safetensors.torch.save_file(state, file)
    for sources in (one_run, files[:2]):
        torch.testing.assert_close(shardkeep.load(average(sources)), mean(states))
    assert_mean(shardkeep.load(average(files[::2])), states[0])
    for sources in (saved(tmp_path, *states), files[::3], [files[0], one_run[1]]):
        with pytest.raises(shardkeep.UnsupportedStateError, match=r"q\.lora_A.*merge=True"):
            shardkeep.load(average(sources))


@pytest.mark.parametrize(
    "name", ["q.lora_A.weight", "to_q_lora.down.weight", "lora_linear_layer.up.weight", "lora_B_q"]
)
def test_copies_of_a_run_s_adapters_are_averaged_if_the_caller_vouches_for_them(tmp_path, name):
    states = [{name: torch.rand(4, 4)} for _ in range(2)]
    with shardkeep.Checkpointer(tmp_path / "run") as job:
        one_run = [job.save(step, it).result() for step, it in enumerate(states)]
    copies = [shardkeep.copy(it, tmp_path / "backup") for it in one_run]
    with pytest.raises(shardkeep.UnsupportedStateError, match="same_run=True"):
        shardkeep.load(average(copies))
    torch.testing.assert_close(shardkeep.load(average(copies, same_run=True)), mean(states))


def test_what_was_trained_on_different_frozen_weights_is_refused(tmp_path):
    models = [model(0), model(0).bfloat16(), model(1)]
    for it in models:
        it[0].requires_grad_(False)
    same, cast, other = saved(tmp_path, *({"model": shardkeep.Trainable(it)} for it in models))
    assert list(shardkeep.load(average([same, cast]), only="model")) == ["1.weight", "1.bias"]
    with pytest.raises(shardkeep.StateMismatchError, match=r"frozen weights: 0\.bias, 0\.weight"):
        shardkeep.load(average([same, other]))


@pytest.mark.slow
def test_adapters_of_different_scales_get_a_warning(tmp_path):
    def adapted(alpha):
        torch.manual_seed(0)
        config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9)
        lora = peft.LoraConfig(r=2, lora_alpha=alpha, fan_in_fan_out=True)
        return {"model": peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora)}

    peft, transformers = needs.module("peft"), needs.module("transformers")
    sources = saved(tmp_path, adapted(8), adapted(64))
    with pytest.warns(shardkeep.CheckpointWarning, match="configs for model, in lora_alpha\\."):
        shardkeep.load(average(sources))


def test_a_submodule_of_weight_files_is_averaged_alone(tmp_path):
    files = [tmp_path / f"{n}.safetensors" for n in (1, 3)]
    for n, file in zip((1.0, 3.0), files, strict=True):
        weights = {"encoder.weight": torch.full((2,), n), "head.weight": torch.zeros(int(n))}
        safetensors.torch.save_file(weights, file)
    assert shardkeep.load(average(files), only="encoder")["weight"].tolist() == [2, 2]
