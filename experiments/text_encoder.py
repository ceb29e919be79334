"""`fit` on ConvAbuse with and without an encoder, on all rows and on 200 labelled ones.

With all rows, the scores are on the fit's own test rows. With 200, they are on all rows of the
conversations that the fit did not get, which are far more than its 40 test rows.
"""

import argparse
import io
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd
from comparison.catalog import convabuse
from sklearn.metrics import log_loss, roc_auc_score

import fedpersonal

USER, LABEL, GROUP = "annotator_id", "abusive", "conv_id"
FEW_ROWS = 200


def scores(rows: pd.DataFrame, few: bool, encoder: str | None, seed: int) -> dict[str, float]:
    given, started = rows.sample(FEW_ROWS, random_state=seed) if few else rows, time.process_time()
    with tempfile.TemporaryDirectory() as out, redirect_stdout(io.StringIO()):
        columns = {"user": USER, "label": LABEL, "group": GROUP}
        fedpersonal.fit(given, **columns, encoder=encoder, out=out, settings={"seeds": seed})
        seconds, splits = time.process_time() - started, pd.read_csv(Path(out, "splits.csv"))
        test = given.iloc[splits["row"][splits["split"] == "test"]]
        test = rows[~rows[GROUP].isin(given[GROUP])] if few else test
        chances = fedpersonal.predict(out, test.drop(columns=LABEL))["probability of 1"]
    users = [own for _, own in test.assign(chance=chances.clip(1e-6, 1 - 1e-6)).groupby(USER)]
    return {
        "AUC": np.mean([roc_auc_score(own[LABEL], own.chance) for own in users]),
        "pooled AUC": roc_auc_score(test[LABEL], chances),
        "log loss": np.mean([log_loss(own[LABEL], own.chance) for own in users]),
        "CPU seconds": seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoder", default="auto")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0], help="with all rows")
    parser.add_argument("--few-seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--drop", nargs="*", default=[], help="columns to leave out")
    arguments = parser.parse_args()
    rows = convabuse().drop(columns=arguments.drop)
    for few, seeds in ((True, arguments.few_seeds), (False, arguments.seeds)):
        for encoder in (None, arguments.encoder) if seeds else ():
            found = pd.DataFrame([scores(rows, few, encoder, seed) for seed in seeds])
            means = ", ".join(f"{name} {value:.3f}" for name, value in found.mean().items())
            by_seed = " ".join(f"{value:.3f}" for value in found["AUC"])
            count = FEW_ROWS if few else len(rows)
            print(f"{count:,} rows, encoder {encoder}: {means}; AUC by seed {by_seed}", flush=True)


if __name__ == "__main__":
    main()
