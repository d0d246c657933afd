"""What each rank of a job holds at each step: a pure function, which uses nothing of Shardkeep."""

import hashlib

import numpy as np

COLUMNS = 64


def rows_for(kibibytes):
    """The rows of each large array. Their number is odd, so that shards differ in size."""
    return kibibytes * 1024 // (2 * 4 * COLUMNS) | 1


def share(rows, rank, size):
    return range(rows * rank // size, rows * (rank + 1) // size)


def values(job, step, rank, size, rows):
    """Step 0 of job 0 is what a rank holds before it resumes."""

    def draw(part, *shape):
        return np.random.default_rng([job, step, part]).random(shape, np.float32)

    mine = share(rows, rank, size)
    return {
        "stamp": (job, step),
        "plain": {"rate": 1 / (step + 3), "name": f"job {job}", "seen": list(range(step % 5))},
        "sharded": draw(0, rows, COLUMNS)[mine.start : mine.stop].copy(),
        "replicated": draw(1, rows, COLUMNS),
        "bias": draw(2, 7),
        "own_noise": draw(3 + rank, 33),
        "own_position": 1000 * step + rank,
    }


def restored(job, step, saved_size, rank, size, rows):
    """What a resume must give. At another world size, a rank's own parts stay as they were."""
    saved = values(job, step, rank, size, rows)
    if size == saved_size:
        return saved
    blank = values(0, 0, rank, size, rows)
    return saved | {name: blank[name] for name in ("own_noise", "own_position")}


def digests(parts):
    def digest(part):
        if isinstance(part, np.ndarray):
            part = (part.dtype.str, part.shape, hashlib.sha256(part).hexdigest())
        return hashlib.sha256(repr(part).encode()).hexdigest()[:16]

    return {name: digest(part) for name, part in parts.items()}
