"""Times the way from a mixed table to predictions, as whole processes: `python -m benchmarks.tables [ROWS ...]`.

Time and peak memory should grow no faster than the file. It needs Linux or macOS, for the memory.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROWS = 100_000, 1_000_000
COMMANDS = {
    "cv": "cv table.csv --target price --impute --grid l2=log:0.01:100:5 --save-fit fit.npz",
    "predict": "predict fit.npz table.csv --csv predictions.csv",
}
ROOT = Path(__file__).parent.parent


def write_table(path: str, rows: int) -> None:
    """Four columns of numbers, two of text and one of booleans, with gaps in three of them; and the target."""
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(50, 10, (rows, 3)).round(4), columns=["load", "speed", "depth"])
    table["age"] = rng.integers(18, 90, rows)
    table["region"] = rng.choice(["north", "south", "east", "west", "far north"], rows)
    table["maker"] = rng.choice([f"maker {letter}" for letter in "abcdefghijkl"], rows)
    table["member"] = rng.choice(["TRUE", "FALSE"], rows)
    table["price"] = (table["load"] + 5 * (table["region"] == "west") + rng.normal(size=rows)).round(4)
    for name in "speed", "region", "member":
        table[name] = table[name].mask(rng.random(rows) < 0.05)
    table.to_csv(path, index=False)


def process(arguments: list[str], folder: str) -> tuple[float, float, float]:
    """The seconds, CPU seconds and peak memory in MiB of a new Python process, with no compilation cache."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_ENABLE_COMPILATION_CACHE": "false"}
    began = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=folder, env=environment, stdout=subprocess.DEVNULL
    ) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"python {' '.join(arguments)} failed.")
    memory = usage.ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, memory


def main(sizes: list[int]) -> None:
    print(f"{'command':8} {'rows':>10} {'file MiB':>9} {'seconds':>8} {'CPU seconds':>12} {'peak MiB':>9}")
    for rows in sizes:
        with tempfile.TemporaryDirectory() as folder:
            # A child's peak counts its parent's memory, so this process never holds the table.
            process(["-c", f"from benchmarks.tables import write_table; write_table('table.csv', {rows})"], folder)
            size = Path(folder, "table.csv").stat().st_size / 2**20
            for name, line in COMMANDS.items():
                seconds, cpu, memory = process(["-m", "jaxsl", *line.split()], folder)
                print(f"{name:8} {rows:10,} {size:9.1f} {seconds:8.1f} {cpu:12.1f} {memory:9,.0f}", flush=True)


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:]] or list(ROWS))
