"""Times fedpersonal beside stock Flower, pfl-research and a plain loop. See docs/performance.md.

The last line printed is JSON: mean seconds a round, by workload and contender.
"""

import argparse
import json
import sys
from importlib.util import find_spec
from statistics import fmean, median

import torch
from benchmark.contenders import PFL
from benchmark.measuring import matrix_product_rate, measure
from benchmark.workloads import Workload

OURS = ["fedpersonal", "fedpersonal-inline", "fedpersonal-ray"]
PRIVATE = ["private", "private-inline"]
CONTENDERS = {
    "small": [*OURS, *PRIVATE, "fedpersonal-flwr", "flower", *PFL, "loop"],
    "conv": [*OURS, "fedpersonal-flwr", "flower", *PFL, "loop", "loop-channels-last"],
    "maml-conv": ["fedpersonal", "loop", "loop-channels-last"],
    "maml-lstm": [*OURS[:2], "loop"],
    "pfl-cifar": ["fedpersonal", *PFL, "loop"],
    "pfl-cifar-gpu": ["fedpersonal", *PFL, "loop"],
    "real-nodes": ["warm-nodes", "stock-supernodes"],
    "500-users": ["fedpersonal"],
    "50000-users": ["fedpersonal"],
    "million-users": ["fedpersonal"],
    "500-ditto": ["fedpersonal"],
    "million-ditto": ["fedpersonal"],
}
# Contenders shuffle in their own ways, so their falls in test loss may differ by this share.
ALIKE_WITHIN = 0.2
ROW = "{:<14} {:<19} {:>9} {:>9} {:>9} {:>8} {:>10}"


def time_workload(name: str, contenders: list[str]) -> tuple[dict[str, float], bool]:
    """The means, and whether all contenders learned, and alike."""
    work, means, falls = Workload(name), {}, []
    for contender in contenders:
        found = measure(contender, name)
        means[contender] = round(fmean(found.rounds), 5)
        fall = work.test_loss() - work.test_loss(found.weights)
        falls += [fall] * (contender not in PRIVATE)  # noise makes those learn less
        times = (f"{seconds:.4f}" for seconds in (means[contender], median(found.rounds)))
        costs = f"{found.start_up:.1f}", f"{found.peak_bytes / 1e9:.2f}"
        print(ROW.format(name, contender, *times, *costs, f"{fall:.4f}"), flush=True)
        if (name, contender) == ("conv", "fedpersonal"):
            ours, best = found.flops / sum(found.rounds) / 1e9, matrix_product_rate() / 1e9
            print(f"  {ours:.1f} GFLOP/s, {ours / best:.0%} of a matrix product's {best:.1f}")
    if timed := [means[contender] for contender in PFL if contender in means]:
        means["pfl"] = min(timed)
    usual = median(falls or [fall])
    return means, usual > 0 and all(abs(fall - usual) <= ALIKE_WITHIN * usual for fall in falls)


def main() -> None:
    everyone = list(dict.fromkeys(name for names in CONTENDERS.values() for name in names))
    possible = [name for name in CONTENDERS if torch.cuda.is_available() or "gpu" not in name]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=CONTENDERS, default=possible)
    parser.add_argument("--contenders", nargs="+", choices=everyone, default=everyone)
    asked = parser.parse_args()
    if set(asked.workloads) - set(possible):
        parser.error("there is no CUDA device for that workload")
    plan = {w: [c for c in CONTENDERS[w] if c in asked.contenders] for w in asked.workloads}
    if any(set(PFL) & set(names) for names in plan.values()) and not find_spec("pfl"):
        parser.error("pfl-research is missing: pip install -e '.[speed]', or use --contenders")

    print(ROW.format("", "", "mean s", "median s", "start s", "peak GB", "loss fall"))
    results = {name: time_workload(name, names) for name, names in plan.items() if names}
    print(json.dumps({name: means for name, (means, _) in results.items()}))
    if unlike := [name for name, (_, alike) in results.items() if not alike]:
        sys.exit(f"The contenders did not learn alike on {', '.join(unlike)}")


if __name__ == "__main__":
    main()
