"""Warnings in collective calls: who sees them, and what becomes of a save that raises one."""

import contextlib
import io
import logging
import warnings
from unittest import mock

import pytest
import torch

import shardkeep
from shardkeep import Checkpointer, CheckpointWarning
from shardkeep.state.capture import capture
from tests.support import faults
from tests.support.faults import blank, outcome, run_job, state_of, steps_in
from tests.support.same import warned


def fall_back(root):
    shardkeep.restore(root, blank())


def forget_to_resume(root):
    with Checkpointer(root) as checkpointer:
        checkpointer.save(1, state_of(1))


def cast_on_one_rank(root):
    weights = torch.zeros(3000, dtype=torch.int8 if torch.distributed.get_rank() else torch.int32)
    shardkeep.restore(root, {"weights": weights}, step=1)


@pytest.mark.parametrize("set_up", ["nothing", "logging", "a log file", "captured warnings"])
@pytest.mark.parametrize(
    ("call", "words", "having"),
    [
        (fall_back, "Fell back", [0, 1, 2]),
        (forget_to_resume, "another run", [0, 1, 2]),
        (cast_on_one_rank, "Precision", [1, 2]),
    ],
)
def test_a_warning_is_on_the_screen_once_and_in_every_ranks_filters(
    ranks, tmp_path, set_up, call, words, having
):
    def job(rank):
        screen, file, root = io.StringIO(), io.StringIO(), logging.getLogger()
        with contextlib.redirect_stderr(screen), warnings.catch_warnings():
            warnings.simplefilter("always")
            stream = file if set_up == "a log file" else screen
            root.handlers = [] if set_up == "nothing" else [logging.StreamHandler(stream)]
            logging.captureWarnings(set_up == "captured warnings")
            call(tmp_path / "shown")
            logging.captureWarnings(False)
            with warned() as messages:
                root.handlers = [logging.StreamHandler(quiet := io.StringIO())]
                with contextlib.redirect_stderr(quiet):
                    call(tmp_path / "recorded")
            root.handlers = []
        return [text.count(words) for text in (screen.getvalue(), file.getvalue(), str(messages))]

    for name in ("shown", "recorded"):
        faults.flip(f"{run_job(tmp_path / name, [1, 2])[1].path}/manifest.msgpack", -3)
    for rank, (on_screen, in_file, recorded) in enumerate(ranks.run(3, job)):
        assert on_screen == (rank == having[0]) and recorded == (rank in having)
        assert in_file == (on_screen and set_up == "a log file")


def test_a_save_that_raises_a_warning_has_not_committed_and_resuming_mends_it(tmp_path):
    run_job(tmp_path, [2000])
    with Checkpointer(tmp_path) as checkpointer:
        for _ in range(2):
            with pytest.raises(CheckpointWarning, match="another run"):
                checkpointer.save(1, state_of(1))
        checkpointer.wait()
        assert steps_in(tmp_path) == [2000] and len(faults.attempts_in(tmp_path)) == 1
        assert checkpointer.resume(blank()).step == 2000
        checkpointer.save(2001, state_of(2001))
    assert steps_in(tmp_path) == [2000, 2001]


def test_a_warning_that_is_an_error_on_one_rank_stops_the_save_on_all(ranks, tmp_path):
    def job(rank):
        state = {"model": torch.nn.Linear(2, 2)}
        torch.nn.init.constant_(state["model"].weight, rank)
        with Checkpointer(tmp_path) as checkpointer, warnings.catch_warnings():
            warnings.simplefilter("error" if rank else "ignore")
            try:
                error = outcome(checkpointer.save, 1, state)
            except CheckpointWarning as warning:
                error = warning
            checkpointer.save(2, state_of(2))
        return type(error), "differ between ranks" in str(error)

    assert ranks.run(2, job) == [(CheckpointWarning, True)] * 2
    assert steps_in(tmp_path) == [2]


@pytest.mark.parametrize("has_plan", [False, True])
def test_a_warning_of_one_ranks_state_stops_the_save_on_all(ranks, tmp_path, has_plan):
    def job(rank):
        def capture_with_warning(*arguments):
            captured = capture(*arguments)
            captured.warnings.extend(["Something is left out."] * rank)
            return captured

        with Checkpointer(tmp_path) as checkpointer, warnings.catch_warnings():
            warnings.simplefilter("error", CheckpointWarning)
            if has_plan:
                checkpointer.save(1, state_of(1))
            with (
                mock.patch("shardkeep.saving.prepare.capture", capture_with_warning),
                pytest.raises(Exception, match="Something is left out"),
            ):
                checkpointer.save(2, state_of(2))
            checkpointer.save(3, state_of(3))

    ranks.run(2, job)
    assert steps_in(tmp_path) == ([1, 3] if has_plan else [3])
