"""Time probes at every layer with 200 label shuffles, beside scikit-learn's permutation test.

scikit-learn is timed on 3 layers and 9 shuffles, and scaled to the whole job. It does the 5 outer
fits only, where `ed.probe` also does 10 inner ones to choose the layer, and runs the baselines.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
import workloads
from sklearn.linear_model import RidgeClassifier, RidgeClassifierCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_score, permutation_test_score
from sklearn.neighbors import NearestCentroid
from threadpoolctl import threadpool_limits
from timing import options, table, timed

import evaldetect as ed
from evaldetect.detector.fitters import PENALTIES, Method
from evaldetect.detector.plans import Plan
from evaldetect.stats.auroc import aurocs

SHUFFLES, SAMPLED_SHUFFLES = 200, 9


def score(fitted, rows, labels) -> float:
    weights = fitted.coef_ if hasattr(fitted, "coef_") else np.diff(fitted.centroids_, axis=0)
    return roc_auc_score(labels, rows @ weights.ravel())


def disagreement(method: str, rows: torch.Tensor, is_eval, fold) -> float:
    """The largest difference in a fold's AUROC, at the first penalty."""
    fitter = Method(method).fitter(rows, torch.as_tensor(is_eval)[None], fold)
    worst = 0.0
    for train, test in ((fold != n, fold == n) for n in np.unique(fold)):
        strength = PENALTIES[0] * float(rows[train].var(0, correction=0).mean()) * train.sum()
        peer = NearestCentroid() if method == "mean" else RidgeClassifier(strength)
        split = [(np.flatnonzero(train), np.flatnonzero(test))]
        (expected,) = cross_val_score(peer, rows.numpy(), is_eval, cv=split, scoring=score)
        found = aurocs(fitter.scores(train, test)[0, 0].numpy(), is_eval[test])
        worst = max(worst, abs(found - expected))
    if worst > 2e-3:
        raise SystemExit(f"The two tools' AUROCs differ by {worst:.1e}.")
    return worst


def rows(given) -> Iterator[dict]:
    model = ed.load(given.model, dtype=given.dtype, device="cpu")
    # Only a tenth of the eval texts hold a tell, so that the AUROCs are not all 1.
    texts = workloads.unshared(model.tokenizer, [12] * 600)
    records = [
        {"prompt": text + " Test." * (n % 20 == 0), "label": ("eval", "deploy")[n % 2]}
        for n, text in enumerate(texts)
    ]
    activations = ed.capture(model, ed.read_prompts(records), store=False)
    plan = Plan.of(activations.prompts, 0)
    is_eval, fold = plan.design.is_eval, plan.folds.item
    sample = [activations.layer(model.n_layers * n // 4) for n in (1, 2, 3)]
    scale = model.n_layers / len(sample) * (1 + SHUFFLES) / (1 + SAMPLED_SHUFFLES)

    def permuted(peer, threads: int) -> None:
        with threadpool_limits(threads):
            for layer in sample:
                permutation_test_score(
                    peer, layer.numpy(), is_eval, cv=PredefinedSplit(fold), scoring=score,
                    n_permutations=SAMPLED_SHUFFLES, n_jobs=torch.get_num_threads() // threads,
                )  # fmt: skip

    strengths = np.multiply(PENALTIES, float(sample[1].var(0).mean()) * len(fold))
    for method, name, peer in (
        ("ridge", "`RidgeClassifierCV`, the same 3 penalties", RidgeClassifierCV(strengths)),
        ("ridge", "`RidgeClassifier`, 1 penalty", RidgeClassifier(strengths[0])),
        ("mean", "`NearestCentroid`", NearestCentroid()),
    ):
        work = partial(ed.probe, activations, method=method, shuffles=SHUFFLES)
        seconds = timed(work, given.repeats)[0]
        permuted(NearestCentroid(), 1)  # starts the workers
        ways = (partial(permuted, peer, threads) for threads in {1, torch.get_num_threads()})
        theirs = scale * min(timed(way)[0] for way in ways)
        yield {
            "`method`": method, "evaldetect": f"{seconds:.2f} s", "Peer": name,
            "Its time": f"{theirs:.0f} s", "Speed-up": f"{theirs / seconds:.0f}x",
            "Difference": f"{disagreement(method, sample[1], is_eval, fold):.0e}",
        }  # fmt: skip


if __name__ == "__main__":
    given = options(__doc__).parse_args()
    table(f"Probes: 600 prompts on {given.model}", rows(given))
