import pytest

from shardkeep.shard_io.free_memory import free_bytes

V2 = {
    "proc/self/cgroup": "0::/job/step",
    "sys/fs/cgroup/job/step/memory.max": "max",
    "sys/fs/cgroup/job/memory.max": "5000",
    "sys/fs/cgroup/job/memory.current": "4000",
    "sys/fs/cgroup/job/memory.stat": "anon 700\nshmem 200\nfile 3300\nactive_file 3000\n"
    "inactive_file 100\nfile_dirty 30\nfile_writeback 5",
}
V1 = {
    "proc/self/cgroup": "3:cpu:/other\n2:memory:/outside/the/container",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "2000",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 1\ntotal_active_file 900\n"
    "total_dirty 20",
}
ULIMIT = {
    "proc/self/limits": "Max data size  unlimited  unlimited\nMax address space  9000  9999 b",
    "proc/self/status": "Name:\tpython\nVmSize:\t  8 kB\nVmData:\t  4 kB",
}


@pytest.mark.parametrize(
    ("files", "ranks", "expected"),
    [
        ({}, (1, 1), 102400),
        (V2, (1, 1), 4065),
        (V1, (1, 1), 7881),
        (ULIMIT, (1, 1), 808),
        (V2, (5, 5), 813),
        ({}, (1, 8), 12800),  # One container for each rank, without a limit and with one.
        (V2, (1, 8), 4065),
    ],
)
def test_a_rank_gets_its_share_of_the_tightest_limit(tmp_path, files, ranks, expected):
    for name, text in {"proc/meminfo": "MemFree: 1 kB\nMemAvailable: 100 kB", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_bytes(*ranks, tmp_path) == expected
