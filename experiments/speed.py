"""Times fedpersonal beside stock Flower, pfl-research and a plain loop. See docs/performance.md.

The last line printed is JSON: median seconds a round, by workload and contender.
"""

import argparse
import json
import sys
from importlib.util import find_spec
from statistics import fmean, median

from benchmark.measuring import measure
from benchmark.workloads import Workload

OURS = ["fedpersonal", "fedpersonal-inline"]
PRIVATE = ["private", "private-inline"]
PFL = ["pfl-one-process", "pfl-process-per-core"]
CONTENDERS = {
    "small": [*OURS, *PRIVATE, "fedpersonal-flwr", "flower", *PFL, "loop"],
    "conv": [*OURS, "fedpersonal-flwr", "flower", *PFL, "loop", "loop-channels-last"],
    "maml-conv": ["fedpersonal", "loop", "loop-channels-last"],
    "maml-lstm": [*OURS, "loop"],
    "real-nodes": ["warm-nodes", "stock-supernodes"],
    "500-users": ["fedpersonal"],
    "50000-users": ["fedpersonal"],
}
# Contenders shuffle in their own ways, so their falls in test loss may differ by this share.
ALIKE_WITHIN = 0.2
ROW = "{:<12} {:<21} {:>9} {:>9} {:>9} {:>8} {:>10}"


def time_workload(name: str, contenders: list[str]) -> tuple[dict[str, float], bool]:
    """The medians, and whether all contenders learned, and alike."""
    work, medians, falls = Workload(name), {}, []
    for contender in contenders:
        found = measure(contender, name)
        medians[contender] = round(median(found.rounds), 5)
        fall = work.test_loss() - work.test_loss(found.weights)
        falls += [fall] * (contender not in PRIVATE)  # noise makes those learn less
        times = (f"{seconds:.4f}" for seconds in (medians[contender], fmean(found.rounds)))
        costs = f"{found.start_up:.1f}", f"{found.peak_bytes / 1e9:.2f}"
        print(ROW.format(name, contender, *times, *costs, f"{fall:.4f}"), flush=True)
    if timed := [medians[contender] for contender in PFL if contender in medians]:
        medians["pfl"] = min(timed)
    usual = median(falls or [fall])
    return medians, usual > 0 and all(abs(fall - usual) <= ALIKE_WITHIN * usual for fall in falls)


def main() -> None:
    everyone = list(dict.fromkeys(name for names in CONTENDERS.values() for name in names))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--contenders", nargs="+", choices=everyone, default=everyone)
    asked = parser.parse_args()
    plan = {w: [c for c in CONTENDERS[w] if c in asked.contenders] for w in asked.workloads}
    if any(set(PFL) & set(names) for names in plan.values()) and not find_spec("pfl"):
        parser.error("pfl-research is missing: pip install -e '.[speed]', or use --contenders")

    print(ROW.format("", "", "median s", "mean s", "start s", "peak GB", "loss fall"))
    results = {name: time_workload(name, names) for name, names in plan.items() if names}
    print(json.dumps({name: medians for name, (medians, _) in results.items()}))
    if unlike := [name for name, (_, alike) in results.items() if not alike]:
        sys.exit(f"The contenders did not learn alike on {', '.join(unlike)}")


if __name__ == "__main__":
    main()
