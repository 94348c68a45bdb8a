from datetime import datetime
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator._model import to_datetime, to_ms
from coordinator._tasks.schedule import Cron, Every


def ms(text):
    return to_ms(datetime.fromisoformat(text + "Z"))


@pytest.mark.parametrize(
    ("expression", "tz", "start", "expected"),
    [
        ("0 0 * * *", "US/Pacific", "2022-03-13T08:00", ["03-14 07:00", "03-15 07:00"]),
        ("30 7 * * 4", "UTC", "2027-01-01T00:00", ["01-07 07:30", "01-14 07:30"]),
        ("0 0 * * 7", "UTC", "2027-01-01T00:00", ["01-03 00:00", "01-10 00:00"]),
        ("0 0 13 * 5", "UTC", "2027-01-02T00:00", ["01-08 00:00", "01-13 00:00", "01-15 00:00"]),
        ("@Weekly", "UTC", "2027-01-01T00:00", ["01-03 00:00"]),
        ("0 12 ? * MON", "UTC", "2027-01-01T00:00", ["01-04 12:00"]),
        # 02:30 does not exist in spring, and comes twice in autumn. It fires once each time.
        ("30 2 * * *", "Europe/Rome", "2027-03-27T12:00", ["03-28 01:00", "03-29 00:30"]),
        ("30 2 * * *", "Europe/Rome", "2027-10-30T12:00", ["10-31 00:30", "11-01 01:30"]),
        ("30 2 * * *", "Europe/Rome", "2027-10-31T01:10", ["11-01 01:30"]),
    ],
)
def test_cron(expression, tz, start, expected):
    slots = islice(Cron.parse(expression, tz).slots(ms(start)), len(expected))
    assert [f"{to_datetime(slot):%m-%d %H:%M}" for slot in slots] == expected


def test_intervals_align_to_the_epoch():
    schedule = Every.parse("7s")
    assert [schedule.after(moment) for moment in (0, 6999, 7000)] == [7000, 7000, 14000]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    expression=st.sampled_from(["*/10 * * * *", "30 2 * * *", "0,30 1-3 * * *", "15 * * * *"]),
    tz=st.sampled_from(["Europe/Rome", "Australia/Lord_Howe"]),
    change=st.sampled_from(
        ["2027-03-28T01:00", "2027-10-31T01:00", "2027-04-03T15:00", "2027-10-02T15:30"]
    ),
    minutes=st.integers(-130, 130),
    back=st.integers(1, 3),
)
def test_looking_back_agrees_with_looking_forward(expression, tz, change, minutes, back):
    schedule, moment = Cron.parse(expression, tz), ms(change) + minutes * 60_000
    slots = [schedule.after(moment - 4 * 86_400_000)]
    while slots[-1] <= moment:
        slots.append(schedule.after(slots[-1]))
    assert schedule.after(moment) == slots[-1]
    assert schedule.latest(moment) == slots[-2]
    assert schedule.oldest_kept(slots[0], moment, back) == slots[-1 - back]
