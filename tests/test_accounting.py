import math
from collections import Counter

import dp_accounting
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from opacus.accountants import PRVAccountant

from oncofed_client.privacy.accounting import Mechanism, calibrate, epsilon
from oncofed_client.privacy.budget import Budget
from oncofed_common.errors import StudyError
from parties import tiny_settings

mechanisms = st.builds(
    Mechanism, st.floats(1.5, 30), st.just(1.0) | st.floats(0.01, 1), st.integers(1, 20)
)


def googles_epsilon(history, delta):
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=3e-4)
    for (noise, rate, steps), repeats in Counter(history).items():
        event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
        accountant.compose(event, steps * repeats)
    return accountant.get_epsilon(delta)


@settings(max_examples=20)
@given(st.lists(mechanisms, min_size=1, max_size=3), st.sampled_from([1e-5, 1e-7]))
def test_epsilon_is_a_tight_upper_bound_on_googles(history, delta):
    assert -1e-3 <= epsilon(history, delta) - googles_epsilon(history, delta) <= 0.03


@settings(max_examples=15)
@given(
    st.sampled_from([0.1, 1, 8, 50]) | st.floats(0.5, 16),
    st.sampled_from([1e-3, 1e-5, 1e-9]),
    st.floats(1, 300),
    st.sampled_from([32, 1024]),
    st.integers(1, 20),
    st.integers(0, 2),
)
def test_every_groups_plan_uses_the_budget_and_no_more(
    target, delta, count, batch, rounds, moments
):
    features = {"centre_features": moments > 0, "scale_features": moments > 1}
    study = tiny_settings(epsilon=target, delta=delta, batch_size=batch, rounds=rounds, **features)
    for history in Budget(study).plan(count).values():
        assert 0.99 * target <= epsilon(history, delta) <= target
        assert googles_epsilon(history, delta) <= target


def test_the_papers_noise_is_far_too_little_for_its_epsilon():
    assert epsilon([Mechanism(1.2, 0.8, 200)], 1e-5) == pytest.approx(87.5, abs=0.2)
    assert calibrate(8, 1e-5, sample_rate=0.8, steps=200) == pytest.approx(6.83, abs=0.02)


def test_no_release_costs_nothing_and_no_noise_costs_everything():
    assert epsilon([], 1e-5) == 0
    assert epsilon([Mechanism(5), Mechanism(0)], 1e-5) == math.inf


@pytest.mark.parametrize("outcome", [lambda: math.nan, lambda: 1 / 0])
def test_an_accountant_error_stops_training(monkeypatch, outcome):
    monkeypatch.setattr(PRVAccountant, "get_epsilon", lambda *_: outcome())
    with pytest.raises(StudyError, match="training stops"):
        epsilon([Mechanism(1.2345)], 1e-5)
