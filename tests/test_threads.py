import time

import pytest

from segment.threads import map_in_threads


@pytest.fixture(autouse=True)
def use_four_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")


def test_nested_calls_finish_and_keep_their_order():
    actual = map_in_threads(lambda n: map_in_threads(lambda i: i * n, range(50)), range(20))
    assert actual == [[i * n for i in range(50)] for n in range(20)]


def test_the_error_of_the_first_failing_item_is_raised():
    with pytest.raises(KeyError, match="7"):
        map_in_threads(dict.fromkeys(range(7)).__getitem__, range(40))


def test_no_item_is_started_after_a_failure():
    started = []

    def divide(number):
        started.append(number)
        time.sleep(0.001)
        return 1 / number

    with pytest.raises(ZeroDivisionError):
        map_in_threads(divide, range(5000))
    assert len(started) < 5000
