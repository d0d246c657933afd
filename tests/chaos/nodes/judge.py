"""Whether a resume kept the promises, as a pure function of the journal."""

from tests.chaos.nodes import reference
from tests.chaos.nodes.journal import ROOT, of

EXACT = "exact"
"""Bit for bit a state that was saved, and none that was acknowledged is newer."""
WARNED = "exact with a warning"
"""The same, though the resume warned that steps may be lost."""
AFRESH = "began afresh"
"""Nothing was resumed, and nothing had been acknowledged since the root was made."""
FELL_BACK = "fell back loudly"
"""After two losses: exactly an older state, no older than the root's, and every rank warned."""
REFUSED = "refused loudly"
"""After two losses, with nothing intact in the root: CorruptCheckpointError on every rank."""
LOSSLESS = {EXACT, WARNED, AFRESH}
HARMLESS = LOSSLESS | {FELL_BACK, REFUSED}

WRONG, LOST, SILENT, UNREADABLE = "WRONG", "LOST", "SILENTLY OLDER", "UNREADABLE"
STALE = "STALE"
"""What came back is from before the root was deleted."""

NOTHING = (0, 0)
WORDS_OF_LOSS = ("Steps may be lost", "Fell back to step")


def verdict(events, job, rows):
    """Judge the resume of `job`. A save is `(job, step)`, and the greater of two is the newer."""
    (start,) = of(events, "started", job)
    before = events[: events.index(start)]
    past, stale_up_to = _since_the_root_was_made(before)
    newest, may_lose = _newest_acknowledged(past), len(losses(before, start.nodes)) > 1
    intact = _intact_steps(past, start.commits)

    reports = of(events, "resumed", job)
    if len(reports) < len(start.nodes):
        is_excused = may_lose or (newest == NOTHING and _root_was_damaged(past))
        errors = [it.error for it in of(events, "ended", job)]
        is_loud = errors == ["CorruptCheckpointError"] * len(start.nodes)
        return REFUSED if is_excused and is_loud and not (reports or intact) else UNREADABLE
    if not _is_exact(events, reports, rows):
        return WRONG
    got = tuple(reports[0].stamp)
    if intact and got[1] < intact[-1]:
        return LOST
    if got == newest == NOTHING:
        return AFRESH
    if got != NOTHING and got[0] <= stale_up_to:
        return STALE
    if got >= newest:
        return WARNED if any(map(_warns_of_loss, reports)) else EXACT
    if not may_lose or got < _newest_in_the_root(events, past):
        return LOST
    return FELL_BACK if all(map(_warns_of_loss, reports)) else SILENT


def losses(events, nodes_now):
    """The places that may have held the newest acknowledged save, and are damaged or left out."""
    past, _ = _since_the_root_was_made(events)
    newest = _newest_acknowledged(past)
    jobs = {newest[0]} | {it.job for it in of(past, "begun") if it.job > newest[0]}
    used = {node for it in of(events, "started") if it.job in jobs for node in it.nodes}
    damaged = {it.place for it in of(_since_it_began(past, newest), "damaged")}
    return (damaged & (used | {ROOT})) | (used - set(nodes_now))


def _newest_acknowledged(events):
    return max(((it.job, it.step) for it in of(events, "saved")), default=NOTHING)


def _intact_steps(past, commits):
    """Of the commits in the root, oldest first, the steps of those that nothing has touched."""
    harmed = {it.commit for it in of(past, "damaged") if it.place == ROOT}
    return [int(name.split("-")[1]) for name in commits if name not in harmed]


def _since_the_root_was_made(events):
    """The events that still count, and the last job whose saves have all been deleted."""
    deletions = of(events, "deleted")
    if not deletions:
        return events, 0
    at = events.index(deletions[-1])
    last_job = of(events[:at], "started")[-1].job
    return events[at:], last_job - (deletions[-1].spares == last_job)


def _since_it_began(events, save):
    for at, event in enumerate(events):
        if event.kind == "begun" and (event.job, event.step) == save:
            return events[at:]
    return []


def _root_was_damaged(events):
    return any(it.place == ROOT for it in of(events, "damaged"))


def _newest_in_the_root(events, past):
    """No loss of nodes excuses going behind a durable save, or the last of a job that closed."""
    closed = {it.job for it in of(past, "ended") if it.error is None}
    saves = {(it.job, it.step) for it in of(past, "saved") if it.durable or it.job in closed}
    newest = max(saves, default=NOTHING)
    return NOTHING if _root_was_damaged(_since_it_began(events, newest)) else newest


def _is_exact(events, reports, rows):
    job, step = reports[0].stamp
    if (job, step) != NOTHING and not _since_it_began(events, (job, step)):
        return False
    size = len(reports)
    saved_size = len(of(events, "started", job)[0].nodes) if job else size
    return all(
        it.step == (step or None)
        and it.digests
        == reference.digests(reference.restored(job, step, saved_size, it.rank, size, rows))
        for it in reports
    )


def _warns_of_loss(report):
    return any(warning.startswith(WORDS_OF_LOSS) for warning in report.warnings)
