"""`shardkeep doctor` on healthy and on faulty clusters."""

import errno
import json
import os
import resource
import time

import pytest
import torch
from typer.testing import CliRunner

from harness import loopback, torchrun
from harness.ranks import Group
from shardkeep import Checkpointer, UsageError, cli
from shardkeep.cli import checkup, doctor
from tests.support import faults


def run(*arguments):
    return CliRunner().invoke(cli.app, ["doctor", "--size", "9", *map(str, arguments)])


def examined(root, local=None):
    return doctor.run(str(root), {}, 2, lambda report: None, local and str(local))


def left_in(folder):
    return sorted(path.name for path in folder.rglob("*") if path.parent.parent != folder)


def test_a_healthy_root_is_timed_and_left_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "_SLOW_SECONDS", 60)
    monkeypatch.setattr(checkup, "_reads_directly", lambda *_: True)
    (tmp_path / "notes").write_text("mine")
    result = run(tmp_path / "new/root")
    assert result.exit_code == 0 and "came back exactly. Nothing is slow." in result.output
    assert [line.split("  ")[0] for line in result.output.splitlines()[5:8]] == [
        "Pause",
        "Until durable",
        "Restore",
    ]
    assert os.listdir(tmp_path) == ["notes"]


def test_an_object_store_is_tried_and_emptied_again(bucket):
    import fsspec

    url, options = bucket
    flags = [
        f"-o{key}={it if isinstance(it, str) else json.dumps(it)}" for key, it in options.items()
    ]
    report = json.loads(run(f"{url}/root", "--json", *flags).output)
    assert not report["error"] and report["seconds"]["durable"]["limit"] > 0
    assert not fsspec.filesystem("s3", **options, skip_instance_cache=True).find(url)


def test_a_file_system_without_direct_io_is_named(tmp_path, monkeypatch):
    def refusing(path, flags, *more, **options):
        if flags & getattr(os, "O_DIRECT", 0):
            raise OSError(errno.EINVAL, "Invalid argument")
        return stock(path, flags, *more, **options)

    stock = os.open
    monkeypatch.setattr(os, "open", refusing)
    result = run(tmp_path)
    assert result.exit_code == 1 and "slow: There is no direct I/O on rank 0" in result.output


def test_a_full_disk_is_wrong_and_nothing_is_left(tmp_path):
    with faults.system_calls(faults.failing(faults.shard_sync, errno.ENOSPC)):
        result = run(tmp_path, "--json")
    assert result.exit_code == 5 and "ENOSPC" in json.loads(result.stdout)["error"]["message"]
    assert not os.listdir(tmp_path)


def test_a_state_that_does_not_fit_names_the_option(tmp_path, monkeypatch):
    monkeypatch.setattr(checkup, "Buffer", lambda _: faults.refuse(errno.ENOMEM))
    result = run(tmp_path)
    assert result.exit_code == 2 and "a smaller --size" in result.output


def test_a_state_that_comes_back_changed_is_wrong(tmp_path, monkeypatch):
    monkeypatch.setattr("shardkeep.Checkpointer.resume", lambda self, state: None)
    result = run(tmp_path)
    assert result.exit_code == 4 and "is not what was saved" in result.output


def test_a_root_that_is_not_shared_is_named_and_cleared_on_each_rank(ranks, tmp_path):
    def job(rank):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(doctor, "_VISIBLE_WITHIN", 0)
            return examined(tmp_path / str(rank == 2))["error"]["message"]

    assert all("is not shared: rank 0 and rank 2 (on " in it for it in ranks.run(3, job))
    assert not os.listdir(tmp_path)


def test_too_few_descriptors_on_the_stores_host_are_refused_before_they_run_out(tmp_path):
    def job(rank):
        if rank == 0:  # It hosts the Store, and has room for the connections of `doctor` alone.
            _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 14, hard)
            )
        torch.distributed.barrier()
        return faults.outcome(examined, tmp_path)

    with Group(3) as group:
        errors, pid = group.run(job), group.processes[0].pid
    for error in errors:
        assert isinstance(error, UsageError) and f"({pid} on " in str(error)
        assert "ulimit -n" in str(error) and not os.listdir(tmp_path)


def test_a_slow_rank_is_named(ranks, tmp_path):
    def job(rank):
        def slowly(name, path, act):
            time.sleep(3 * (rank == 1 and name == "pwrite" and "raw-" in path))
            return act()

        with faults.system_calls(slowly):
            return examined(tmp_path)["slow"]

    assert any("The write takes" in it and "on rank 1 (on " in it for it in ranks.run(2, job)[0])
    assert not os.listdir(tmp_path)


def test_one_local_is_timed_and_keeps_only_its_token(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "_SLOW_SECONDS", 60)
    monkeypatch.setattr(checkup, "_reads_directly", lambda *_: True)
    result = run(tmp_path / "root", "--local", tmp_path / "local")
    assert result.exit_code == 0 and "Fast save, until safe" in result.output
    assert "FITS A SHARE OF" in result.output and "note: There is one node" in result.output
    assert left_in(tmp_path) == ["local", "node"]


def test_the_nodes_are_paired_and_their_links_timed(ranks, tmp_path):
    reports = ranks.run(3, lambda rank: examined(tmp_path / "root", tmp_path / "aab"[rank]))
    report = reports[0]
    assert not report["error"] and all(it["exchange"] > 0 for it in report["ranks"])
    assert [(it["ranks"], it["partner"]) for it in report["nodes"]] == [((0, 1), 1), ((2,), 0)]
    assert all(it["free_bytes"] and it["partner_is_on_same_machine"] for it in report["nodes"])
    assert left_in(tmp_path) == ["a", "b", "node", "node"]


def _shared(patch, rank):
    patch.setattr("shardkeep.local_tier.topology.machine", lambda: f"machine {rank}")


def _full(patch, rank):
    patch.setattr("shardkeep.local_tier.node.Node.free_bytes", lambda _: 1000 if rank else 1 << 40)


def _cut_off(patch, rank):
    def refuse(*_):
        raise RuntimeError("Connection refused")

    patch.setattr("torch.distributed.ProcessGroupGloo", refuse)


def _damaged(patch, rank):
    stock = Checkpointer.resume
    patch.setattr(
        Checkpointer,
        "resume",
        lambda job, state: "fast" in job._session.root.url or stock(job, state),
    )


@pytest.mark.parametrize(
    ("nodes", "fault", "kind", "text"),
    [
        ("aa", _shared, "UsageError", "is shared by the machines"),
        ("ab", _full, "StorageError", "has 1,000 bytes free, and a state of this size needs 12,5"),
        ("ab", _cut_off, "StorageError", "failed: Connection refused"),
        ("ab", _damaged, "CorruptCheckpointError", "is not what was saved"),
        (["a", "file/b"], lambda *_: None, "StorageError", "`local` cannot be used"),
    ],
)
def test_a_local_that_will_not_do_is_wrong_on_every_rank(ranks, tmp_path, nodes, fault, kind, text):
    def job(rank):
        with pytest.MonkeyPatch.context() as patch:
            fault(patch, rank)
            return examined(tmp_path / "root", tmp_path / nodes[rank])["error"]

    (tmp_path / "file").touch()
    assert all(it["kind"] == kind and text in it["message"] for it in ranks.run(2, job))
    assert set(left_in(tmp_path)) <= {"a", "b", "file", "node"}


def test_a_local_in_the_root_or_on_some_ranks_only_is_refused(ranks, tmp_path):
    def job(rank):
        with pytest.raises(UsageError, match="lies in the root"):
            examined(tmp_path, tmp_path / "local" if rank else tmp_path.parent)
        with pytest.raises(UsageError, match="on every node, or on none"):
            examined(tmp_path / "root", tmp_path / "local" if rank else None)

    ranks.run(2, job)
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_under_torchrun_one_rank_reports_for_all(tmp_path):
    launch = [
        "--nproc-per-node",
        2,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        loopback.free_port(),
    ]
    with torchrun.Agent(*launch, "-m", "shardkeep", "doctor", tmp_path, "--size", 8) as agent:
        agent.wait()
        assert agent.output.count("ranks  2 on 1 host") == agent.output.count("back exactly") == 1
        assert "file descriptors on " in agent.output  # The launcher hosts the Store.
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_under_torchrun_each_node_names_its_own_local(tmp_path):
    port = loopback.free_port()

    def node(name):
        command = ("-m", "shardkeep", "doctor", tmp_path / "root", "--size", 8)
        options = {"nnodes": "2", "ranks": 1, "first": name == "a"}
        return torchrun.node(port, *command, "--local-dir", tmp_path / name, **options)

    with node("a") as first, node("b") as second:
        first.wait()
        second.wait()
        output = first.output + second.output
    assert output.count("Fast save, until safe") == output.count("back exactly") == 1, output
    assert f"{tmp_path / 'a'} on " in output and f"{tmp_path / 'b'} on " in output
    assert left_in(tmp_path) == ["a", "b", "node", "node"]
