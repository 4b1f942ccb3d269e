"""A study in plain words, from its file alone, for a privacy officer and the approving admin."""

import math
import textwrap

from oncofed_common.enrolment import fingerprint, member_digest
from oncofed_common.study import Member, Study

# Every field of every reply. A test holds this complete.
RELEASED: dict[str, tuple[str, ...]] = {
    "The number of patients with each label in the training, validation and test groups, once, "
    "with noise": ("counts",),
    "The mean and spread of the training images' features, at most once, with noise": ("features",),
    "Each round's change to the model, trained with noise, and encrypted so that only the sum over "
    "sites is opened": ("ciphertext",),
    "The size of that change in each layer, and its largest part, not encrypted": (
        "tensor_rms",
        "largest_score",
    ),
    "Histograms of the model's scores by label, on the validation and test groups, with noise": (
        "histogram",
    ),
    "The ε spent so far, and whether this site has an update and budget left": (
        "epsilon",
        "has_update",
        "has_budget",
    ),
    "How many of these releases the site has made, signed": ("receipt",),
    "Which rosters the admin has approved, and a sign of life every few seconds": ("approved",),
    "Shares of encryption keys, and signatures": ("boxes", "share", "signature"),
    "The model version that the site holds, and one of three fixed words if it refuses a request, "
    "with the site at fault": ("version", "reason", "dealer"),
}
_RISKS = (
    "The coordinator sees that the hospital takes part, when it is online and how long it takes, "
    "which hints at the cohort's size.",
    "What is true of many patients is learnt: that is the study's purpose. Relatives, and one "
    "person at two hospitals or under two ids, are protected only separately.",
    "Another site or the coordinator could spoil the model. That does not weaken the guarantee.",
    "Parties who pool what they know, or the other site of two, can work out one site's change, "
    "and no cryptographer has reviewed the encryption. The guarantee does not rest on it.",
    "Preprocessed images lie unencrypted in the site's folder until it is closed, and in any "
    "prepared folder until the admin deletes it.",
    "A ledger that is lost, with no recent backup, forgets what earlier studies spent.",
)


def packet(study: Study) -> str:
    sections = {
        "What will run": _work(study),
        "Who takes part": _parties(study),
        "Where data flows": [
            f"The site opens no port. It connects only to {study.host}, port {study.port}, over "
            "TLS 1.3 with certificates both ways.",
            "It receives model weights and requests, never code. Images, headers, patient ids and "
            "file names never leave it.",
            "The coordinator and every site receive the trained model.",
        ],
        "Everything that leaves the hospital": list(RELEASED),
        "What it costs each patient": _guarantee(study),
        "Risks that remain": list(_RISKS),
    }
    lines = [f"Study {study.id}", f"Fingerprint {fingerprint(study.digest)}"]
    for title, points in sections.items():
        lines += ["", title]
        lines += [
            textwrap.fill(p, 100, initial_indent="  - ", subsequent_indent="    ") for p in points
        ]
    return "\n".join(lines)


def describe_member(site: Member) -> str:
    role = ", which only tests the model" * site.evaluates_only
    return f"{site.name}{role}, with the keys {fingerprint(member_digest(site))}"


def _work(study: Study) -> list[str]:
    settings = study.settings
    network = {"resnet3d": "3D ResNet-50", "mobilenet": "MobileNetV2"}[settings.network]
    part = {"head": "last layers", "adapters": "last layers and adapters", "all": "whole"}
    return [
        f"The task is {study.task}. Label 1 means: {' '.join(study.positive_label.split())!r}",
        f"The installed oncofed trains the {part[settings.trainable]} of a {network} on the "
        f"hospital's own machine, for at most {settings.rounds} rounds.",
    ]


def _parties(study: Study) -> list[str]:
    if not study.roster:
        return ["No site is enrolled yet. The fingerprint will change when they are."]
    return [
        *(describe_member(site) for site in study.roster),
        f"Any {study.threshold} of these {len(study.roster)} finish a round.",
        "Another site takes part only once this hospital's admin has approved it too.",
    ]


def _guarantee(study: Study) -> list[str]:
    epsilon, delta = study.settings.epsilon, study.settings.delta
    if not study.settings.privacy:
        return [
            "PRIVACY IS OFF. Nothing above has noise, and it may reveal single patients. They will "
            "have no privacy budget left for any later study."
        ]
    best_guess = delta + (1 - delta) / (1 + math.exp(-epsilon))
    return [
        f"All of the above together is differentially private for each patient, with all their "
        f"images, at ε = {epsilon:g} and δ = {delta:g}. The hospital's own process adds the noise "
        "and keeps the account. Nobody else can lower it.",
        "That is a worst-case bound, not anonymity. Someone who knew every other patient's data, "
        "and had even odds on whether one more took part, could guess right at most "
        f"{math.ceil(best_guess * 1e4) / 100:g}% of the time.",
        "The cost counts against a lifetime limit that the hospital sets, ε = 8 by default.",
    ]
