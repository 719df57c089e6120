"""The built-in schedules."""

import pickle

import pytest

from talweg import schedules

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (schedules.inverse_time(12), [12, 6, 4, 3]),
        (schedules.inverse_time(6, decay=0.5), [6, 4, 3]),
        (schedules.inverse_sqrt(2), [2, 2**0.5, 2 / 3**0.5, 1]),
        (schedules.exponential(8, 0.5), [8, 4, 2]),
        (schedules.exponential(8, 0.25, every=2), [8, 4, 2]),
        (schedules.step(8, 0.5, every=2), [8, 8, 4, 4, 2]),
        (schedules.cosine(5, 3, end=1), [5, 4, 2, 1, 1]),
        (schedules.warmup(8, 4), [2, 4, 6, 8, 8]),
        (schedules.warmup(8, 0), [8, 8]),
        (schedules.warmup(schedules.inverse_time(6), 2), [3, 6, 6, 3, 2]),
    ],
    ids=str,
)
def test_schedule_returns_expected_values_after_pickling(schedule, expected):
    schedule = pickle.loads(pickle.dumps(schedule))
    assert [schedule(t) for t in range(1, len(expected) + 1)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("make_schedule", "message"),
    [
        (lambda: schedules.cosine(1, 0), "steps must be in"),
        (lambda: schedules.step(1, 100, 0.1), "factor must be in"),
        (lambda: schedules.inverse_time("1"), "start must be a number"),
        (lambda: schedules.warmup(1, schedules.cosine(1, 9)), "steps must be a number"),
    ],
)
def test_invalid_arguments_raise(make_schedule, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_schedule()
