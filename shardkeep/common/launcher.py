"""Tells whether torchrun, Slurm or Ray has restarted this job by itself, and which job that was."""

from __future__ import annotations

import os
import secrets
from collections.abc import Collection, Sequence
from typing import NamedTuple

import xxhash

_PROCESS = f"process {secrets.token_hex(8)}"
_MOST_IDS = 16


class Launch(NamedTuple):
    ids: Sequence[str]
    """They name this process, and then the launchers above it."""
    restart_of: Sequence[str]
    """An earlier job that has recorded one of these ids is one that this job restarts."""

    def with_id(self, name: str) -> Launch:
        """For a launcher whose id two jobs share only if one is a restart of the other."""
        return Launch((*self.ids, name), (*self.restart_of, name))


def this_launch() -> Launch:
    env, launch = os.environ, Launch((f"{_PROCESS} {os.getpid()}",), ())
    # torchrun's agent keeps its log directory when it restarts its workers, also when a node joins
    # and it counts no restart. The file is <directory>/attempt_<n>/<rank>/error.json.
    counted = {f"slurm {env.get('SLURM_JOB_ID', '')}": env.get("SLURM_RESTART_COUNT")}
    if agent := env.get("TORCHELASTIC_ERROR_FILE", "").rpartition("/attempt_")[0]:
        launch = launch.with_id(xxhash.xxh3_64_hexdigest(os.fsencode(agent)))
    else:
        run = env.get("TORCHELASTIC_RUN_ID", "")
        counted[f"torchrun {run}"] = env.get("TORCHELASTIC_RESTART_COUNT")
    # Several jobs may be started under one of these ids, so only a count shows a restart.
    restarted = (name for name, count in counted.items() if count not in (None, "", "0"))
    return Launch((*launch.ids, *counted), (*launch.restart_of, *restarted))


def ids_of(launches: Sequence[Launch]) -> tuple[str, ...]:
    """What a job records: rank 0's process, and enough of the launchers that one will survive."""
    launchers = dict.fromkeys(name for launch in launches for name in launch.ids[1:])
    return (launches[0].ids[0], *launchers)[:_MOST_IDS]


def is_restart(launches: Sequence[Launch], earlier_ids: Collection[str]) -> bool:
    """Whether ranks with these launches restart the job that recorded those ids."""
    is_same_process = launches[0].ids[0] in earlier_ids
    restart_of = {name for launch in launches for name in launch.restart_of}
    return not is_same_process and not restart_of.isdisjoint(earlier_ids)
