"""Writes made-up shell histories of whole command lines, in which habits drift.

Each user works on one project at a time, mostly in routines such as edit, test and commit. Every
few hundred lines a new project, with files and branches of its own, takes over.
"""

import argparse
import random
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

ROUTINES = [
    ["vim {file}", "make test"],
    ["vim {file}", "python {file}"],
    ["git status", "git diff {file}", "git add {file}", "git commit -m 'fix {once}'", "git push"],
    ["cd ~/{project}", "ls", "git pull"],
    ["git checkout {project}-work", "git rebase main"],
    ["ssh {host}", "ls"],
    ["docker build -t {project} .", "docker run {project}", "docker ps"],
    ["grep -r {once} ."],
    ["kill {once}"],
    ["ls"],
]
NEW_PROJECT, NEW_FILE, INTERRUPTED = 0.01, 0.1, 0.15


def history(seed: int) -> Iterator[str]:
    chance, numbers = random.Random(seed), count(1000 * seed)
    habits = [chance.gammavariate(1, 1) for _ in ROUTINES]
    project, file, host = f"app{seed}", "main.py", f"host{chance.randrange(5)}"
    while True:
        if chance.random() < NEW_PROJECT:
            project = f"app{seed}-{next(numbers)}"
            habits = [(own + chance.gammavariate(1, 1)) / 2 for own in habits]
        if chance.random() < NEW_FILE:
            file = f"{project}/part{chance.randrange(6)}.py"
        for line in chance.choices(ROUTINES, habits)[0]:
            yield line.format(file=file, project=project, host=host, once=chance.randrange(10**6))
            if chance.random() < INTERRUPTED:
                break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--users", type=int, default=12)
    parser.add_argument("--lines", type=int, default=5000)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    for user in range(given.users):
        lines = islice(history(user), given.lines)
        (given.folder / f"user{user}").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
