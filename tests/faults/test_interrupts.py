"""Ctrl-C at any line of a call comes out as KeyboardInterrupt, and leaves nothing to hang on."""

import pytest

import shardkeep
from tests.support import interrupts
from tests.support.faults import blank, restored, run_job, state_of

pytestmark = pytest.mark.timeout(60)


def places_in(call, *files):
    with interrupts.Lines().traced() as lines:
        call()
    return [place for place in lines.visits if place[0].endswith(files)]


def test_close_returns_wherever_the_copy_of_a_save_was_interrupted(tmp_path):
    with shardkeep.Checkpointer(tmp_path / "trial") as job:
        places = places_in(lambda: job.save(1, state_of(1)), "saving.py")
    for number, place in enumerate(places):
        with shardkeep.Checkpointer(tmp_path / str(number)) as job:
            with pytest.raises(KeyboardInterrupt), interrupts.at(place).traced():
                job.save(1, state_of(1))
            job.save(2, state_of(2))
        assert restored(tmp_path / str(number)) == (1, 2)


def test_an_interrupt_while_a_resume_starts_a_thread_is_not_taken_for_a_storage_error(tmp_path):
    run_job(tmp_path, [1])
    with shardkeep.Checkpointer(tmp_path) as job:
        for place in places_in(lambda: job.resume(blank()), "threading.py", "threads.py"):
            try:
                with interrupts.at(place).traced() as lines:
                    job.resume(blank())
            except KeyboardInterrupt:
                continue
            assert not lines.struck
