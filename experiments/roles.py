"""Each role's perplexity in a run of shakespeare-lora.yaml, and the bytes that a round sends.

python experiments/roles.py RUN_FOLDER > experiments/results/shakespeare-lora.md
"""

import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from fedpersonal import load_model

LABELS = ["stock", "alone", "shared", "personal"]


def line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def main(folder: Path) -> None:
    scores = pd.read_csv(folder / "users.csv").query("metric == 'perplexity'")
    table = scores.pivot(index="user", columns="method", values="value")[LABELS]
    print("# shakespeare-lora\n\n```sh")
    print("fedpersonal run experiments/shakespeare-lora.yaml --out runs/lora")
    print("python experiments/roles.py runs/lora\n```\n\n**Perplexity on test tokens**\n")
    print(line(["Role", *LABELS]), line(["---", *["---:"] * len(LABELS)]), sep="\n")
    for role, row in [*table.iterrows(), ("**Mean**", table.mean())]:
        print(line([str(role).title().replace("'S", "'s"), *(f"{value:.1f}" for value in row)]))
    print()
    for worse, better in [*pairwise(LABELS), ("alone", "personal")]:
        gains = np.log(table[worse] / table[better])
        print(
            f"- `{better}` beats `{worse}` for {(gains > 0).sum()} of {len(gains)} roles, and is "
            f"worse for {(gains < 0).sum()}. The mean gain is {gains.mean():.3f} nats a token, "
            f"with a standard error of {gains.sem():.3f}."
        )
    shared = load_model(folder, method="shared")
    own = [load_model(folder, role, method="personal").state_dict() for role in table.index]
    kept = sum(not all(map(torch.equal, o.values(), shared.state_dict().values())) for o in own)
    print(f"- Validation gave {kept} roles an adapter of their own.")
    rounds = pd.read_json(folder / "history.jsonl", lines=True).query("method == 'shared'")
    size = sum(weight.nbytes for weight in shared.base.parameters())
    down, up = (rounds[key].sum() / rounds["users"].sum() for key in ("bytes_down", "bytes_up"))
    print(
        f"- In a round a user receives {down:,.0f} bytes and sends {up:,.0f}. The model has "
        f"{size:,}, so that is {down / size:.2%} and {up / size:.2%} of it."
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
