"""`thin`: what stays is exact, what goes frees its room, and every reader knows of it."""

import shutil
from pathlib import Path

import msgpack
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import shardkeep
from shardkeep import CheckpointWarning, UsageError
from shardkeep.shard_io import thinning
from shardkeep.shard_io.write import arrangement
from tests.released import format_1, runs_0_1
from tests.support import faults
from tests.support.faults import Objects, blank, run_job, state_of, which
from tests.support.same import assert_same


def training(seed=0, width=1100):
    torch.manual_seed(seed)
    model = torch.nn.Linear(width, width)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model(torch.rand(width)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "seed": seed}


def stored_bytes(folder):
    return sum(it.stat().st_size for it in Path(folder).iterdir() if it.name != "commit.msgpack")


def count_reads(monkeypatch):
    sizes, read = [], thinning.ShardStream.read_blocks

    def counted(stream, buffer, offset):
        sizes.append(len(buffer))
        read(stream, buffer, offset)

    monkeypatch.setattr(thinning.ShardStream, "read_blocks", counted)
    return sizes


@pytest.mark.parametrize("dropped", ["rng", "loader", "optimizer"])
def test_no_large_entry_is_read_or_rewritten_whatever_is_dropped(tmp_path, monkeypatch, dropped):
    state = training() | {"rng": shardkeep.RNG(), "loader": torch.arange(12_000)}
    saved = shardkeep.save(state, tmp_path)
    optimizer, model, _ = sorted(Path(saved).glob("*.shard"))
    reads = count_reads(monkeypatch)
    shardkeep.thin(tmp_path, only=list(state.keys() - {dropped}), force=True)
    assert sum(reads) < 1 << 17
    assert model.exists() and optimizer.exists() == (dropped != "optimizer")


def test_a_thinned_checkpoint_frees_its_room_and_is_listed_as_such(tmp_path):
    saved = shardkeep.save(state := training(), tmp_path)
    thinned = shardkeep.thin(tmp_path, only="model", force=True)
    assert (thinned.path, thinned.marks) == (saved.path, {"thinned"})
    assert thinned.nbytes == stored_bytes(saved) < 0.34 * saved.nbytes
    assert shardkeep.checkpoints(tmp_path) == [shardkeep.verify(tmp_path)] == [thinned]
    assert_same(shardkeep.load(tmp_path), {"model": state["model"].state_dict()})


@pytest.mark.parametrize("only", ["model", "optimizer"])
def test_on_a_store_too(bucket, monkeypatch, only):
    root, options = f"{bucket[0]}/run", {"storage_options": bucket[1]}
    saved = shardkeep.save(training(width=1300), root, **options)
    expected = shardkeep.load(root, only=[only], **options)
    reads = count_reads(monkeypatch)
    thinned = shardkeep.thin(root, only=only, force=True, **options)
    assert sum(reads) < 1 << 16
    assert thinned.nbytes < {"model": 0.4, "optimizer": 0.73}[only] * saved.nbytes
    copied = shardkeep.copy(root, f"{root}-copy", **options)
    assert copied.marks == {"thinned"} == shardkeep.verify(copied, **options).marks
    assert_same(shardkeep.load(copied, **options), expected)


ENTRIES = st.lists(
    st.lists(st.sampled_from([0, 1, 300, 5000, 40_000, "tie", "value"]), max_size=4),
    min_size=2,
    max_size=6,
)


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(ENTRIES, st.sampled_from(["disk", "store", "reuse"]), st.booleans(), st.data())
def test_any_entries_stay_exact_through_thinnings_and_leave_no_byte_if_dropped(
    tmp_path, monkeypatch, entries, where, has_sections, data
):
    monkeypatch.setattr(arrangement, "_LEAST_SECTION_BYTES", 1 << (14 if has_sections else 40))
    shutil.rmtree(tmp_path, ignore_errors=True)
    torch.manual_seed(0)
    made = [torch.rand(9000)]

    def leaf(kind):
        if isinstance(kind, int):
            made.append(torch.rand(kind))
        if kind == "value":
            return f"<{torch.rand(()).item()}>" * 600
        return made[-1 if kind != "tie" else len(made) // 2]

    def samples(state):
        """Of each leaf, 16 bytes at either end and in the middle."""
        for it in (it for entry in state.values() for it in entry.values()):
            data = it.encode() if isinstance(it, str) else it.numpy().tobytes()
            yield from (data[:16], data[len(data) // 2 :][:16], data[-16:]) * (len(data) > 16)

    def stored(checkpoint):
        if at:
            objects, name = at["filesystem"].objects, checkpoint.path.rpartition("/")[2]
            return b"".join(data for path, data in objects.items() if name in path)
        return b"".join(it.read_bytes() for it in Path(checkpoint).iterdir())

    state = {f"e{n}": {str(i): leaf(k) for i, k in enumerate(it)} for n, it in enumerate(entries)}
    at = {"filesystem": Objects({})} if where == "store" else {}
    root = "root" if at else tmp_path / "root"
    with faults.system_calls(faults.without_syncing):
        options = {"reuse_unchanged": where == "reuse", "staging_bytes": 1 << 17, **at}
        with shardkeep.Checkpointer(root, **options) as job:
            *_, source, newest = [job.save(step, state).result() for step in range(4)]
        left = state
        for turn in range(2):
            only = data.draw(st.lists(st.sampled_from(list(left)), min_size=1, unique=True))
            left = {key: it for key, it in left.items() if key in only}
            source = shardkeep.thin(source, only=only, force=True, **at)
            assert_same(shardkeep.load(shardkeep.verify(source, **at), **at), left)
            gone, files = set(samples(state)) - set(samples(left)), stored(source)
            assert not [it for it in gone if it in files]
            if data.draw(st.booleans()):
                source = shardkeep.copy(source, f"{root}{turn}", **at)
                assert_same(shardkeep.load(shardkeep.verify(source, **at), **at), left)
        assert_same(shardkeep.load(shardkeep.verify(newest, **at), **at), state)


def test_thousands_of_entries_leave_one_file_and_free_their_room(tmp_path):
    state = {number: torch.rand(9000) for number in range(2000)}
    saved = shardkeep.save(state, tmp_path)
    only = [number for number in state if number % 100 < 10]
    calls = []
    left = shardkeep.thin(saved, only=only, force=True, progress=lambda *it: calls.append(it))
    assert len(list(Path(saved).glob("*.shard"))) == 1 and left.nbytes < 0.13 * saved.nbytes
    assert calls == sorted(calls) and calls[-1][0] == calls[-1][1]
    assert_same(shardkeep.load(saved), {number: state[number] for number in only})


def test_tensors_that_were_tied_to_a_dropped_one_stay_tied(tmp_path):
    shared = torch.rand(5000)
    state = {"first": shared, "second": {"a": shared, "b": shared}}
    shardkeep.thin(shardkeep.save(state, tmp_path), only="second", force=True)
    left = shardkeep.load(tmp_path)["second"]
    assert left["a"] is left["b"] and torch.equal(left["a"], shared)


def test_ranks_restore_the_model_of_a_thinned_checkpoint_at_another_size(tmp_path, ranks):
    def save(rank):
        shardkeep.save(format_1.training(sharded=True, steps=2) | format_1.own(rank), tmp_path)

    def restore(rank):
        model = format_1.training(sharded=False, steps=0)["model"]
        shardkeep.restore(tmp_path, {"model": model})
        return {key: it.tolist() for key, it in model.state_dict().items()}

    ranks.run(2, save)
    shardkeep.thin(tmp_path, only="model", force=True)
    expected = format_1.training(sharded=False, steps=2)["model"].state_dict()
    assert ranks.run(3, restore) == 3 * [{key: it.tolist() for key, it in expected.items()}]


@pytest.mark.parametrize("only", ["optimizer", "scheduler"])
def test_an_entry_that_refers_to_a_dropped_one_still_loads(tmp_path, only):
    expected = shardkeep.load(shardkeep.save(training(width=4), tmp_path), only=[only])
    shardkeep.thin(tmp_path, only=only, force=True)
    assert_same(shardkeep.load(tmp_path), expected)


def test_checkpoints_of_format_1_are_thinned_by_streaming(tmp_path):
    shutil.unpack_archive(runs_0_1.ARCHIVE, tmp_path)
    shutil.copytree(format_1.FOLDER / "ranks", tmp_path / "two ranks")
    for record in tmp_path.rglob("commit.msgpack"):
        source = record.parent
        nodes = msgpack.unpackb((source / "manifest.msgpack").read_bytes()[:-9])["nodes"]
        key = next(key for parent, key, *_ in nodes if parent == 0)
        expected = shardkeep.load(source, only=[key])
        shardkeep.thin(source, only=key, force=True)
        assert_same(shardkeep.load(shardkeep.verify(source)), expected)


def test_asking_for_a_dropped_entry_says_that_it_was_thinned(tmp_path):
    run_job(tmp_path, [1, 2])
    thinned = shardkeep.thin(tmp_path, step=1, only="weights")
    with pytest.raises(UsageError, match=r"There is no more.*was thinned"):
        shardkeep.load(thinned, only="more/half")
    with pytest.raises(UsageError, match="was thinned"):
        shardkeep.export(thinned, tmp_path / "out.pt", only="more")
    with pytest.raises(UsageError, match="was thinned"):
        shardkeep.thin(thinned, only="more")
    with pytest.raises(KeyError, match="was thinned"), shardkeep.open(thinned) as opened:
        opened["more/half"]
    with shardkeep.Checkpointer(tmp_path) as job:
        with pytest.raises(
            shardkeep.StateMismatchError, match="thinned, which dropped more, stamp"
        ):
            job.resume(state := blank(), step=1)
        assert which(state) == (0, 0)
        assert job.resume(state, step=1, skip=["more", "stamp"]).marks == {"thinned"}
    assert torch.equal(state["weights"], state_of(1)["weights"])


@pytest.mark.parametrize("only", ["wieghts", ["weights", "more/half"], [], None, 1.5])
def test_a_wrong_name_drops_nothing(tmp_path, only):
    run_job(tmp_path, [1, 2])
    with pytest.raises(UsageError, match="top-level"):
        shardkeep.thin(tmp_path, step=1, only=only)
    assert faults.restored(tmp_path, step=1) == (1, 1)
    assert not shardkeep.thin(tmp_path, step=1, only=list(blank())).marks


@pytest.mark.filterwarnings("ignore:(This job has one node|The nodes of the job)")
@pytest.mark.parametrize("has_local", [False, True])
def test_resume_passes_over_a_thinned_checkpoint_and_never_starts_afresh(tmp_path, has_local):
    root, options = tmp_path / "root", {"local": tmp_path / "local" if has_local else None}
    run_job(root, [1, 2], **options)
    shardkeep.thin(root, only="weights", force=True)
    with shardkeep.Checkpointer(root, **options) as job:
        with pytest.warns(CheckpointWarning, match="to step 1, since step 2 has been thinned"):
            job.resume(state := blank())
        assert which(state) == (1, 1)
    shardkeep.thin(root, step=1, only="weights", force=True)
    with pytest.raises(shardkeep.CorruptCheckpointError, match="Step 2, 1 has been thinned"):
        run_job(root, [3], **options)
    assert shardkeep.restore(root, {"weights": state["weights"]}).step == 2
    with pytest.raises(UsageError, match="its run cannot go back to it"):
        shardkeep.copy(root, root, step=1)


def test_damage_in_what_stays_is_found_and_nothing_is_dropped(tmp_path):
    saved = shardkeep.save({"kept": torch.rand(9000), "dropped": torch.rand(90_000)}, tmp_path)
    faults.flip(Path(saved, "rank-00000-0.shard"))
    before = sorted(Path(saved).iterdir())
    with pytest.raises(shardkeep.CorruptCheckpointError, match="It holds kept"):
        shardkeep.thin(saved, only="kept", force=True)
    assert sorted(Path(saved).iterdir()) == before


def test_a_reader_that_is_overtaken_starts_over_and_reports_no_damage():
    def through(verb, path, act):
        if verb == "get" and path.endswith("manifest.msgpack") and pending:
            shardkeep.thin(pending.pop(), only="kept", force=True, filesystem=Objects(objects))
        return act()

    objects, state = {}, {"dropped": torch.rand(300_000), "kept": torch.rand(9000)}
    pending = [shardkeep.save(state, "root", filesystem=Objects(objects))]
    found = shardkeep.load("root", filesystem=Objects(objects, through))
    assert_same(found, {"kept": state["kept"]})
    assert shardkeep.checkpoints("root", filesystem=Objects(objects))[0].marks == {"thinned"}
