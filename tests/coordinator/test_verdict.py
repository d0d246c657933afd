"""What a rank does with its files when the commit round ends in an error."""

import pytest

from shardkeep import (
    OutcomeUnknownError,
    RankLostError,
    StorageError,
    SupersededError,
    UsageError,
)
from shardkeep.coordinator.commit import AfterFailure, after_failure

WITHDRAW, KEEP, UNKNOWN = AfterFailure.WITHDRAW, AfterFailure.KEEP, AfterFailure.UNKNOWN


@pytest.mark.parametrize(
    ("error", "is_abortable", "voted_and_answered", "voted_and_unanswered"),
    [
        (StorageError, WITHDRAW, WITHDRAW, UNKNOWN),
        (UsageError, WITHDRAW, WITHDRAW, UNKNOWN),
        (OutcomeUnknownError, WITHDRAW, KEEP, UNKNOWN),
        (SupersededError, WITHDRAW, KEEP, UNKNOWN),
        (RankLostError, WITHDRAW, KEEP, UNKNOWN),
    ],
)
def test_files_are_withdrawn_only_if_the_attempt_cannot_commit(
    error, is_abortable, voted_and_answered, voted_and_unanswered
):
    assert after_failure(error(), is_abortable=True, answered=False) is is_abortable
    assert after_failure(error(), is_abortable=True, answered=True) is is_abortable
    assert after_failure(error(), is_abortable=False, answered=True) is voted_and_answered
    assert after_failure(error(), is_abortable=False, answered=False) is voted_and_unanswered
