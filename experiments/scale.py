"""Time and peak memory of `fedpersonal fit` on made-up tables of growing size."""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROWS_PER_USER, NUMBERS = 200, 10


def write_table(path: Path, users: int) -> None:
    """Ten numbers with gaps, two texts, and three classes by a rule that differs between users."""
    random = np.random.default_rng(0)
    common = random.normal(size=(NUMBERS, 3))
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["user", *(f"x{n}" for n in range(NUMBERS)), "city", "device", "label"])
        for user in range(users):
            inputs = random.normal(size=(random.integers(20, 2 * ROWS_PER_USER - 19), NUMBERS))
            labels = (inputs @ (common + 0.5 * random.normal(size=common.shape))).argmax(1)
            for row, label in zip(inputs.round(4).tolist(), labels, strict=True):
                row[0] = "" if random.random() < 0.05 else row[0]
                texts = f"city {random.integers(12)}", f"device {random.integers(4)}"
                writer.writerow([f"user {user}", *row, *texts, "abc"[label]])


def reading_seconds(table: Path) -> float:
    # Here, so that a fit's peak memory does not count a parent that has torch loaded.
    from fedpersonal.config.own import OwnSettings
    from fedpersonal.datasets.own import load

    started = time.monotonic()
    load(OwnSettings(name="own", path=str(table), user="user", label="label"), 0)
    return time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("users", type=int, nargs="*", default=[500, 5000])
    parser.add_argument("--read", action="store_true", help="time the reading alone")
    arguments = parser.parse_args()
    for users in arguments.users:
        with tempfile.TemporaryDirectory() as folder:
            write_table(table := Path(folder, "table.csv"), users)
            if arguments.read:
                print(f"{users:,} users: read in {reading_seconds(table):.1f} s", flush=True)
                continue
            columns = ["--user", "user", "--label", "label", "--out", Path(folder, "fit")]
            started = time.monotonic()
            fit = subprocess.Popen([sys.executable, "-m", "fedpersonal", "fit", table, *columns])
            _, status, usage = os.wait4(fit.pid, 0)
            if status:
                sys.exit("the fit failed")
            print(
                f"{users:,} users: {time.monotonic() - started:.0f} s, of which "
                f"{usage.ru_utime + usage.ru_stime:.0f} s on the CPU; "
                f"at most {usage.ru_maxrss * 1024 / 1e9:.2f} GB",
                flush=True,
            )


if __name__ == "__main__":
    main()
