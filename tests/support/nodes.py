"""Jobs with a fast tier, whose ranks are threads, with folders for nodes and a mock root."""

import contextlib
import errno
import shutil
import time
import warnings

import torch

import shardkeep
from tests.support import faults

ROWS = 12


class Crash(Exception):
    """Ends a job as an error in training would."""


def crash(checkpointer):
    """End a job as the loss of a rank would, once what is in flight has ended: with no flush."""
    with contextlib.suppress(Crash), checkpointer:
        checkpointer._join()
        checkpointer._session.channel.broken = shardkeep.RankLostError("A rank was killed.")
        raise Crash


def whole(step, job=1, columns=500):
    return torch.arange(ROWS * columns, dtype=torch.int32).view(ROWS, -1) * 7 + 101 * step + job


def share_of(step, rank, size, job=1, columns=500):
    """A rank's state: its rows of `whole`, a replica, and a stamp."""
    full, first = whole(step, job, columns), ROWS // size * rank
    rows = shardkeep.Sharded(full[first : first + ROWS // size].clone(), full.shape, (first, 0))
    return {"rows": rows, "replica": full[0] + 1, "stamp": (job, step)}


def train(checkpointer):
    for step in (1, 2, 3):
        checkpointer.save(step, {"w": torch.tensor(step)}, durable=False).result()


def kinds(results):
    return {type(result) for result in results}


def refusing_puts(part="", number=errno.EACCES):
    """For `Site.through`: every put to a path that has `part` fails."""
    return faults.failing(lambda verb, path: verb == "put" and part in path, number)


def until(is_true):
    give_up = time.monotonic() + 60
    while not is_true():
        assert time.monotonic() < give_up
        time.sleep(0.01)


class Rank:
    def __init__(self, checkpointer, group, job, columns):
        self.checkpointer, self.group, self.rank = checkpointer, group, group.rank()
        self._size, self._job, self._columns = group.size(), job, columns

    def save(self, step, durable=False, **options):
        state = share_of(step, self.rank, self._size, self._job, self._columns)
        return self.checkpointer.save(step, state, durable=durable, **options)

    def resume(self, **options):
        """The `(job, step)` that was restored, all of it exactly; or None."""
        state = share_of(0, self.rank, self._size, 0, self._columns)
        if (checkpoint := self.checkpointer.resume(state, **options)) is None:
            return None
        job, step = state["stamp"]
        expected = share_of(step, self.rank, self._size, job, self._columns)
        assert torch.equal(state["rows"].local, expected["rows"].local)
        assert torch.equal(state["replica"], expected["replica"]) and step == checkpoint.step
        return job, step


class Site:
    """`nodes` has a letter for each rank: "aabb" is four ranks on two nodes."""

    def __init__(self, folder):
        self.folder, self.objects, self.columns = folder, {}, 500
        self.through = lambda verb, path, act: act()
        self.store = faults.Objects(self.objects, lambda *request: self.through(*request))
        self.warnings = []
        self._jobs = 0

    @contextlib.contextmanager
    def listening(self):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                yield
            finally:
                ours = (it for it in caught if it.category is shardkeep.CheckpointWarning)
                self.warnings = list(dict.fromkeys(str(it.message) for it in ours))

    def start(self, nodes, body, *, crashes=False, **options):
        """What `body(Rank)` returns on each rank, or the error of ours that ends its job."""
        self._jobs += 1
        number = self._jobs

        def run(rank, group):
            settings = {"local": self.folder / nodes[rank], "timeout": 20} | options
            settings.setdefault("filesystem", self.store)
            with shardkeep.Checkpointer("run", process_group=group, **settings) as checkpointer:
                result = body(Rank(checkpointer, group, number, self.columns))
                if crashes:
                    crash(checkpointer)
                return result

        return faults.in_threads(len(nodes), lambda *given: faults.outcome(run, *given))

    def job(self, nodes, body, **options):
        """`start`, with the job's warnings left in `warnings`."""
        with self.listening():
            return self.start(nodes, body, **options)

    def crash_after(self, nodes, steps, *, durable=(), **options):
        """A job that resumes, saves each step until it is acknowledged, and then fails."""

        def body(me):
            me.resume()
            for step in steps:
                me.save(step, step in durable).result()
                me.checkpointer.wait()

        assert self.job(nodes, body, crashes=True, **options) == [None] * len(nodes)

    def resumed(self, nodes, **options):
        """What a job would resume. It changes nothing."""
        results = self.job(nodes, lambda me: me.resume(**options), crashes=True)
        assert len(set(map(str, results))) == 1, results
        return results[0]

    def in_root(self):
        """The `(job, step)` of each checkpoint in the root, each checked against the whole."""
        store, found = faults.Objects(self.objects), []
        for checkpoint in shardkeep.checkpoints("run", filesystem=store, all=True):
            name = checkpoint.path.rpartition("/")[2]
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".* is abandoned")
                loaded = shardkeep.load(f"run/{name}", filesystem=store)
            job, step = loaded["stamp"]
            assert torch.equal(loaded["rows"], whole(step, job, self.columns))
            found.append((job, step))
        return found

    def files(self, node, pattern="*"):
        return sorted((self.folder / node).glob(f"*/*/step-*/{pattern}"))

    def steps_on(self, node, pattern="commit.msgpack"):
        return sorted({int(it.parent.name.split("-")[1]) for it in self.files(node, pattern)})

    def wipe(self, *nodes):
        for node in nodes:
            shutil.rmtree(self.folder / node)

    def gate(self, verb, part):
        """Hold up every request of that verb whose path has `part`, until the gate is opened."""
        gate = faults.Gate(None)

        def through(its_verb, path, act):
            if verb in (its_verb, None) and part in path:
                gate.reached.set()
                gate.opened.wait(120)
            return act()

        self.through = through
        return gate
