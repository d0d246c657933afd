"""Jobs that follow one another on one root. The resume that ends a trial begins the next one."""

import dataclasses
import random
import time

from tests.chaos.nodes import judge
from tests.chaos.nodes.cluster import NODES
from tests.chaos.nodes.jobs import FOR_EVER, Failure, Job, Plan
from tests.chaos.nodes.journal import Journal

JOB_FAILED = "JOB FAILED"
"""A job ended although nothing should have stopped it, or with the wrong error."""


class Chain:
    def __init__(self, cluster, journal_path, rows, timeout):
        cluster.mend()
        cluster.root.recreate()
        for node in NODES:
            cluster.wipe(node)
        self.cluster = cluster
        self.journal = Journal(journal_path)
        self.random = random.Random(0)
        """Each trial puts its own here."""
        self.rows = rows
        self.timeout = timeout
        self.nodes = NODES
        """Where the ranks of the next job run."""
        self._jobs = []

    @property
    def job(self):
        return self._jobs[-1]

    def start(self, **choices):
        plan = Plan(
            self.nodes,
            self.rows,
            self.timeout,
            durable_every=self.random.choice([FOR_EVER, FOR_EVER, 2, 4]),
            max_failures=self.random.choice([0, 0, 3]),
        )
        number = len(self._jobs) + 1
        plan = dataclasses.replace(plan, **choices)
        self._jobs.append(Job(self.cluster, self.journal, number, plan))
        return self.job

    def verdict(self):
        """Wait for the resume of the newest job, and judge it."""
        if not self.job.wait_for_resume():
            self.job.join()
        return judge.verdict(self.journal.events(), self.job.number, self.rows)

    def resume(self, **choices):
        print(f"Before job {len(self._jobs) + 1}:\n{self.cluster.listing()}", flush=True)
        self.start(**choices)
        return self.verdict()

    def run_to_a_random_instant(self, least=0):
        """Let the job save. Unless `least` saves are asked for, the instant may be in its first.

        After a loss it makes at least one, so that the next loss is not a second.
        """
        job, began = self.job, time.monotonic()
        least = max(least, int(bool(judge.losses(self.journal.events(), self.nodes))))
        job.allow(step_seconds=self.random.choice([0, 0, 0.02]))
        saves = max(least, self.random.choice([0, 1, 1, 2, 2, 3, 4, 6]))
        if not job.wait_for_saves(saves):
            raise Failure(JOB_FAILED)
        pace = (time.monotonic() - began) / saves if saves else 0.2
        time.sleep(self.random.uniform(0, 1.5 * pace))
        if job.events("ended"):
            raise Failure(JOB_FAILED)
        return job

    def wipe(self, node):
        self.cluster.wipe(node)
        self.journal.note("damaged", place=node)

    def end(self):
        for job in self._jobs:
            job.kill()
        self.journal.close()
