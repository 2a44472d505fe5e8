"""Long runs of the command line: start-up time, memory against replicates, and resuming after SIGKILL.

Run `python -m benchmarks.endurance`. It takes a few minutes, and exits 1 if a resumed run's result differs.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import jaxsl as sl

MAIN_JOB = "bias-variance --problem sine --n-train 100 --model linear --grid degree=0..9 --json --replicates"


def start(replicates: int, *flags: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "jaxsl", *MAIN_JOB.split(), str(replicates), *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


def start_up() -> None:
    for label, code in {"import jax": "import jax", "import jaxsl and use it": "import jaxsl; jaxsl.fit"}.items():
        times = []
        for _ in range(7):
            began = time.perf_counter()
            subprocess.run([sys.executable, "-c", code], check=True)
            times.append(time.perf_counter() - began)
        print(f"{label}: {min(times):.2f} s")


def memory() -> None:
    start(10**5).communicate()  # fills the compilation cache, so that all three runs start alike
    for replicates in 10**5, 10**6, 10**7:
        began, process = time.perf_counter(), start(replicates)
        peak = os.wait4(process.pid, 0)[2].ru_maxrss / 1024
        print(f"{replicates:>10,} replicates: {time.perf_counter() - began:.1f} s, peak {peak:,.0f} MiB")


def kills(path: Path, count: int = 20) -> bool:
    moments, saved = random.Random(0), [0]
    for _ in range(count):
        process = start(10**9, "--checkpoint", str(path))
        time.sleep(moments.uniform(1, 10))
        process.kill()
        process.communicate()
        saved.append(sl.load(path).replicates if path.exists() else 0)
    total = saved[-1] + 100_000
    began = time.perf_counter()
    resumed = json.loads(start(total, "--checkpoint", str(path)).communicate()[0])
    middle = time.perf_counter()
    whole = json.loads(start(total).communicate()[0])
    gap = max(np.abs(np.divide(resumed[term], whole[term]) - 1).max() for term in ("variance", "error", "train_error"))
    print(
        f"{count} kills, {len(set(saved)) - 1} of them after new progress was saved: {total:,} replicates differ from "
        f"an unbroken run by {gap:.0e}; the last leg took {middle - began:.0f} s, the unbroken run "
        f"{time.perf_counter() - middle:.0f} s"
    )
    return saved == sorted(saved) and gap < 1e-9


if __name__ == "__main__":
    start_up()
    memory()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if kills(Path(folder) / "run.npz") else 1)
