"""The rules, as properties."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardkeep
from shardkeep.coordinator.retention_policy import CheckpointInfo, RetentionPolicy

counts = st.integers(1, 4)
scores = st.sampled_from([0, 1, 2.5, -1.0, math.inf, -math.inf, math.nan, None, "good"])
histories = st.lists(
    st.builds(
        CheckpointInfo, st.integers(0, 12), st.fixed_dictionaries({}, optional={"loss": scores})
    ),
    min_size=1,
    max_size=15,
)
bests = st.tuples(st.just("loss"), st.sampled_from(["min", "max"]), counts)
rules = st.builds(RetentionPolicy, st.none() | counts, st.none() | counts, st.none() | bests)


def kept(rule, history):
    return set(range(len(history))) - set(rule.expired(history))


@given(rules, histories)
def test_the_newest_is_always_kept_and_with_no_rule_all_are(rule, history):
    assert len(history) - 1 in kept(rule, history)
    assert RetentionPolicy().expired(history) == []


@given(counts, counts, bests, histories)
def test_what_any_rule_keeps_is_kept_and_no_more(last, every, best, history):
    alone = [RetentionPolicy(last=last), RetentionPolicy(every=every), RetentionPolicy(best=best)]
    assert kept(RetentionPolicy(last, every, best), history) == set().union(
        *(kept(r, history) for r in alone)
    )
    assert sorted(kept(alone[0], history)) == list(range(len(history)))[-last:]
    assert {history[i].step for i in kept(alone[1], history)} == {history[-1].step} | {
        c.step for c in history if c.step % every == 0
    }


@given(bests, histories)
def test_the_best_are_kept_and_nan_never_wins(best, history):
    def ranked(positions):
        values = (history[i].metrics.get("loss") for i in positions)
        numbers = [v for v in values if isinstance(v, int | float) and v == v]
        return sorted(numbers, reverse=best[1] == "max")[: best[2]]

    survivors = kept(RetentionPolicy(best=best), history)
    assert ranked(survivors) == ranked(range(len(history)))
    assert all(ranked([i]) for i in survivors - {len(history) - 1})
    places = {(history[i].step, history[i].metrics.get("loss")) for i in survivors}
    assert len(places) <= best[2] + 1 and len(survivors) <= 2 * best[2]


@given(rules, histories)
def test_pruning_after_each_commit_keeps_what_pruning_once_would(rule, history):
    standing = []
    for position in range(len(history)):
        standing.append(position)
        standing = [standing[i] for i in sorted(kept(rule, [history[p] for p in standing]))]
    assert set(standing) == kept(rule, history)


@given(rules, histories, st.data())
def test_abandoned_and_damaged_checkpoints_displace_none_and_go_no_sooner(rule, history, data):
    marks = st.tuples(st.booleans(), st.booleans())
    marked = [CheckpointInfo(it.step, it.metrics, *data.draw(marks)) for it in history]
    sound = [i for i, it in enumerate(marked) if not (it.abandoned or it.damaged)]
    on_line = [i for i, it in enumerate(marked) if not it.abandoned]
    assert kept(rule, marked) >= kept(rule, history)
    assert kept(rule, marked) >= {on_line[i] for i in kept(rule, [history[i] for i in on_line])}
    assert kept(rule, marked) >= {sound[i] for i in kept(rule, [history[i] for i in sound])}


@given(rules, rules, histories, histories, st.integers(0, 13))
def test_whatever_new_rules_will_delete_sooner_is_endangered(earlier, later, past, future, step):
    future = [CheckpointInfo(it.step + step, it.metrics) for it in future]
    lost = kept(earlier, past + future) - kept(later, past + future)
    assert {i for i in lost if i < len(past)} <= set(later.newly_deletable(earlier, past, step))
    assert later.newly_deletable(later, past, step) == []


@pytest.mark.parametrize(
    "option",
    [
        {"keep_last": 0},
        {"keep_last": True},
        {"keep_every": 2.5},
        {"keep_best": "loss"},
        {"keep_best": ("loss", "lowest", 1)},
        {"keep_best": ("loss", "min", 0)},
    ],
)
def test_a_rule_that_makes_no_sense_is_refused_by_name(tmp_path, option):
    with pytest.raises(shardkeep.UsageError, match=next(iter(option))):
        shardkeep.Checkpointer(tmp_path, **option)
