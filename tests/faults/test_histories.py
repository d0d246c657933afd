"""Saves, restarts, rollbacks, damage, removals and new rules in any order, against an oracle."""

import shutil
import tempfile
import warnings
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import shardkeep
from shardkeep.cli import attempts
from shardkeep.shard_io.storage.paths import locate
from tests.support import faults
from tests.support.oracle import Oracle

RULES = st.fixed_dictionaries(
    {},
    optional={
        "keep_last": st.integers(1, 3),
        "keep_every": st.integers(2, 4),
        "keep_best": st.tuples(st.just("loss"), st.sampled_from(["min", "max"]), st.integers(1, 2)),
    },
)
SAVES = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 5)), min_size=1, max_size=4)
AGE = st.integers(0, 5)
FILES = {"data": "rank-00000-0.shard", "record": "commit.msgpack"}


class Histories(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root, self.oracle, self.job = Path(tempfile.mkdtemp()), Oracle(), None

    def teardown(self):
        if self.job:
            self.job.close()
        shutil.rmtree(self.root)

    def open(self, rules):
        if self.job:
            self.job.close()
        self.job = shardkeep.Checkpointer(self.root, **rules)
        self.oracle.restart(rules)

    def pick(self, age):
        return self.oracle.standing[-1 - age % len(self.oracle.standing)]

    def resume(self, step=None):
        expected, state = self.oracle.resume(step), faults.blank()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = faults.outcome(self.job.resume, state, step=step)
        if expected is None:
            assert isinstance(result, shardkeep.CorruptCheckpointError) or "thinned" in str(result)
            return
        assert faults.which(state) == (expected.number, expected.step)
        assert result.parent == (expected.parent and expected.parent.name)
        said, newest = " ".join(str(it.message) for it in caught), self.oracle.standing[-1]
        assert ("Fell back" in said) == (step is None and expected is not newest)
        has_left_lineage = "is abandoned" in said or "is of another run" in said
        assert has_left_lineage == (expected not in newest.line())

    @initialize(rules=RULES, saves=SAVES)
    def begin(self, rules, saves):
        self.saved = []
        self.open(rules)
        self.save(saves)

    @rule(saves=SAVES)
    def save(self, saves):
        for stride, loss in saves:
            self.save_one(stride, loss)

    def save_one(self, stride, loss):
        oracle = self.oracle
        before = [it for it in oracle.standing if it.harm != "record"]
        new = oracle.save(stride + (oracle.parent.step if oracle.parent else 0), loss)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            state = faults.state_of(new.step, new.number)
            new.name = Path(
                self.job.save(new.step, state, metrics={"loss": loss}).result().path
            ).name
            self.job.wait()
        names = set(faults.attempts_in(self.root))
        found = {it for it in oracle.standing if it.name in names}
        warned = any("has kept" in str(warning.message) for warning in caught)
        assert len(found) == len(names) and oracle.must_stand() <= found
        assert warned or found <= oracle.may_stand()

        earlier = [it.rules for it in before if it.line()[0] is new.line()[0]][-1:]
        assert not warned or earlier != [oracle.rules]
        # A job warns at its first save, and not again if the record of that is damaged later.
        is_first = all(it.job != new.job for it in self.saved if it.line()[0] is new.line()[0])
        self.saved.append(new)
        if is_first and earlier and (lost := oracle.must_stand(earlier[0]) - oracle.may_stand()):
            assert warned and (lost <= found or not earlier[0])
        oracle.standing = [it for it in oracle.standing if it in found]
        self.check_marks(new)

    def check_marks(self, newest):
        marks = {row["name"]: row["marks"] for row in attempts.listing(locate(self.root))}
        for save in self.oracle.standing:
            assert ("damaged" in marks[save.name]) == (save.known_damaged or save.harm == "record")
            assert ("thinned" in marks[save.name]) == save.is_thinned
            if save.line()[0] is newest.line()[0]:
                assert ("abandoned" in marks[save.name]) == (save not in newest.line())

    @rule(rules=st.none() | RULES, age=st.none() | AGE, saves=st.just([]) | SAVES)
    def restart(self, rules, age, saves):
        self.open(self.oracle.rules if rules is None else rules)
        self.resume(None if age is None else self.pick(age).step)
        self.save(saves)

    @rule(age=st.none() | AGE, saves=st.just([]) | SAVES)
    def go_back(self, age, saves):
        self.resume(None if age is None else self.pick(age).step)
        self.save(saves)

    @rule(age=st.just(0) | AGE, part=st.sampled_from(list(FILES)))
    def damage(self, age, part):
        if not ((save := self.pick(age)).harm or save.is_thinned):
            faults.flip(self.root / save.name / FILES[part])
            save.harm = part

    @rule(age=AGE, removes=st.booleans())
    def tidy(self, age, removes):
        save, standing = self.pick(age), self.oracle.standing
        is_in_use = removes and (save is self.oracle.parent or save is standing[-1])
        if is_in_use or save.harm or save.known_damaged:
            return
        if removes:
            result = faults.outcome(shardkeep.remove, self.root / save.name)
        else:
            result = faults.outcome(shardkeep.thin, self.root / save.name, only="weights")
        assert isinstance(result, shardkeep.UsageError) == self.oracle.needs_force(save)
        if not isinstance(result, Exception):
            save.is_thinned = True
            self.oracle.standing = [it for it in standing if not (removes and it is save)]

    @precondition(lambda self: any(it.harm == "data" for it in self.oracle.standing))
    @rule()
    def mend(self):
        save = next(it for it in self.oracle.standing if it.harm == "data")
        faults.flip(self.root / save.name / FILES["data"])
        save.harm = None


def run_seeded(machine, examples, steps):
    seeded = settings(
        max_examples=examples,
        stateful_step_count=steps,
        phases=[Phase.generate],  # Shrinking a failure would take many minutes.
        suppress_health_check=list(HealthCheck),
    )
    with faults.system_calls(faults.without_syncing):
        run_state_machine_as_test(machine, settings=seeded)


@pytest.mark.parametrize("examples", [15, pytest.param(200, marks=pytest.mark.slow)])
def test_the_root_holds_and_a_resume_gives_what_the_oracle_says(examples):
    run_seeded(Histories, examples, steps=14)
