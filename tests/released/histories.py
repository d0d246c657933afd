"""The sequences of jobs whose roots are stored in `format-1/histories.zip`. None may change.

`tests/coordinator/test_rollbacks.py` uses each twice: as the current code writes it, and as 0.1.0
wrote it. That release recorded a checkpoint's parent, but no abandoned ranges and no retention
policy. The archive was written with its package first on the path:

    git archive fb7fed16bd01c7becab7be1749e666b941b8c201 shardkeep | tar -x -C "$RELEASE"
    PYTHONPATH="$RELEASE:." python tests/released/histories.py
"""

import functools
import pathlib
import shutil
import tempfile
import warnings

import torch

import shardkeep

ARCHIVE = pathlib.Path(__file__).parent / "format-1/histories.zip"
BEST = ("loss", "min", 1)


def state_of(step):
    return {"step": step, "weights": torch.arange(16) + 100 * step}


def blank():
    return state_of(0)


def play(root, *moves, **policy):
    """Run one job. A move is a step to save, `(step, loss)`, or minus a step to roll back to."""
    with shardkeep.Checkpointer(root, **policy) as job:
        if not (moves and isinstance(moves[0], int) and moves[0] < 0):
            job.resume(blank())
        for step, loss in (move if isinstance(move, tuple) else (move, 9) for move in moves):
            if step < 0:
                job.resume(blank(), step=-step)
            else:
                job.save(step, state_of(step), metrics={"loss": loss})


def rollback(root, step, restart):
    """Save 100, 200 and 300. Roll back to 100 and save `step`, in the same job or a new one."""
    play(root, 100, 200, 300, *[-100, step] * (not restart))
    play(root, *[-100, step] * restart)


def pruned_after_a_rollback(root):
    play(root, 10, 20, 30, keep_every=10)
    play(root, -10, 11, 12, 13, keep_every=10)


def lower_step_after_a_pruned_parent(root):
    play(root, 20, 21, 5, keep_every=10)


def step_2_abandoned(root):
    play(root, 1, 2, -1, 3)


def two_runs(root):
    """The second job does not resume, so it starts a run of its own."""
    play(root, 1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*another run")
        with shardkeep.Checkpointer(root, keep_last=1) as job:
            for step in (2, 3):
                job.save(step, state_of(step))


def best_abandoned(root):
    play(root, (1, 5), (2, 1), keep_last=2, keep_best=BEST)
    play(root, -1, (2, 4), keep_last=2, keep_best=BEST)


def six_steps(root, **policy):
    play(root, *[(step, step) for step in range(1, 7)], **policy)


def seven_steps_under_every_rule(root):
    play(root, *range(1, 8), keep_last=2, keep_every=4, keep_best=BEST)


HISTORIES = {
    **{
        f"rollback, step {step}, restart {restart}": functools.partial(
            rollback, step=step, restart=restart
        )
        for step in (150, 350)
        for restart in (False, True)
    },
    "pruned after a rollback": pruned_after_a_rollback,
    "lower step after a pruned parent": lower_step_after_a_pruned_parent,
    "step 2 abandoned": step_2_abandoned,
    "two runs": two_runs,
    "best abandoned": best_abandoned,
    "six steps, every 3": functools.partial(six_steps, keep_every=3),
    "six steps, last 3": functools.partial(six_steps, keep_last=3),
    "six steps, best": functools.partial(six_steps, keep_best=BEST),
    "six steps, last 1, every 2": functools.partial(six_steps, keep_last=1, keep_every=2),
    "seven steps under every rule": seven_steps_under_every_rule,
}

if __name__ == "__main__":
    assert not ARCHIVE.exists()
    with tempfile.TemporaryDirectory() as folder:
        for name, write in HISTORIES.items():
            write(pathlib.Path(folder, name))
        shutil.make_archive(ARCHIVE.with_suffix(""), "zip", folder)
