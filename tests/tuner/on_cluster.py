"""Tunes on a Ray cluster of its own and kills a worker in mid-job. For network and process namespaces of its own."""

import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path

import torch

from kgen.problems import Problem, make_layer
from kgen.problems.files import Entry
from kgen.tuner.session import tune

ADDRESS = "127.0.0.1:6379"

if [name for _, name in socket.if_nameindex()] != ["lo"] or os.getpid() != 1:
    sys.exit("refusing to start Ray outside namespaces with only loopback")
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
flags = "--head --num-cpus=2 --num-gpus=0 --node-ip-address=127.0.0.1 --port=6379 --object-store-memory=80000000"
flags += f" --include-dashboard=false --disable-usage-stats --temp-dir={sys.argv[1]}"
subprocess.run([sys.executable, "-m", "ray.scripts.scripts", "start", *flags.split()], check=True, stdout=sys.stderr)

killed = []


def kill_one_busy_worker(_):
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if not killed and path.read_bytes().startswith(b"ray::RemoteTuner"):
                killed.append(int(path.parent.name))
                os.kill(killed[0], signal.SIGKILL)
        except OSError:  # it has just ended
            continue


entries = [Entry(Problem(make_layer("avg_pool1d", {"kernel_size": size})), (2, 3, 50)) for size in (2, 3, 4)]
scale = runpy.run_path(str(Path(__file__).parents[2] / "examples/scale.py"))["scale"]
entries.append(scale.entry(torch.empty(99), factor=2.0))
results = tune(entries, ray=ADDRESS, on_progress=kill_one_busy_worker)
print(json.dumps({"killed": len(killed), "outcomes": [result.outcome for result in results]}))
