"""Several users in one root, or in one `local` directory."""

import os
import stat
import tempfile
import traceback
from pathlib import Path

import pytest

import shardkeep
from tests.support import faults

pytestmark = [
    pytest.mark.host,
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:This job has one node"),
]
needs_superuser = pytest.mark.skipif(os.getuid() != 0, reason="must act as two users")
TEAM, ALICE, BOB = 61000, 61001, 61002


@pytest.fixture
def folder():
    """Unlike `tmp_path`, other users can reach it."""
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        faults.run_job(f"{name}/imports", [1], local=f"{name}/imported")
        yield Path(name)
    os.umask(umask)


def run_job_as(user, *args, **options):
    if (child := os.fork()) == 0:
        try:
            os.setgroups([TEAM])
            os.setgid(user)
            os.setuid(user)
            faults.run_job(*args, **options)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@needs_superuser
@pytest.mark.parametrize("mode", [0o2775, 0o770], ids=oct)
def test_a_second_member_of_the_group_continues_a_run(folder, mode):
    os.chown(folder, 0, TEAM)
    folder.chmod(mode)
    run_job_as(ALICE, folder / "root", [1, 2], keep_last=2)
    run_job_as(BOB, folder / "root", [3, 4], keep_last=2)
    assert len(faults.attempts_in(folder / "root")) == 2
    assert [it.step for it in shardkeep.checkpoints(folder / "root")] == [3, 4]


@needs_superuser
def test_two_users_share_a_local_and_keep_their_files_private(folder):
    folder.chmod(0o1777)
    for user in (ALICE, BOB):
        run_job_as(user, folder / f"root-{user}", [1], local=folder / "shardkeep/local")
        assert stat.S_IMODE((folder / f"shardkeep/local/{user}").stat().st_mode) == 0o700


@pytest.mark.parametrize(
    ("parent", "made"), [(0o775, 0o775), (0o1777, 0o755), (0o700, 0o755)], ids=oct
)
def test_only_a_shared_folder_passes_its_mode_on(folder, parent, made):
    folder.chmod(parent)
    faults.run_job(root := folder / "runs/root", [1])
    folders = (root.parent, root, *root.iterdir())
    assert {stat.S_IMODE(it.stat().st_mode) for it in folders} == {made}
