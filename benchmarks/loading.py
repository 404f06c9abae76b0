"""Times `fed_data.load` on generated tables, each in a fresh process.

    python benchmarks/loading.py

A table has a client id, 20 numeric columns with 1% of the cells missing, two text columns and a
label. Seconds cover parsing, splitting, federated standardization and encoding, and not imports;
peak memory is that of the whole process, imports included.
"""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

ROWS_PER_CLIENT = 100


def lines(count: int) -> tuple[str, list[str]]:
    """Returns a header and distinct rows, with no client column."""
    rng = np.random.default_rng(0)
    numbers = pd.DataFrame(rng.normal(100, 15, (count, 20)).round(4)).add_prefix("x")
    table = numbers.mask(rng.random(numbers.shape) < 0.01).assign(
        region=rng.choice(["north", "east", "south", "west"], count),
        plan=rng.choice(["free", "basic", "full"], count),
        label=rng.choice(["no", "yes"], count),
    )
    header, *rows = table.to_csv(index=False).splitlines(keepends=True)
    return header, rows


def measure(path: Path, client_column: str | None) -> str:
    """Returns the cells of a row of the results."""
    import fed_data

    def peak() -> float:
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6

    before, wall, cpu = peak(), time.perf_counter(), time.process_time()
    data = fed_data.load(path, client_column=client_column)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    memory = f"{peak():,.0f} | {peak() - before:,.0f}"
    return f"{len(data.clients):,} | {wall:.1f} | {cpu:.1f} | {memory}"


def report(name: str, path: Path, client_column: str | None) -> None:
    """Prints a row of the results."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(f"| {name} | {pool.submit(measure, path, client_column).result()} |")


def main() -> None:
    header, rows = lines(100_000)
    print("| Source | Clients | Seconds | CPU seconds | Peak MB | MB above imports |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for count in (100_000, 1_000_000):
            path = Path(scratch, f"{count}.csv")
            owners = np.random.default_rng(1).integers(count // ROWS_PER_CLIENT, size=count)
            with path.open("w") as file:
                file.write(f"client,{header}")
                file.writelines(f"c{c},{rows[i % len(rows)]}" for i, c in enumerate(owners))
            report(f"{count:,} rows, {path.stat().st_size / 1e6:.0f} MB", path, "client")
        folder = Path(scratch, "clients")
        folder.mkdir()
        for start in range(0, len(rows), ROWS_PER_CLIENT):
            own = rows[start : start + ROWS_PER_CLIENT]
            Path(folder, f"c{start}.csv").write_text("".join([header, *own]))
        report(f"{len(rows):,} rows, a file for each client", folder, None)


if __name__ == "__main__":
    main()
