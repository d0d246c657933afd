"""What errors, warnings, the log and the command must never show."""

import http.server
import json
import logging
import struct
import threading
import traceback

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import shardkeep
from shardkeep import CheckpointError, CheckpointWarning, errors
from shardkeep.shard_io.storage.paths import locate
from tests.cli.test_cli import run  # noqa: F401
from tests.support import faults

# ruff: noqa: F811
SECRET = "hunter2"


class Guarded(MemoryFileSystem):
    """Takes a password in its URLs, as SFTP does, and opens only with the right one."""

    protocol = ("guarded", "memory")
    cachable = False

    def __init__(self, password=None):
        super().__init__()
        if password != SECRET:
            raise ValueError(f"{password} is the wrong password")

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {"password": fsspec.utils.infer_storage_options(url).get("password")}

    @classmethod
    def _strip_protocol(cls, path):
        return path.rpartition("@host")[2].rstrip("/")


@pytest.fixture
def url(tmp_path):
    fsspec.register_implementation("guarded", Guarded, clobber=True)
    return f"guarded://me:{SECRET}@host{tmp_path}"


def traceback_of(function, *args, **options):
    with pytest.raises(CheckpointError) as caught:
        function(*args, **options)
    return "".join(traceback.format_exception(caught.value)) + repr(caught.value)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("sftp://me:pw@host:22/a@b", "sftp://***@host:22/a@b"),
        ("sftp://me@x.org:p@w@host/a", "sftp://***@host/a"),
        ("simplecache::s3://KEY:se/c+r et@bucket/a", "simplecache::s3://***@bucket/a"),
        ("ftp://me:1234@host", "ftp://***@host"),
        ("HTTPS://token@host/a", "HTTPS://***@host/a"),
        ("No https://h/my a.pt?v=1&sig=a/b%3D. Check.", "No https://h/my a.pt?***. Check."),
        ("url='az://c/a?sig=x', ftp://a:b@c", "url='az://c/a?***', ftp://***@c"),
        ("/home/https:/me:pw@host/a?sig=x", "/home/https:/***@host/a?***"),
        ("abfss://container@account.dfs.core.windows.net/a", None),
        ("http://host:9000/a@b, http://[::1]:80/a@b", None),
        ("At http://host:9000: ask me@example.org. Why? a=1", None),
        ("gs://bucket/wh?t/lr=1", None),
    ],
)
def test_credentials_and_queries_are_redacted_and_nothing_else(text, shown):
    assert errors.redacted(text) == (shown or text) == errors.redacted(shown or text)


def test_a_job_neither_shows_nor_stores_its_password(url, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "shardkeep")
    (first,) = faults.run_job(url, [1])
    with (
        pytest.warns(CheckpointWarning) as warned,
        shardkeep.Checkpointer(url, local=tmp_path) as job,
    ):
        job.save(2, faults.state_of(2)).result()
        stored = b"".join(it.read_bytes() for it in tmp_path.rglob("*") if it.is_file())
    assert faults.restored(first) == faults.restored(first.path) == (1, 1)
    warnings = " ".join(str(it.message) for it in warned)
    missing = traceback_of(shardkeep.load, url, step=9)
    mismatch = traceback_of(shardkeep.load, first, only="absent") + missing
    for text in (caplog.text, repr(first), stored.decode("latin-1"), warnings, mismatch):
        assert "guarded://***@host" in text and SECRET not in text


def test_a_message_is_redacted_whoever_has_put_a_url_in_it(url, caplog):
    with pytest.warns(CheckpointWarning) as warned:
        errors.warn(url)
    errors.log.error("%s", "Failed", exc_info=OSError(url))
    errors.log.error("%s", url)
    error = shardkeep.StorageError(5, url)
    for text in (str(warned[0].message), caplog.text, f"{error} {error!r} {error.strerror}"):
        assert "***@host" in text and SECRET not in text


def test_a_url_that_its_client_rejects_is_not_quoted(url):
    assert SECRET not in traceback_of(shardkeep.load, url.replace(SECRET, f"{SECRET}x"))


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_the_command_does_not_print_a_password(run, url, flags):
    metadata = {"log": "https://host/run?view=1"}
    shardkeep.save({"w": torch.ones(1)}, url, metadata=metadata)
    commands = [["show"], ["verify"], ["pin"], ["follow", "--timeout", "0.1s"]]
    commands += [["export", f"{url}/a.pt"], ["cp", f"{url}/copy"], ["show", "--step", "9"]]
    for command, *rest in commands:
        _, out, err = run(command, url, *rest, *flags)
        assert "***@host" in out + err and SECRET not in out + err, command
    (row,) = run("ls", url, "--json").json
    assert row["metadata"] == metadata and SECRET not in row["path"]


@pytest.mark.parametrize("status", [403, 404])
@pytest.mark.parametrize("at", ["the look-up", "a read"])
def test_the_traceback_of_a_signed_url_has_no_signature(status, at):
    class Refuses(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if at == "a read" and "Range" not in self.headers else status)
            self.send_header("Content-Length", "100")
            self.end_headers()
            self.wfile.write(bytes(100 if self.command == "GET" else 0))

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refuses) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            signed = f"http://127.0.0.1:{server.server_port}/a.pt?sig={SECRET}"
            text = traceback_of(shardkeep.load, signed)
            with pytest.raises(OSError) as caught:  # Callers chain this to errors of their own.
                locate(signed).read(1)
        finally:
            server.shutdown()
    text += "".join(traceback.format_exception(caught.value))
    assert "a.pt?***" in text and SECRET not in text


CLEARS_SCREEN = "a\x1b[2J\x9b\r\u202e"
SPELLED_OUT = r"a\x1b[2J\x9b\r\u202e"


def test_the_spaces_and_joiners_of_other_scripts_stay_as_they_are(tmp_path):
    name = "a\u3000b\xa0c\u200cd"
    assert name in traceback_of(shardkeep.load, tmp_path / name)


def test_a_stored_key_cannot_control_the_terminal(tmp_path, caplog):
    shardkeep.save({CLEARS_SCREEN: torch.ones(1), "b.\nerror: forged": 1}, tmp_path / "root")
    header = json.dumps({CLEARS_SCREEN: {"dtype": "U8", "shape": [2], "data_offsets": [0, 1]}})
    (tmp_path / "bad").write_bytes(struct.pack("<Q", len(header)) + header.encode() + b"1")
    with pytest.warns(CheckpointWarning) as warned:
        shardkeep.restore(tmp_path / "root", {CLEARS_SCREEN: torch.ones(2)}, strict=False)
    errors.log.error("%s", CLEARS_SCREEN)
    for text in (
        traceback_of(shardkeep.restore, tmp_path / "root", {CLEARS_SCREEN: torch.ones(2)}),
        traceback_of(shardkeep.load, tmp_path / "root", only="absent"),
        traceback_of(shardkeep.load, tmp_path / "bad"),
        " ".join(str(it.message) for it in warned),
        caplog.text,
    ):
        assert SPELLED_OUT in text and not set(text) & set(CLEARS_SCREEN) - set("a[2J")
        assert "\nerror: forged" not in text
