"""Membership inference: telling training patients from test patients by the model's loss.

The plain attack thresholds the loss (Yeom et al. 2018). The calibrated one first subtracts what
reference models that never saw the patient make of them (Watson et al. 2022).
"""

from collections.abc import Callable, Sequence

import numpy as np

from oncofed.audit.target import Target
from oncofed.comparison.federation import federate
from oncofed_client.cohort import Images, Patient
from oncofed_client.training.alone import train_alone
from oncofed_client.training.network import Network
from oncofed_common.arrays import Doubles
from oncofed_common.documents import Record
from oncofed_common.evidence import estimates
from oncofed_common.evidence.intervals import Figure, Interval, NotEstimable
from oncofed_common.evidence.scores import Flags, Scores

MAX_A_SIDE = 2_500
CONTROL_ACCURACY = 0.7
FALSE_ALARMS = 0.01
# A wide head, trained until it knows its images by heart. Their labels are drawn by lot: true ones
# can be learnt without memorising, and then no attack has much to find.
_OVERFITTING = {
    "head_widths": (256,),
    "centre_features": True,
    "scale_features": True,
    "views": 0,
    "dropout": 0,
    "weight_decay": 0,
    "optimiser": "adam",
    "learning_rate": 0.01,
    "batch_size": 256,
    "local_epochs": 10,
    "rounds": 10,
}

Margins = Callable[[Flags], Doubles]  # of every candidate, after training on the flagged ones


class Attack(Record):
    accuracy: Figure
    auc: Figure
    found_at_1_percent: Figure  # the share of members, at 1% false alarms


class Membership(Record):
    patients_a_side: int
    run: dict[str, Attack]
    control: dict[str, Attack]

    @property
    def control_succeeds(self) -> bool:
        accuracies = (attack.accuracy for attack in self.control.values())
        return any(isinstance(a, Interval) and a.value >= CONTROL_ACCURACY for a in accuracies)


def infer_membership(target: Target, references: int, advance: Callable[[], None]) -> Membership:
    random = np.random.default_rng(0)
    sides = target.patients("train"), target.patients("test")
    size = min(*map(len, sides), MAX_A_SIDE)
    candidates = [side[at] for side in sides for at in random.permutation(len(side))[:size]]
    is_member = np.arange(2 * size) < size
    # In complementary pairs, so that each candidate is unseen by half of the references.
    halves = [random.permutation(is_member) for _ in range(-(-references // 2))]
    trained_on = [flags for half in halves for flags in (half, ~half)]

    def attacks(seen: Doubles, train: Margins) -> dict[str, Attack]:
        unseen = np.zeros(len(seen))
        for flags in trained_on:
            unseen += train(flags) * ~flags / len(halves)
            advance()
        # The references are trained apart, so their margins are first put on the model's scale.
        expected = unseen * (seen @ unseen) / (unseen @ unseen or 1)
        guesses = {"Loss threshold": seen, "Calibrated": seen - expected}
        return {name: _judge(own, is_member) for name, own in guesses.items()}

    def as_the_study(flags: Flags) -> Doubles:
        chosen = {candidates[at].pseudonym: flags[at] for at in range(len(flags))}
        cohorts = {
            site: _regrouped(own, [chosen.get(p.pseudonym, p.split == "train") for p in own])
            for site, own in target.cohorts.items()
        }
        calibration, _ = federate(target.network, target.model, cohorts)
        target.network.load(target.model.calibrated(calibration))
        return _margins(target.network, candidates)

    run = attacks(_margins(target.delivered(), candidates), as_the_study)
    by_lot = [patient.flipped() if random.integers(2) else patient for patient in candidates]
    with target.with_new_head(**_OVERFITTING) as (network, model):

        def overfitted(flags: Flags) -> Doubles:
            train_alone(network, model, [_regrouped(by_lot, flags.tolist())])
            return _margins(network, by_lot)

        control = attacks(overfitted(is_member), overfitted)
    return Membership(patients_a_side=size, run=run, control=control)


def _regrouped(patients: Sequence[Patient], trains: Sequence[bool]) -> list[Patient]:
    """Validation patients stay as they are."""
    return [
        p
        if p.split == "validation"
        else p.model_copy(update={"split": "train" if is_in else "test"})
        for p, is_in in zip(patients, trains, strict=True)
    ]


def _margins(network: Network, patients: Sequence[Patient]) -> Doubles:
    """Each patient's mean logit for the right label. It orders one image as its loss does."""
    images = Images.of(patients)
    margins = network.logits(images.keys).nan_to_num().numpy() * (2 * images.labels - 1)
    return np.bincount(images.owners, margins * images.shares).astype(float)


def _judge(guesses: Doubles, is_member: Flags) -> Attack:
    """The accuracy's threshold is chosen on one half of the patients and scored on the other."""
    places = np.arange(len(guesses))
    called = np.zeros(len(guesses), bool)
    for half in (places % 2 == 0, places % 2 == 1):
        order = np.argsort(guesses[~half])
        gains = np.cumsum(np.where(is_member[~half][order], -1, 1))
        called[half] = guesses[half] > guesses[~half][order][gains.argmax()]
    scores, everyone = Scores.of(is_member, guesses, places, 0), places >= 0
    found: Figure = NotEstimable(reason=f"fewer than {1 / FALSE_ALARMS:.0f} patients a side")
    if is_member.sum() >= 1 / FALSE_ALARMS:
        bar = np.quantile(guesses[~is_member], 1 - FALSE_ALARMS, method="higher")
        found = estimates.share(scores, guesses > bar, is_member, "")
    accuracy = estimates.share(scores, called == is_member, everyone, "in all")
    return Attack(accuracy=accuracy, auc=estimates.auc(scores), found_at_1_percent=found)
