import time

from pipeline.analysis import RefusalError, Status
from training.progress import Deadline, ProgressReporter, process_items


def test_process_items_stops_at_deadline_and_records_remainder(monkeypatch):
    clock, reporter = [0], ProgressReporter()
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    def advance_clock(item):
        clock[0] += 20
        return item

    deadline = Deadline.from_seconds(100).take_fraction(0.5)
    assert process_items("Reading", range(10), advance_clock, reporter, deadline) == [0, 1, 2]
    assert reporter.omissions == ["Reading: time ran out with 7 of 10 not done."]


def test_process_items_records_refused_item_and_continues():
    def refuse_first(item):
        if item == "a":
            raise RefusalError(Status.SKIPPED, "not a bone scan")
        return item

    reporter = ProgressReporter()
    assert process_items("Reading", "ab", refuse_first, reporter) == ["b"]
    assert reporter.omissions == ["Left out a: not a bone scan."]
