"""Kill a job in the middle of a save, resume it at another size, and export the result."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

EXAMPLES = Path(__file__).parent
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": LOOPBACK} | dict(os.environ)


def heading(text):
    print(f"\n== {text}", flush=True)


def python(*arguments):
    return [sys.executable, *map(str, arguments)]


def run(command):
    subprocess.run(command, env=ENVIRONMENT, check=True)


def train(root, ranks, steps):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    script = [EXAMPLES / "train_gpt.py", root, "--steps", steps, "--save-every", 50]
    return python(*torchrun, f"--nproc-per-node={ranks}", *script)


def unfinished(root):
    return [path for path in root.glob("step-*") if not (path / "commit.msgpack").exists()]


def kill_in_a_save(job, root, after_step):
    """Freeze the job when a save has begun. If that has still not committed, kill it there."""
    while job.poll() is None:
        if any(int(path.name.split("-")[1]) > after_step for path in unfinished(root)):
            everyone = [*psutil.Process(job.pid).children(recursive=True), psutil.Process(job.pid)]
            for process in everyone:
                process.suspend()
            time.sleep(0.2)
            caught = unfinished(root)
            for process in everyone:
                process.kill() if caught else process.resume()
            if caught:
                job.wait()
                return caught[0]
        time.sleep(0.0005)
    sys.exit("The job ended before it could be killed in a save.")


def main(folder):
    root, exported = folder / "run", folder / "gpt.pt"
    heading("Train on 2 ranks, and SIGKILL them in the middle of a save")
    with subprocess.Popen(train(root, 2, 5000), env=ENVIRONMENT) as job:
        print(f"Killed while writing {kill_in_a_save(job, root, after_step=300).name}", flush=True)
    run(python("-m", "shardkeep", "ls", root))

    heading("Resume on 3 ranks")
    newest = max(int(path.parent.name.split("-")[1]) for path in root.glob("*/commit.msgpack"))
    run(train(root, 3, newest + 150))

    heading("List and verify")
    run(python("-m", "shardkeep", "ls", root))
    run(python("-m", "shardkeep", "verify", root))

    heading("Export, and generate text with torch alone")
    run(python("-m", "shardkeep", "export", root, exported))
    run(python(EXAMPLES / "generate.py", exported, "The return statement"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="shardkeep-demo-") as scratch:
        main(Path(scratch))
