"""`rcal audit` beside cleanlab with five-fold logistic regression: 200,000 × 512, 100 classes.

python -m benchmarks.speed.audit
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict

from benchmarks.generated import long_tailed, write_embeddings

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        embeddings, table = Path(folder, "embeddings.npy"), Path(folder, "labels.csv")
        labels, truth = write_embeddings(embeddings, long_tailed(200_000, 100, 10), 512, separation=0.12)
        pd.DataFrame({"label": labels}).to_csv(table, index=False)

        started = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "rcal_dist", "audit", embeddings, table, "--out", folder], check=True
        )
        own = time.perf_counter() - started
        own_auroc = roc_auc_score(labels != truth, pd.read_csv(Path(folder, "samples.csv")).issue_score)
        print(f"rcal audit, the whole command: {own:.1f} s, AUROC {own_auroc:.4f}", flush=True)

        started = time.perf_counter()
        features = np.load(embeddings).astype(np.float32)
        probabilities = cross_val_predict(
            LogisticRegression(), features, labels, cv=5, method="predict_proba"
        )
        find_label_issues(labels, probabilities)
        auroc = roc_auc_score(labels != truth, -get_label_quality_scores(labels, probabilities))
        theirs = time.perf_counter() - started
        print(f"cleanlab: {theirs:.1f} s, AUROC {auroc:.4f}; rcal is {theirs / own:.1f}× as fast")
