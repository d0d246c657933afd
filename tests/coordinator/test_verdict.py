"""What a rank does with its files when the commit round ends in an error."""

import pytest

from shardkeep import (
    OutcomeUnknownError,
    RankLostError,
    StorageError,
    SupersededError,
    UsageError,
)
from shardkeep.coordinator.commit import Verdict, verdict

WITHDRAW, KEEP, UNKNOWN = Verdict.WITHDRAW, Verdict.KEEP, Verdict.UNKNOWN


@pytest.mark.parametrize(
    ("error", "unbound", "bound_and_answered", "bound_and_unanswered"),
    [
        (StorageError, WITHDRAW, WITHDRAW, UNKNOWN),
        (UsageError, WITHDRAW, WITHDRAW, UNKNOWN),
        (OutcomeUnknownError, WITHDRAW, KEEP, UNKNOWN),
        (SupersededError, WITHDRAW, KEEP, UNKNOWN),
        (RankLostError, WITHDRAW, KEEP, UNKNOWN),
    ],
)
def test_files_are_withdrawn_only_if_the_attempt_cannot_commit(
    error, unbound, bound_and_answered, bound_and_unanswered
):
    assert verdict(error(), bound=False, answered=False) is unbound
    assert verdict(error(), bound=False, answered=True) is unbound
    assert verdict(error(), bound=True, answered=True) is bound_and_answered
    assert verdict(error(), bound=True, answered=False) is bound_and_unanswered
