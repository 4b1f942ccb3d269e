"""Training with no federation and no privacy: the baseline that a study is held against."""

from collections.abc import Sequence
from operator import methodcaller

from oncofed_client.cohort import Patient, in_group
from oncofed_client.privacy import releases
from oncofed_client.privacy.budget import Budget
from oncofed_client.training import dp_sgd
from oncofed_client.training.network import Network
from oncofed_common.arrays import Floats
from oncofed_common.calibration import Calibration
from oncofed_common.calibration_fit import fit_calibration
from oncofed_common.messages import MAX_BINS
from oncofed_common.metrics import feature_centre, noised_total
from oncofed_common.models.global_model import GlobalModel


def train_alone(
    network: Network, model: GlobalModel, stops: Sequence[Sequence[Patient]]
) -> Calibration:
    """From the initial model, for all of the study's rounds at each cohort in turn.

    It leaves the weights in `model`, and fits their calibration on the last cohort.
    """
    settings = network.settings.model_copy(update={"privacy": False})
    network, budget = network.under(settings), Budget(settings)
    model.reset()
    network.load(model)
    for place, cohort in enumerate(stops):
        training = in_group(cohort, "train")
        counts = releases.counts(budget, "train").of(training)
        if place == 0:
            found = releases.feature_statistics(network, counts, methodcaller("of", training))
            model.set_centre(feature_centre([found], [counts], settings))
        network.load(model)
        state: dict[str, Floats] = {}
        change = None
        for version in range(settings.rounds):
            change, state = dp_sgd.train(
                network,
                training,
                budget.training(noised_total(counts)),
                noised_counts=counts,
                version=version,
                optimiser_state=state,
                last_update=change,
            )
            model.weights += change
    final = releases.final_histogram(network, "validation", MAX_BINS, Calibration())
    return fit_calibration([final.of(in_group(cohort, "validation"))], [counts])
