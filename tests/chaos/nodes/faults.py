"""The faults. Each strikes the chain's job, which has resumed, and leaves no job running.

The chain then resumes, and that is judged. A fault returns an outcome only if it has one sooner.
"""

import contextlib
import math
import signal
import time

from tests.chaos.nodes import judge
from tests.chaos.nodes.chain import JOB_FAILED
from tests.chaos.nodes.cluster import NODES, order
from tests.chaos.nodes.jobs import FOR_EVER, Failure
from tests.chaos.nodes.journal import ROOT

NOT_RUN = "not run"
UNFENCED = "UNFENCED"
"""A job acknowledged a save that it began after its successor's first."""
UNCLEAR = "UNCLEAR ERROR"
"""The error for a full `local` did not give the bytes needed."""
SLOW_STEP = 0.25
"""A job that has to outlast a timeout takes steps of this many seconds, to spare the cores."""


def _go_on_unless_harmed(verdict):
    if verdict not in judge.HARMLESS:
        raise Failure(verdict)
    return verdict != judge.REFUSED


def _kill_ranks(chain, ranks):
    """Half of the time the others must end by themselves. Otherwise a launcher ends them."""
    job = chain.job
    job.kill(ranks)
    if chain.random.random() < 0.5:
        time.sleep(chain.random.uniform(0, 0.1))
        job.kill()
    job.join()


def _kill_any_rank(chain):
    _kill_ranks(chain, [chain.random.randrange(len(chain.nodes))])


def _some_nodes(chain, count):
    return chain.random.sample(sorted(set(chain.nodes)), count)


def _lose(chain, nodes):
    _kill_ranks(chain, [rank for rank, node in enumerate(chain.nodes) if node in nodes])
    for node in nodes:
        chain.wipe(node)


def _end_somehow(chain):
    """The job has met a fault and may have failed. If not, it is closed or killed."""
    job = chain.job
    if chain.random.random() < 0.5:
        job.close()
    else:
        time.sleep(chain.random.uniform(0, 0.2))
        job.kill()
        job.join()


def _flipped(chain, data):
    data = bytearray(data)
    data[chain.random.randrange(len(data))] ^= 1 << chain.random.randrange(8)
    return bytes(data)


def _flip_one_of(chain, node, files):
    if files := [file for file in files if file.stat().st_size]:
        path = chain.random.choice(files)
        with open(path, "r+b") as file:
            data = _flipped(chain, file.read())
            file.seek(0)
            file.write(data)
        chain.journal.note("damaged", place=node, file=str(path))


def _newest_commit(chain, node):
    files = chain.cluster.files(node)
    committed = (file.parent.name for file in files if file.name == "commit.msgpack")
    newest = max(committed, key=order, default=None)
    return [file for file in files if file.parent.name == newest]


def _flip_on_a_node(chain):
    """Mostly in the newest commit there, and otherwise in any file."""
    (node,) = _some_nodes(chain, 1)
    newest = _newest_commit(chain, node) if chain.random.random() < 0.8 else []
    _flip_one_of(chain, node, newest or chain.cluster.files(node))


# One loss.


def rank_killed(chain):
    chain.run_to_a_random_instant()
    _kill_any_rank(chain)


def killed_again_while_restarting(chain):
    chain.run_to_a_random_instant()
    _kill_any_rank(chain)
    job = chain.start()
    job.allow()
    job.wait_until(job.saves, chain.random.uniform(0.1, 1.5))
    job.freeze()
    job.kill()


def node_lost(chain):
    chain.run_to_a_random_instant()
    _lose(chain, _some_nodes(chain, 1))


def local_wiped_under_the_job(chain):
    chain.run_to_a_random_instant()
    chain.wipe(*_some_nodes(chain, 1))
    _end_somehow(chain)


def ranks_shuffled(chain):
    chain.run_to_a_random_instant()
    _kill_any_rank(chain)
    before = chain.nodes
    while chain.nodes == before:
        chain.nodes = tuple(chain.random.sample(before, len(before)))


def world_size_changed(chain):
    """Two ranks leave a node out. Four or five share nodes, unevenly."""
    chain.run_to_a_random_instant()
    _kill_any_rank(chain)
    size = chain.random.choice([n for n in (2, 3, 3, 3, 4, 5) if n != len(chain.nodes)])
    nodes = [*NODES, *chain.random.choices(NODES, k=max(0, size - len(NODES)))]
    chain.nodes = tuple(chain.random.sample(nodes, size))


def frozen_until_its_successor_runs(chain):
    """It wakes during the successor's resume or its saves, and must give way without harming it.

    If it commits a newer step before the successor's first save, the successor gives way instead.
    """
    zombie = chain.run_to_a_random_instant()
    zombie.freeze()
    zombie.allow(step_seconds=chain.random.choice([0.02, SLOW_STEP]))
    successor = chain.start()
    if chain.random.random() < 0.3:
        time.sleep(chain.random.uniform(0.1, 1))
        zombie.signal(signal.SIGCONT)
    if not _go_on_unless_harmed(chain.verdict()):
        return judge.REFUSED
    with contextlib.suppress(Failure):  # If the successor has ended, that is judged below.
        chain.run_to_a_random_instant()
    zombie.signal(signal.SIGCONT)
    successor.allow(step_seconds=SLOW_STEP)
    if not successor.wait_for_saves(1):
        _check_gave_way(successor, zombie)
        zombie.kill()
        return None
    if "SupersededError" not in zombie.join() or successor.events("ended"):
        raise Failure(JOB_FAILED)
    overtaken = min((event.time for event in successor.events("saved")), default=math.inf)
    in_time = {event.step for event in zombie.events("begun") if event.time < overtaken}
    if any(event.step not in in_time for event in zombie.events("saved")):
        raise Failure(UNFENCED)
    _kill_any_rank(chain)
    return None


def _check_gave_way(successor, zombie):
    """The successor may be refused only if the zombie got beyond the step that it resumed."""
    resumed = successor.events("resumed")[0].step or 0
    is_ahead = any(event.step > resumed for event in zombie.events("begun"))
    if successor.join() != {"SupersededError"} or not is_ahead:
        raise Failure(JOB_FAILED)
    # The zombie goes on, unless its commit came so late that the successor had claimed the root.
    if not zombie.wait_for_saves(zombie.saves() + 2) and "SupersededError" not in zombie.join():
        raise Failure(JOB_FAILED)


def bit_flipped_on_a_node(chain):
    chain.run_to_a_random_instant(least=1)
    _kill_any_rank(chain)
    _flip_on_a_node(chain)


def bit_flipped_under_the_job(chain):
    """The job may close at once, so that the damaged file is what it has to flush."""
    job = chain.run_to_a_random_instant(least=1)
    job.allow(0)
    time.sleep(chain.random.uniform(0, 0.3))
    job.freeze()
    _flip_on_a_node(chain)
    job.signal(signal.SIGCONT)
    if chain.random.random() < 0.3:
        job.allow()
    _end_somehow(chain)


def bit_flipped_in_the_root(chain):
    job, root = chain.run_to_a_random_instant(least=1), chain.cluster.root
    job.wait_until(root.commits)
    _kill_any_rank(chain)
    newest = root.commits()[-1]
    keys = [key for key, size in root.sizes().items() if size and f"/{newest}/" in key]
    key = chain.random.choice(keys)
    root.write(key, _flipped(chain, root.read(key)))
    chain.journal.note("damaged", place=ROOT, commit=newest, file=key)


def local_full(chain):
    """Another program takes whatever comes free. It may still be there during the resume."""
    if not chain.cluster.can_fill:
        return NOT_RUN
    job, (node,) = chain.run_to_a_random_instant(), _some_nodes(chain, 1)
    enough = job.saves() + 10
    job.wait_until(lambda: chain.cluster.fill(node) or job.saves() >= enough)
    if job.alive():
        job.kill()
    elif job.join() != {"StorageError"}:
        raise Failure(JOB_FAILED)
    elif not all("This job needs" in event.text for event in job.events("ended")):
        raise Failure(UNCLEAR)
    if chain.random.random() < 0.5:
        chain.cluster.mend()
    return None


def root_stopped(chain):
    """MinIO is frozen or killed, for up to twice the timeout. Fast saves must go on meanwhile."""
    job, root = chain.run_to_a_random_instant(), chain.cluster.root
    needs_no_root = job.saves() and job.plan.durable_every == FOR_EVER
    chain.random.choice([root.freeze, root.kill])()
    job.allow(step_seconds=SLOW_STEP)
    job.wait_until(lambda: False, chain.random.uniform(0.2, 2 * chain.timeout))
    if needs_no_root and not job.wait_for_saves(job.saves() + 2):
        raise Failure(JOB_FAILED)
    if chain.random.random() < 0.5:
        root.start()
    _end_somehow(chain)
    root.start()


def closed_and_all_nodes_lost(chain):
    if chain.run_to_a_random_instant(least=1).close():
        raise Failure(JOB_FAILED)
    for node in NODES:
        chain.wipe(node)


# A root that is deleted, while the nodes keep their files.


def root_recreated(chain):
    """Half of the time a job without `local` fills it again, at a lower epoch than the nodes'."""
    chain.run_to_a_random_instant()
    _kill_any_rank(chain)
    chain.cluster.root.recreate()
    chain.journal.note("deleted", spares=None)
    if chain.random.random() < 0.5:
        _go_on_unless_harmed(chain.resume(has_local=False))
        chain.run_to_a_random_instant(least=1).kill()


def root_emptied_under_the_job(chain):
    """What the job saves may count once it has claimed the root again.

    It must count once a durable save that the job began later has committed.
    """
    job, root = chain.run_to_a_random_instant(), chain.cluster.root
    root.empty()
    begun = max((event.step for event in job.events("begun")), default=0)
    job.wait_for_saves(job.saves() + chain.random.randrange(8))
    job.kill()
    job.join()
    durable = [event for event in job.events("saved") if event.durable and event.step > begun]
    has_claimed = any("/writers/" in key for key in root.sizes())
    chain.journal.note("deleted", spares=job.number if has_claimed or root.commits() else None)
    if durable:
        chain.journal.note("saved", job.number, step=durable[-1].step, durable=True)
        last = max(event.step for event in job.events("saved"))
        chain.journal.note("saved", job.number, step=last, durable=False)
    for name in root.commits():
        if int(name.split("-")[1]) <= begun:  # The deletion may have taken a part of this flush.
            chain.journal.note("damaged", place=ROOT, commit=name)


# Two losses.


def two_nodes_lost(chain):
    chain.run_to_a_random_instant(least=2)
    _lose(chain, _some_nodes(chain, 2))


def node_lost_and_the_other_copy_flipped(chain):
    chain.run_to_a_random_instant(least=2)
    (lost,) = _some_nodes(chain, 1)
    _lose(chain, [lost])
    own = tuple(f"rank-{rank:05d}-" for rank, node in enumerate(chain.nodes) if node == lost)
    for node in set(chain.nodes) - {lost}:
        copies = [file for file in _newest_commit(chain, node) if file.name.startswith(own)]
        _flip_one_of(chain, node, copies)


def second_node_lost_after_the_restart(chain):
    """That is two losses only if it comes before the restarted job's first acknowledged save."""
    chain.run_to_a_random_instant(least=2)
    first, second = _some_nodes(chain, 2)
    _lose(chain, [first])
    _go_on_unless_harmed(chain.resume())
    chain.job.allow()
    chain.job.wait_until(chain.job.saves, chain.random.uniform(0, 0.4))
    _lose(chain, [second])


# Controls: harm that the judge is not told of, and has to find.


def _restart(chain, **choices):
    chain.job.kill()
    _go_on_unless_harmed(chain.resume(**choices))


def all_nodes_wiped_in_secret(chain):
    _restart(chain, durable_every=FOR_EVER)
    chain.run_to_a_random_instant(least=3).kill()
    for node in NODES:
        chain.cluster.wipe(node)


def one_wrong_bit_saved(chain):
    _restart(chain, alters=True)
    chain.run_to_a_random_instant(least=1).kill()


ONE_LOSS = [
    rank_killed,
    killed_again_while_restarting,
    node_lost,
    local_wiped_under_the_job,
    ranks_shuffled,
    world_size_changed,
    frozen_until_its_successor_runs,
    bit_flipped_on_a_node,
    bit_flipped_under_the_job,
    bit_flipped_in_the_root,
    local_full,
    root_stopped,
    closed_and_all_nodes_lost,
    root_recreated,
]
MORE_LOSSES = [
    root_emptied_under_the_job,
    two_nodes_lost,
    node_lost_and_the_other_copy_flipped,
    second_node_lost_after_the_restart,
]
FAULTS = ONE_LOSS + MORE_LOSSES
CONTROLS = {all_nodes_wiped_in_secret: judge.LOST, one_wrong_bit_saved: judge.WRONG}
