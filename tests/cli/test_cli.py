"""The command, as a person at a terminal and as a script see it."""

import argparse
import contextlib
import importlib.metadata
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import shardkeep
from shardkeep import cli
from shardkeep.common import records
from shardkeep.common.schema import Claim
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import marks
from tests.formats.samples import assert_same, bits, flip

WEIGHT = torch.linspace(0, 1, 1200).view(30, 40)


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the command in this process, which has torch already."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["shardkeep", *map(str, arguments)])
        handler = signal.getsignal(signal.SIGTERM)
        with warnings.catch_warnings(), pytest.raises(SystemExit) as stop:
            cli.main()
        signal.signal(signal.SIGTERM, handler)
        return Result(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def root(tmp_path):
    with shardkeep.Checkpointer(tmp_path / "root") as checkpointer:
        for step, loss in ((10, 0.25), (20, float("nan"))):
            weight = WEIGHT * step
            state = {"model": {"w": weight, "tied": weight, "b": torch.ones(3)}, "step": step}
            checkpointer.save(step, state, metrics={"loss": loss}, metadata={"by": "me"})
    return tmp_path / "root"


def unfinished(root, job, number, *, claim=None, age=0):
    folder = root / str(catalog.Attempt(job, number, 30))
    folder.mkdir()
    (folder / catalog.shard_name(0, 0)).write_bytes(bytes(100))
    for path in (*folder.iterdir(), folder):
        os.utime(path, (time.time() - age,) * 2)
    if claim:
        (root / catalog.CLAIMS / str(job)).write_bytes(records.encode_claim(claim))
    return folder


def test_ls_lists_commits_and_marks_the_rest(run, root):
    unfinished(root, catalog.JobId(2, "a" * 22), 0)
    (min(root.glob("step-*")) / catalog.COMMIT).write_bytes(b"torn")
    _, first, second, third = run("ls", root).out.splitlines()
    assert "damaged" in first and "unfinished" in third
    assert re.fullmatch(r" *20 +\d+s +[\d.]+ KiB +1 +committed +step-\S+ +loss=nan", second)
    rows = run("ls", root, "--json").json
    assert [(row["step"], row["world_size"]) for row in rows] == [(10, None), (20, 1), (30, None)]


def test_ls_marks_the_best_the_abandoned_and_the_known_damaged(run, tmp_path):
    with shardkeep.Checkpointer(tmp_path, keep_last=9, keep_best=("loss", "min", 1)) as job:
        for step in (1, 2):
            job.save(step, {"w": WEIGHT * step}, metrics={"loss": 1 / step}).result()
        flip(max(tmp_path.glob("*/*.shard")), bits(WEIGHT * 2).numpy().tobytes())
        with pytest.warns(shardkeep.CheckpointWarning):
            job.resume({"w": WEIGHT.clone()})
        job.save(3, {"w": WEIGHT}, metrics={"loss": 2})
    statuses = [line.split()[5] for line in run("ls", tmp_path).out.splitlines()[1:]]
    assert statuses == ["committed,best", "committed,abandoned,damaged", "committed"]
    rows = run("ls", tmp_path, "--json").json
    assert [(row["status"], row["marks"], row["parent"]) for row in rows] == [
        ("committed", ["best"], None),
        ("committed", ["abandoned", "damaged"], rows[0]["name"]),
        ("committed", [], rows[0]["name"]),
    ]
    assert run("ls", rows[2]["path"], "--json").json[0]["marks"] == []


@pytest.mark.parametrize(
    "arguments", [["--help"], ["export", "--help"], ["ls", "."], ["clean", "."]]
)
def test_help_ls_and_clean_do_not_import_torch(root, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "shardkeep", *arguments]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True)
    assert "shardkeep.errors" in done.stderr
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)


def test_show_gives_shapes_dtypes_and_layouts(run, tmp_path, ranks):
    def work(rank):
        state = {
            "columns": distribute_tensor(WEIGHT, init_device_mesh("cpu", (2,)), [Shard(1)]),
            "same": torch.ones(3),
            "other": torch.nn.Parameter(torch.full((2,), float(rank))),
            "own": shardkeep.PerRank(torch.ones(1)),
        }
        with pytest.warns(shardkeep.CheckpointWarning):
            shardkeep.save(state, tmp_path / "root")

    ranks.run(2, work)
    rows = run("show", tmp_path / "root", "--json").json["tree"]
    assert {row["path"]: row["layout"] for row in rows if row["kind"] == "tensor"} == {
        "columns": "sharded: dim 1 in 2",
        "same": "the same on 2 ranks",
        "other": "differs by rank",
        "own/0": "rank 0's own",
        "own/1": "rank 1's own",
    }


def test_show_reads_metadata_but_no_tensor(run, root, tmp_path):
    assert run("export", root, tmp_path / "a.pt", "--step", 10).code == 0
    flip(tmp_path / "a.pt", bits(WEIGHT * 10).numpy().tobytes())
    code, out, _ = run("show", tmp_path / "a.pt")
    assert code == 0 and '"by": "me"}' in out
    assert re.search(r"\n  tied +float32 \[30, 40\] +4.7 KiB +tied to model/w\n", out)
    assert "tied" not in run("show", root, "--depth", 1).out


def test_show_names_what_it_will_not_unpickle(run, tmp_path):
    torch.save({"args": argparse.Namespace(f=len)}, tmp_path / "a.pt")
    assert "<builtins.len>" in run("show", tmp_path / "a.pt").out
    assert run("export", tmp_path / "a.pt", tmp_path / "b.pt").code == 6


def test_stored_control_characters_never_reach_the_terminal(run, tmp_path):
    text = "\x1b[2J\x9b\x7f\r\u202e\ud800[bold]"
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        for step in (1, 2):
            state = {text: torch.full((9,), step / 7), "value": text * step}
            checkpointer.save(step, state, metrics={text: text}, metadata={text: text})
    commands = [["ls"], ["show"], ["show", "--only", "absent"], ["diff", "--step", 1]]
    for name, *options in commands + [[*command, "--json"] for command in commands]:
        _, out, err = run(name, tmp_path, *options)
        assert "[bold]" in out + err and (out + err).replace("\n", "").isprintable()


def test_verify_names_the_damaged_file_and_its_tensors(run, root):
    older = min(root.glob("step-*/*.shard"))
    flip(older, bits(WEIGHT * 10).numpy().tobytes())
    assert run("verify", root).out.startswith("intact")
    code, _, err = run("verify", root, "--step", 10)
    assert code == 4 and str(older) in err and "model/w" in err
    result = run("verify", root, "--all", "--json")
    assert (result.code, [row["status"] for row in result.json]) == (4, ["damaged", "intact"])


def test_verify_says_when_a_format_has_no_checksums(run, root, tmp_path):
    run("export", root, tmp_path / "a.safetensors", "--only", "model")
    code, out, _ = run("verify", tmp_path / "a.safetensors")
    assert code == 0 and "no checksums" in out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_export_takes_metadata_as_any_editor_saves_it(run, root, tmp_path, encoding):
    (tmp_path / "m.json").write_bytes('{\r\n "name": "Zoë"\r\n}\r\n'.encode(encoding))
    options = ["--only", "model/w", "--dtype", "half", "--metadata", tmp_path / "m.json"]
    assert run("export", root, tmp_path / "a.pt", *options).code == 0
    assert_same(torch.load(tmp_path / "a.pt"), (WEIGHT * 20).half())
    shown = run("show", tmp_path / "a.pt", "--json").json["metadata"]
    assert shown == {"step": 20, "by": "me", "name": "Zoë"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"name": "Zoë"}'.encode("cp1252"), "Save it as UTF-8"),
        (b'{\n"a": 1,\n"b" 2}', "line 3"),
        (b'{"a": 1, "a": 2}', "a more than once"),
        (b'{"a": 1,\n}', "comma"),
        (b'// mine\n{"a": 1}', "comments"),
        (b"[1]", "one JSON object"),
        (b"", "empty"),
    ],
)
def test_a_bad_metadata_file_is_explained(run, root, tmp_path, content, message):
    (tmp_path / "m.json").write_bytes(content)
    code, _, err = run("export", root, tmp_path / "a.pt", "--metadata", tmp_path / "m.json")
    assert code == 2 and message in err


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ("ls absent", 3, "Check the path"),
        ("show absent", 3, "Check the path"),
        ("verify absent --all", 3, "Check the path"),
        ("show root --step 15", 3, "It has steps 20, 10"),
        ("ls file", 2, "is a file"),
        ("verify file", 4, "truncated"),
        ("diff root", 2, "second source"),
        ("clean root --idle soon", 2, "30m"),
        ("ls root -o secret", 2, "KEY=VALUE"),
        ("export root a.pt --metadata absent", 2, "Cannot read"),
        ("export root a.safetensors", 6, "only tensors"),
        ("export root file/a.pt", 5, "Cannot create"),
    ],
)
def test_a_mistake_gets_a_message_and_a_code(run, root, monkeypatch, command, code, message):
    monkeypatch.chdir(root.parent)
    Path("file").touch()
    result = run(*command.split())
    assert result.code == code and message in result.err


def test_diff_says_what_differs_and_by_how_much(run, tmp_path):
    long, nan = torch.zeros(3, 1_000_001), torch.tensor(float("nan"))
    same = {"nan": nan, "float": float("nan"), "empty": torch.ones(0), "list": [1, WEIGHT]}
    first = {"long": long, "zero": torch.zeros(1), "cast": WEIGHT, "shape": WEIGHT, "n": 1, "a": 0}
    torch.save(same | first, tmp_path / "a.pt")
    long[0, 0], long[2, -1] = 0.5, -2
    second = {"zero": -torch.zeros(1), "cast": WEIGHT.half(), "shape": WEIGHT.T, "n": 1.0, "b": 0}
    shardkeep.save(same | second | {"long": long}, tmp_path / "b")
    result = run("diff", tmp_path / "a.pt", tmp_path / "b", "--json")
    rows = {row["path"]: row for row in result.json["differences"]}
    assert result.code == 1
    assert {path: row["kind"] for path, row in rows.items()} == {
        "long": "elements",
        "zero": "elements",
        "cast": "dtype",
        "shape": "shape",
        "n": "value",
        "a": "only in first",
        "b": "only in second",
    }
    assert rows["cast"]["max_difference"] == (WEIGHT.double() - WEIGHT.half()).abs().max()
    assert "2 of 3,000,003 elements, by at most 2\n" in run("diff", *sorted(tmp_path.iterdir())).out


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("is_in_hint", [False, True])
def test_diff_marks_only_the_side_that_is_damaged(run, tmp_path, is_in_hint, order):
    with shardkeep.Checkpointer(tmp_path / "run") as checkpointer:
        saves = [checkpointer.save(step, {"w": WEIGHT + step}).result() for step in (1, 2)]
    intact, damaged = (Path(it.path) for it in saves)
    sides = [intact, damaged.parent]  # The root's error goes on to name the older checkpoint.
    if not is_in_hint:
        sides = intact, damaged = intact.rename(tmp_path / "a"), damaged.rename(tmp_path / "a2")
    flip(damaged / catalog.shard_name(0, "0"), (WEIGHT + 2).numpy().tobytes()[:64])
    assert "is damaged" in run("diff", *sides[::order]).err
    assert (damaged / marks.DAMAGED).exists() and not (intact / marks.DAMAGED).exists()


def test_diff_finds_an_export_equal_to_its_entry(run, root, tmp_path):
    run("export", root, f"{tmp_path}/hub/", "--only", "model")
    result = run("diff", root, tmp_path / "hub", "--only", "model", "--second-only", "/")
    assert result[:2] == (0, "0 different, 3 the same.\n")


def test_export_replaces_its_source_with_a_part_only_by_force(run, tmp_path):
    torch.save({"w": WEIGHT, "n": 1}, file := tmp_path / "a.pt")
    refused = run("export", file, file, "--only", "w")
    assert refused.code == 2 and "--force" in refused.err
    assert_same(torch.load(file), {"w": WEIGHT, "n": 1})
    assert run("export", file, file, "--only", "w", "--force").code == 0
    assert_same(torch.load(file), WEIGHT)


def test_clean_removes_only_what_nobody_can_be_writing(run, root):
    here = records.decode_claim(next((root / catalog.CLAIMS).glob("*-*")).read_bytes(), "")
    elsewhere, week = Claim("another-host", 1, time.time(), False), 7 * 86400
    jobs = [catalog.JobId(epoch, "a" * 22) for epoch in (2, 3, 4)]
    passed = unfinished(root, jobs[0], 0, claim=elsewhere)
    recent = unfinished(root, jobs[0], 1)
    stale = unfinished(root, jobs[1], 0, claim=elsewhere, age=week)
    running = unfinished(root, jobs[2], 0, claim=here, age=week)
    (draft := root / ".a.pt.0123abcd.shardkeep.tmp").touch()
    everything = set(root.iterdir())
    assert "dry run" in run("clean", root).out
    assert set(root.iterdir()) == everything
    run("clean", root, "--delete")
    assert everything - set(root.iterdir()) == {passed, stale}
    run("clean", root, "--delete", "--idle", "0")
    assert everything - set(root.iterdir()) == {passed, stale, recent, draft}
    assert running.exists() and len(shardkeep.checkpoints(root)) == 2


def test_clean_tells_a_killed_exports_file_from_the_users(run, root, tmp_path):
    def copy_temp_file(done, total):
        for path in set(root.iterdir()) - users:
            shutil.copy(path, tmp_path / "kept")
            names.add(path.name)

    (root / ".notes.20270101.tmp").touch()
    (root / str(catalog.Attempt(catalog.JobId(2, "a" * 22), 0, 30))).symlink_to("/not/mounted")
    users, names = set(root.iterdir()), set()
    shardkeep.export(root, root / "a.pt", progress=copy_temp_file)
    (root / "a.pt").unlink()
    (name,) = names
    shutil.copy(tmp_path / "kept", root / name)
    assert run("clean", root, "--delete", "--idle", "0").code == 0
    assert set(root.iterdir()) == users


def test_clean_refuses_a_folder_that_is_no_root(run, root, tmp_path):
    for folder in (tmp_path, next(root.glob("step-*"))):
        (file := folder / ".a.pt.0123abcd.shardkeep.tmp").touch()
        result = run("clean", folder, "--delete", "--idle", "0")
        assert result.code == 2 and "not a root" in result.err and file.exists()


def test_storage_options_reach_s3(run, bucket):
    url, options = bucket
    shardkeep.save({"w": WEIGHT}, f"{url}/root", step=7, storage_options=options)
    flags = [word for key, value in options.items() for word in ("-o", f"{key}={value}")]
    assert run("ls", f"{url}/root", "--json", *flags).json[0]["step"] == 7
    assert run("export", f"{url}/root", f"{url}/a.pt", *flags).code == 0
    assert run("diff", f"{url}/root", f"{url}/a.pt", *flags).code == 0
    assert run("clean", f"{url}/root", *flags).out == "Nothing is left over.\n"


def test_a_terminal_gets_a_progress_bar_and_a_pipe_none(run, root):
    assert run("verify", root).err == ""
    ours, theirs = os.openpty()
    command = [shutil.which("shardkeep", path=Path(sys.executable).parent), "verify", root]
    environment = os.environ | {"TERM": "xterm"}
    shown = b""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs, env=environment) as it:
        os.close(theirs)
        # A terminal delivers its output in parts. On Linux it ends with an error, not with b"".
        with open(ours, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            while part := screen.read(1 << 16):
                shown += part
    assert it.returncode == 0 and b"Verifying" in shown


def test_the_version_is_that_of_the_installed_package(run):
    assert run("--version") == (0, f"shardkeep {importlib.metadata.version('shardkeep')}\n", "")
