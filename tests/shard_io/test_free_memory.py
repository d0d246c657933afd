import pytest

from shardkeep.shard_io.free_memory import free_bytes

V2 = {
    "proc/self/cgroup": "0::/job/step",
    "sys/fs/cgroup/job/step/memory.max": "max",
    "sys/fs/cgroup/job/memory.max": "5000",
    "sys/fs/cgroup/job/memory.current": "4000",
    "sys/fs/cgroup/job/memory.stat": "anon 3700\ninactive_file 300",
}
V1 = {
    "proc/self/cgroup": "3:cpu:/other\n2:memory:/outside/the/container",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "2000",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 1",
}
ULIMIT = {
    "proc/self/limits": "Max data size  unlimited  unlimited\nMax address space  9000  9999 b",
    "proc/self/status": "Name:\tpython\nVmSize:\t  8 kB\nVmData:\t  4 kB",
}


@pytest.mark.parametrize(
    ("files", "expected"), [({}, 102400), (V2, 1300), (V1, 7001), (ULIMIT, 808)]
)
def test_the_tightest_limit_counts(tmp_path, files, expected):
    for name, text in {"proc/meminfo": "MemFree: 1 kB\nMemAvailable: 100 kB", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_bytes(tmp_path) == expected
