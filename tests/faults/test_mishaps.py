"""NaNs, late jobs, lost records, rollbacks, kills and fast saves in any order lose no run."""

import contextlib
import itertools
import os
import shutil
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

import shardkeep
from shardkeep.common import launcher
from tests.faults.test_histories import RULES, run_seeded
from tests.support import faults
from tests.support.oracle import SafetyRules

SAVES = st.lists(st.booleans(), min_size=1, max_size=4)
"""For each save, whether it is durable if the job has a choice."""
ENDS = st.sampled_from(["close", "kill"])


def state_of(number, has_nan=False):
    weights = torch.arange(600.0) + number
    weights[-1] = torch.nan if has_nan else 0
    return {"number": number, "weights": torch.nn.Parameter(weights)}


class Mishaps(RuleBasedStateMachine):
    uses_nodes = False

    def __init__(self):
        super().__init__()
        self.folder, self.oracle = Path(tempfile.mkdtemp()), SafetyRules()
        self.root, self.job, self.names = self.folder / "now/run", None, {}
        self.processes = itertools.count()
        self.stack = contextlib.ExitStack()
        self.caught = self.stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")

    def teardown(self):
        with self.stack:
            faults.outcome(self.job.close)
            shutil.rmtree(self.folder)

    def open(self):
        local = self.folder / "now/local" if self.uses_nodes else None
        return shardkeep.Checkpointer(self.root, local=local, **self.rules)

    def in_root(self):
        """The saves whose shard is in the root, each with its newest directory."""
        for found in shardkeep.checkpoints(self.root, all=True):
            self.names[Path(found.path).name] = self.oracle.saves[found.metadata["number"] - 1]
        folders = sorted(map(str, self.root.glob("step-*/*.shard")), key=faults.order_of)
        return {self.names[Path(it).parent.name]: Path(it).parent for it in folders}

    @contextlib.contextmanager
    def watching_deletions(self):
        before = self.in_root()
        yield
        after = self.in_root()
        assert all(self.oracle.allows_deleting(it, after) for it in before if it not in after)

    def save(self, saves):
        for durable in saves:
            step = self.parent.step + 1 if self.parent else 1
            number = len(self.oracle.saves) + 1
            with self.watching_deletions():
                result = self.job.save(
                    step,
                    state_of(number, self.has_nan),
                    metrics={"loss": number * 7 % 5},
                    metadata={"number": number},
                    durable=durable or not self.uses_nodes,
                ).result()
                self.job.wait()
                self.parent = self.oracle.acknowledge(step, self.parent, has_nan=self.has_nan)
            assert ("diverged" in result.marks) == self.has_nan

    def end(self, how):
        """A kill leaves the files as they were before the job's `close`."""
        now, before = self.folder / "now", self.folder / "before"
        with self.watching_deletions():
            if how == "kill":
                shutil.copytree(now, before)
            self.job.close()
            if how == "kill":
                shutil.rmtree(now)
                before.rename(now)

    def resume(self, job, step=None):
        state = state_of(0)
        job.resume(state, step=step)
        resumed = self.oracle.saves[state["number"] - 1]
        assert torch.equal(state["weights"], state_of(resumed.number)["weights"])
        return resumed

    def resume_newest(self, job, step=None):
        expected, resumed = self.oracle.must_resume(self.in_root()), self.resume(job, step)
        is_from_nodes = self.uses_nodes and resumed.number > expected.number
        assert resumed is expected or (is_from_nodes and resumed in self.oracle.healthy())
        return resumed

    def spare(self):
        """The usable checkpoints in the root, without the oldest."""
        in_root = self.in_root()
        return [it for it in self.oracle.healthy() if it in in_root and not it.harm][1:]

    @initialize(rules=RULES, saves=SAVES)
    def begin(self, rules, saves):
        self.rules, self.parent, self.has_nan = rules, None, False
        self.job = self.open()
        self.save([True, *saves])

    @rule(saves=SAVES)
    def train(self, saves):
        self.save(saves)

    @rule(saves=SAVES)
    def diverge(self, saves):
        self.has_nan = True
        self.save(saves)

    @rule(how=ENDS, saves=st.just([]) | SAVES)
    def restart(self, how, saves):
        self.end(how)
        self.job = self.open()
        self.parent, self.has_nan = self.resume_newest(self.job), False
        self.save(saves)

    @rule(saves=SAVES, ends=st.none() | ENDS)
    def start_a_duplicate_that_is_slow(self, saves, ends):
        self.save([True])  # From here on the running job has its claim.
        late = self.open()
        resumed = self.resume_newest(late)
        self.save(saves)
        if ends:
            self.end("close")
        with self.watching_deletions():
            with pytest.raises(shardkeep.SupersededError):
                late.save(resumed.step + 1, state_of(0), metadata={"number": 0})
                late.wait()
            faults.outcome(late.close)
        if ends:
            self.restart(ends, [])

    @rule(age=st.integers(0, 3), saves=SAVES, restarts=st.lists(ENDS, max_size=2))
    def roll_back(self, age, saves, restarts):
        self.end("close")
        in_root = self.in_root()
        targets = [it for it in self.oracle.healthy() if it in in_root and not it.harm]
        target, launch = targets[-1 - age % len(targets)], f"job {next(self.processes)}"
        for count, how in enumerate([*restarts, None]):
            environment = {"SLURM_JOB_ID": launch, "SLURM_RESTART_COUNT": str(count)}
            with (
                mock.patch.dict(os.environ, environment),
                mock.patch.object(launcher, "_PROCESS", f"process {next(self.processes)}"),
            ):
                self.job, self.has_nan = self.open(), False
                resume = self.resume_newest if count else self.resume
                self.parent = resume(self.job, target.step)
            assert count or self.parent is target
            self.save(saves)
            if how:
                self.end(how)

    @precondition(lambda self: self.oracle.saves and self.spare())
    @rule(age=st.integers(0, 3), is_found=st.booleans())
    def damage(self, age, is_found):
        spare = self.spare()
        save = spare[-1 - age % len(spare)]
        faults.flip(self.in_root()[save] / "rank-00000-0.shard")
        save.harm = "data"
        if is_found:
            assert isinstance(faults.outcome(shardkeep.verify, self.in_root()[save]), Exception)
            save.known_damaged = True
        self.restart("kill", [])

    @precondition(lambda self: self.oracle.saves)
    @rule(saves=SAVES)
    def lose_the_newest_record(self, saves):
        self.restart("close", [True, True])
        newest, in_root = self.oracle.saves[-1], self.in_root()
        if newest.parent in in_root:
            self.end("close")
            (in_root[newest] / "commit.msgpack").unlink()
            newest.harm = "record"
            self.caught.clear()
            self.restart("close", [])
            assert any(faults.NO_RECORD in str(it.message) for it in self.caught)
            self.save(saves)


class MishapsOnNodes(Mishaps):
    uses_nodes = True


@pytest.mark.parametrize("machine", [Mishaps, MishapsOnNodes])
@pytest.mark.parametrize("examples", [6, pytest.param(50, marks=pytest.mark.slow)])
def test_nothing_usable_is_lost_and_nothing_wrong_is_resumed(machine, examples):
    run_seeded(machine, examples, steps=10)
