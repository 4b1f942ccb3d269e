"""How often the report's 95% intervals hold the truth, on synthetic scores."""

import argparse
from dataclasses import replace
from functools import cache

import numpy as np
from scipy.special import expit, logit

from oncofed_client.privacy.budget import Budget
from oncofed_common.evidence import estimates
from oncofed_common.evidence.scores import Scores, exact_auc
from oncofed_common.messages import Noised
from oncofed_common.metrics import Histogram
from oncofed_common.tasks import resolve_settings
from oncofed_server.validation import Bins

PREVALENCE, GAP, SITES = 0.4, 1.8, 5  # the gap gives an AUC of 0.90


def patients(random, count, most_images, overconfidence=1):
    """A patient's images share their label and half of their scores' variance."""
    owners = np.repeat(np.arange(count), random.integers(1, most_images + 1, count))
    labels = (random.random(count) < PREVALENCE)[owners]
    spread = (random.normal(size=count)[owners] + random.normal(size=len(owners))) / 2**0.5
    balanced = overconfidence * GAP * (GAP * (labels - 0.5) + spread)
    return Scores.of(labels, expit(balanced + logit(PREVALENCE)), owners, PREVALENCE)


def figures(scores, with_ece):
    positive, called = scores.labels == 1, scores.called
    groups = {"sensitivity": positive, "specificity": ~positive, "ppv": called, "npv": ~called}
    found = {
        name: estimates.share(scores, called == positive, among, "")
        for name, among in (groups | {"accuracy": scores.labels >= 0}).items()
    }
    found["auc"] = estimates.auc(scores)
    return found | ({"ece": estimates.calibration_error(scores)} if with_ece else {})


@cache
def truths(overconfidence=1):
    everyone = patients(np.random.default_rng(0), 400_000, 1, overconfidence)
    return {name: figure.value for name, figure in figures(everyone, overconfidence != 1).items()}


def coverage(count, most_images, draws, with_ece=True, overconfidence=2):
    random, scale = np.random.default_rng(1), overconfidence if with_ece else 1
    found = [figures(patients(random, count, most_images, scale), with_ece) for _ in range(draws)]
    return {
        name: np.mean([own[name].low <= truth <= own[name].high for own in found]).item()
        for name, truth in truths(scale).items()
    }


def released(random, labels, balanced, bins, noise):
    counts = np.histogram2d(labels, balanced, [2, bins], [(0, 2), (0, 1)])[0].ravel()
    values = counts + random.normal(0, noise, 2 * bins)
    return Noised(release="test/final", values=values.tolist(), noise_std=noise)


def noised_aucs(count, draws):
    """The RMS error from each draw's exact AUC, and how often the interval holds the true one."""
    budget, random = Budget(resolve_settings("lung-nodule", None, {})), np.random.default_rng(2)
    share, spread = count / SITES / 2, budget.counts.noise_multiplier
    counts = [Noised(release="test/counts", values=(share, share), noise_std=spread)] * SITES
    bins, noise = Bins.of(counts, counts).test, budget.final("test").noise_multiplier * SITES**0.5
    errors, covered = [], []
    for _ in range(draws):
        scores = patients(random, count, 1)
        scores = replace(
            scores, probabilities=expit(logit(scores.probabilities) - logit(PREVALENCE))
        )
        release = released(random, scores.labels, scores.probabilities, bins, noise)
        auc = estimates.auc(Histogram.pooled([release]).scores())
        errors.append(auc.value - exact_auc(scores.labels, scores.probabilities))
        covered.append(auc.low <= truths()["auc"] <= auc.high)
    return float(np.sqrt(np.mean(np.square(errors)))), float(np.mean(covered))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=2000)
    draws = parser.parse_args().draws
    for count, most_images in ((40, 80), (100, 1), (100, 5), (500, 1), (500, 5)):
        found = coverage(count, most_images, draws)
        shares = ", ".join(f"{name} {share:.1%}" for name, share in found.items())
        print(f"{count} patients with up to {most_images} images: {shares}", flush=True)
    for count in (100, 500, 2000):
        error, covered = noised_aucs(count, 1000)
        print(f"noised AUC of {count} patients: RMS error {error:.4f}, covered {covered:.1%}")


if __name__ == "__main__":
    main()
