import itertools
import math

import pytest

from sft_app.checkpoint.schedule import Schedule
from sft_app.config.training import SchedulerConfig

NAMES = ["cosine", "linear", "constant", "wsd"]


def factors(schedule):
    return [schedule.factor(step) for step in range(1, schedule.total_steps + 1)]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("constant", [1, 1, 1]),
        ("linear", [0.75, 0.5, 0.25]),
        ("cosine", [(2 + math.sqrt(2)) / 4, 0.5, (2 - math.sqrt(2)) / 4]),
        ("wsd", [1, 2 / 3, 1 / 3]),
    ],
)
def test_warm_up_then_decay(name, expected):
    options = SchedulerConfig(name, warmup_steps=2, min_lr_ratio=0.0, decay_fraction=0.4)
    assert factors(Schedule.of(options, 5)) == pytest.approx([0.5, 1, *expected])


def test_defaults_warm_up_for_three_percent_and_end_at_a_tenth():
    rates = factors(Schedule.of(SchedulerConfig(), 1000))
    assert rates.index(1.0) == 29
    assert rates[-1] == pytest.approx(0.1, abs=1e-4)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("completed", [2, 50, 90, 100])
@pytest.mark.parametrize("new_total", [130, 1000])
def test_an_extension_has_no_jump(name, completed, new_total):
    first = Schedule.of(SchedulerConfig(name, warmup_steps=5), 100)
    second = first.resized(new_total, completed=completed)
    third = second.resized(2000, completed=120)
    rates = factors(first)[:completed] + factors(second)[completed:120] + factors(third)[120:]
    assert rates[:5] == pytest.approx([0.2, 0.4, 0.6, 0.8, 1])
    assert all(-1e-12 <= before - after <= 0.05 for before, after in itertools.pairwise(rates[4:]))
    assert rates[-1] == pytest.approx(1 if name == "constant" else 0.1, abs=0.01)
