"""Rounds between ranks, on every kind of Store."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import pytest
import torch.distributed as dist

import shardkeep
from harness.ranks import Group
from shardkeep.common.deadline import Deadline
from shardkeep.coordinator.comm import channel, heartbeats, store_client
from shardkeep.coordinator.comm.connections import Connections
from shardkeep.coordinator.comm.messages import Round
from shardkeep.coordinator.comm.peer_links import PeerLinks
from shardkeep.shard_io.catalog import JobId
from tests.support import faults
from tests.support.faults import restored, state_of


def joined(group=None, timeout=60):
    return contextlib.closing(channel.join(group, True, Deadline(timeout)))


def agree(link, name, report=lambda: None, decide=lambda reports: None):
    with link.round(Round[Any, Any](name)) as agreeing:
        if reports := agreeing.gather(report()):
            agreeing.broadcast(decide(reports))
    return agreeing.answer


class Point(NamedTuple):
    rank: int
    job: JobId | None


def test_reports_and_answers_arrive_as_their_declared_types():
    def job(rank, group):
        kind = Round[Point, Mapping[str, Sequence[Point]]]("points")
        with joined(group) as link, link.round(kind) as points:
            if reports := points.gather(Point(rank, JobId(1, "a") if rank else None)):
                assert reports[1].job.writer == "a"
                points.broadcast({"all": reports})
        return [(point.rank, point.job and point.job.epoch) for point in points.answer["all"]]

    assert faults.in_threads(2, job) == [[(0, None), (1, 1)]] * 2


def test_each_rank_gets_only_its_own_answer_and_no_key_is_left():
    def job(rank, group):
        with joined(group) as link:
            for _ in range(2):
                with link.round(Round[None, bytes]("own")) as own:
                    if own.gather(None):
                        own.scatter([b"leader", large, b"small", large])
        return own.answer, group.get_group_store()

    def keys_after(job):
        answers, stores = zip(*faults.in_threads(4, job), strict=True)
        return list(answers), stores[0].num_keys()

    def only_joins(rank, group):
        with joined(group):
            return None, group.get_group_store()

    large = bytes(9 << 20)
    assert keys_after(job) == ([b"leader", large, b"small", large], keys_after(only_joins)[1])


def test_subchannels_run_side_by_side_and_cost_no_connection():
    def job(link, requests):
        def count(subchannel):
            return [agree(subchannel, "count", lambda: 1, sum) for _ in range(20)]

        before = requests.count("clone")
        subchannels = [link, *(link.open_subchannel(name, Deadline(60)) for name in "ab")]
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(count, subchannels)), before, requests.count("clone")

    assert counted(3, job)[0] == [([[3] * 20] * 3, 2, 2)] * 3


def test_messages_over_the_stores_limit_travel_both_ways_and_leave_no_key(ranks):
    def job(rank):
        def payload(number):
            return bytes(range(number, number + 200)) * 50_000

        def keys():
            dist.barrier()
            count = dist.group.WORLD.get_group_store().num_keys()
            dist.barrier()
            return count

        with joined():
            pass
        before = keys()
        with joined() as link:
            answer = agree(link, "large", lambda: payload(rank), lambda got: got[1] + got[0])
        return answer == payload(1) + payload(0), keys() - before

    assert ranks.run(2, job) == [(True, 0)] * 2


def test_a_group_on_a_file_store_saves_and_resumes(tmp_path):
    def job(rank):
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        faults.run_job(tmp_path / "run", [1, 2], keep_last=1)
        with joined() as link:
            size = agree(link, "large", lambda: bytes(9 << 20), lambda got: sum(map(len, got)))
        state = faults.blank()
        shardkeep.restore(tmp_path / "run", state)
        return faults.which(state), size

    with Group(2) as group:
        assert group.run(job) == [((1, 2), 18 << 20)] * 2


def test_groups_save_side_by_side_and_an_outsider_is_refused(ranks, tmp_path):
    def job(rank):
        groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
        mine, other = groups[rank % 2], groups[1 - rank % 2]
        root = tmp_path / str(rank % 2)
        refused = faults.outcome(shardkeep.save, {}, root, process_group=other)
        saved = shardkeep.save(state_of(1, rank % 2), root, step=1, process_group=mine)
        return type(refused), saved.world_size

    assert ranks.run(4, job) == [(shardkeep.UsageError, 2)] * 4
    assert [restored(tmp_path / name) for name in "01"] == [(0, 1), (1, 1)]


def test_two_checkpointers_of_one_job_do_not_hear_each_other(ranks, tmp_path):
    def job(rank):
        with (
            shardkeep.Checkpointer(tmp_path / "a") as a,
            shardkeep.Checkpointer(tmp_path / "b") as b,
        ):
            for step in range(5):
                a.save(step, state_of(step, 1))
                b.save(step, state_of(step, 2))

    ranks.run(2, job)
    assert [restored(tmp_path / name) for name in "ab"] == [(1, 4), (2, 4)]


def test_keys_that_a_dead_job_left_in_the_store_mislead_nobody():
    def job(rank, group):
        if rank == 0:
            store = group.get_group_store()
            store.set("shardkeep/hellos", "1:stale\n7:larger\n")
            store.add("shardkeep/hello-count", 2)
        planted.wait()
        abandoned = channel.join(group, True, Deadline(60))
        agree(abandoned, "round", lambda: "old", list)
        with contextlib.closing(abandoned), joined(group) as link:
            return agree(link, "round", lambda: rank, list)

    planted = threading.Barrier(2)
    assert faults.in_threads(2, job) == [(0, 1)] * 2


def test_a_long_wait_warns_of_the_missing_rank_before_the_timeout(monkeypatch):
    class Release(logging.Handler):
        def emit(self, record):
            messages.append(record.getMessage())
            warned.set()

    def job(rank, group):
        with joined(group) as link:
            agree(link, "first")
            if rank == 0:
                monkeypatch.setattr(heartbeats, "WARN_AFTER", 0.1)
            else:
                warned.wait(60)
            return agree(link, "second", lambda: rank, sum)

    messages, warned = [], threading.Event()
    monkeypatch.setattr(logging.getLogger("shardkeep"), "handlers", [Release()])
    assert faults.in_threads(2, job) == [1, 1]
    assert "waiting for rank 1" in messages[0] and "if rank == 0" in messages[0]


def test_damage_on_one_rank_does_not_hide_another_ranks_error():
    def job(rank, group):
        def report():
            raise [shardkeep.CorruptCheckpointError("bits"), shardkeep.StorageError(5, "disk")][
                rank
            ]

        with joined(group) as link:
            return faults.outcome(agree, link, "read", report)

    for error in faults.in_threads(2, job):
        assert type(error) is shardkeep.StorageError and error.errno == 5


@pytest.mark.parametrize("failing", [0, 1])
def test_a_ranks_own_error_is_shown_even_if_the_others_never_hear_of_it(failing):
    def job(rank, group):
        def report():
            if rank == failing:
                raise shardkeep.UnsupportedStateError("a lock")
            failed.wait(60)  # As in a collective that the other rank has skipped.

        with joined(group, timeout=1) as link:
            error = faults.outcome(agree, link, "save", report)
            failed.set()
            return error

    failed = threading.Event()
    error = faults.in_threads(2, job)[failing]
    assert type(error) is shardkeep.RankLostError and "had failed: a lock" in str(error)


def test_many_processes_without_a_group_are_refused_unless_each_acts_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(shardkeep.UsageError, match="init_process_group"):
        shardkeep.Checkpointer(tmp_path)
    assert shardkeep.save(state_of(1), tmp_path, collective=False).world_size == 1


def test_a_rank_that_gives_up_leaves_its_report_for_rank_0_to_fetch(monkeypatch):
    def collect(store, keys):
        if keys:  # Rank 0 has seen the report of rank 1.
            seen.set()
            left.wait(60)
        return real_collect(store, keys)

    def check(monitor, beats, missing, now):
        if seen.is_set() and missing == [0]:
            raise KeyboardInterrupt

    def job(rank, group):
        with joined(group, timeout=5) as link:
            if rank == 0:
                return faults.outcome(agree, link, "count", bytes, lambda got: len(got[1]))
            with pytest.raises(KeyboardInterrupt):
                agree(link, "count", lambda: os.urandom(9000))
        left.set()

    seen, left, real_collect = threading.Event(), threading.Event(), store_client.collect
    monkeypatch.setattr(store_client, "collect", collect)
    monkeypatch.setattr(heartbeats.HeartbeatMonitor, "check", check)
    assert faults.in_threads(2, job) == [9000, None]


class Counting:
    """Stands for a Store, and notes each request under the rank that made it."""

    def __init__(self, store, requests):
        self._store, self._requests = store, requests

    def clone(self):
        self._requests.append("clone")
        return Counting(self._store.clone(), self._requests)

    def __getattr__(self, name):
        def request(*args):
            self._requests.append(name)
            return getattr(self._store, name)(*args)

        if name == "underlying_store":
            raise AttributeError(name)
        return request


def counted(size, job):
    store, requests = dist.HashStore(), [[] for _ in range(size)]

    def run(rank):
        link = channel.Channel(rank, size, Deadline(3600))
        link.connect(Counting(store, requests[rank]))
        with contextlib.closing(link):
            return job(link, requests[rank])

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size))), requests


def test_a_round_takes_three_requests_of_a_rank_and_few_more_of_rank_0(monkeypatch):
    def job(link, requests):
        if link.rank == 0:  # So that it need not poll.
            all_waiting.wait(200)
        before = len(requests)
        return (agree(link, "count", lambda: 1, sum), link.ranks_on_host), len(requests) - before

    def receive(connections, stream, round_, seconds, real=Connections.receive):
        waiting.update([connections.rank] if round_ == 2 else [])
        if len(waiting) == 149:
            all_waiting.set()
        return real(connections, stream, round_, seconds)

    waiting, all_waiting = set(), threading.Event()
    monkeypatch.setattr(Connections, "receive", receive)
    monkeypatch.setattr(heartbeats, "USUAL_INTERVAL", 3600)

    results, asked = zip(*counted(150, job)[0], strict=True)
    assert results == ((150, 150),) * 150 and asked[0] < 20 and max(asked[1:]) == 3


@pytest.mark.parametrize("fault", [None, "no link", "spoiled", "dies"])
def test_a_large_answer_spreads_between_ranks_and_the_store_is_the_fallback(
    monkeypatch, caplog, fault
):
    def fetch(store, key):
        fetched.append(key)
        return real_fetch(store, key)

    def connect(links, peers):
        real_connect(links, peers)
        all_connected.wait()

    def receive(links, peer, buffer, tag):
        if fault == "dies" and links._channel.rank == 2:
            raise SystemExit
        has_come = real_receive(links, peer, buffer, tag)
        buffer[7] ^= fault == "spoiled" and links._channel.rank == 2
        return has_come

    def job(rank, group):
        with joined(group, timeout=600) as link, contextlib.ExitStack() as stack:
            stack.callback(all_done.wait)  # Closing a link may drop what is on its way.
            stack.enter_context(contextlib.suppress(SystemExit))
            return all(agree(link, "large", decide=lambda _: large) == large for _ in range(count))

    large, fetched, count = os.urandom(1 << 20), [], 1 if fault == "dies" else 2
    all_connected, all_done = (threading.Barrier(size, timeout=200) for size in (7, 8))
    real_fetch, real_connect = store_client.fetch, PeerLinks.connect
    real_receive = PeerLinks.receive
    monkeypatch.setattr(PeerLinks, "connect", connect)
    monkeypatch.setattr(store_client, "fetch", fetch)
    monkeypatch.setattr(PeerLinks, "receive", receive)
    if fault == "no link":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-interface")
    assert faults.in_threads(8, job) == [True, True, None if fault == "dies" else True, *[True] * 5]
    assert len(fetched) == {None: 2, "no link": 14, "spoiled": 4, "dies": 3}[fault]
    assert caplog.text.count("Large records go by the Store") <= 7


def test_a_store_may_carry_out_the_start_of_a_long_request_twice(monkeypatch):
    """A TCPStore sets each key as it parses it, and starts over when more of the request comes."""

    def multi_set(self, keys, values):
        self._store.multi_set(keys[:-1], values[:-1]) if keys[1:] else None
        time.sleep(0.1)
        self._store.multi_set(keys, values)

    def job(link, _):
        link.deadline.timeout = 10
        counts = [agree(link, "count", lambda: 1, sum) for _ in range(4)]
        return counts, agree(
            link, "keys", decide=lambda _: link.endpoint.client.call(number_of_keys)
        )

    def number_of_keys(store):
        return store.num_keys()

    with_whole_requests = counted(4, job)[0][0][1]
    monkeypatch.setattr(Counting, "multi_set", multi_set, raising=False)
    (counts, keys), *_ = counted(4, job)[0]
    assert counts == [4] * 4 and keys <= with_whole_requests + 1  # That of rank 0's heartbeat.


def test_a_waiting_rank_asks_about_once_a_second():
    def job(link, requests):
        before, began = len(requests), time.monotonic()
        agree(link, "slow", decide=lambda _: time.sleep(3))
        return len(requests) - before, time.monotonic() - began

    (_, (asked, seconds)), _ = counted(2, job)
    assert asked <= 12 + 1.2 * seconds  # Twelve cover the round's own, and this rank's heartbeats.


def test_hosts_learn_how_many_ranks_they_have(monkeypatch):
    def job(rank, group):
        hosts.name, hosts.machine = "aabbc"[rank], "xxxxy"[rank]
        with joined(group) as link:
            return link.ranks_on_host, link.ranks_on_machine, link.name([0, 4])

    hosts = threading.local()
    monkeypatch.setattr(channel.socket, "gethostname", lambda: hosts.name)
    monkeypatch.setattr(channel, "machine", lambda: hosts.machine)
    counts, on_machine, names = zip(*faults.in_threads(5, job), strict=True)
    assert on_machine == (4, 4, 4, 4, 1)
    assert counts == (2, 2, 2, 2, 1) and names[0] == "ranks 0 (on a), 4 (on c)"


def test_a_store_that_cannot_be_cloned_is_refused_for_that_reason(tmp_path):
    class Etcd(dist.Store):
        pass

    store = Etcd()
    group = dist.ProcessGroup(dist.PrefixStore("job", store), 0, 2)
    with pytest.raises(shardkeep.UsageError, match=r"no `clone`.*c10d"):
        shardkeep.Checkpointer(tmp_path, process_group=group)
