import contextvars
import threading
import weakref
from functools import partial

import pytest
import torch

from temporal_id.core.background import TaskQueue


def test_tasks_run_in_order_while_the_caller_continues():
    can_start, results = threading.Event(), []
    with TaskQueue() as tasks:
        tasks.submit(partial(can_start.wait, 60))
        for index in range(3):
            tasks.submit(partial(results.append, index))
        tasks.raise_errors()
        assert results == []
        can_start.set()
    assert results == [0, 1, 2]


@pytest.mark.parametrize("method", ["raise_errors", "wait"])
def test_task_error_reaches_the_caller(method):
    is_done = threading.Event()
    with TaskQueue() as tasks:
        tasks.submit(partial(int, "x"))
        tasks.submit(is_done.set)
        assert is_done.wait(60)
        with pytest.raises(ValueError, match="invalid literal"):
            getattr(tasks, method)()


def test_last_task_error_is_raised_on_exit():
    with pytest.raises(ValueError, match="invalid literal"), TaskQueue() as tasks:
        tasks.submit(partial(int, "x"))


def test_interrupt_finishes_pending_tasks_and_is_not_masked():
    results = []

    def run_interrupted():
        with TaskQueue() as tasks:
            tasks.submit(partial(int, "x"))
            tasks.submit(partial(results.append, "saved"))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_interrupted()
    assert results == ["saved"]


def test_finished_task_releases_its_frames_and_saw_the_context():
    variable, results, is_done = contextvars.ContextVar("node_id"), [], threading.Event()
    variable.set("7")
    frames = torch.zeros(3)
    reference = weakref.ref(frames)
    with TaskQueue() as tasks:
        tasks.submit(partial(lambda _: results.append(variable.get()), frames))
        del frames
        tasks.submit(is_done.set)
        assert is_done.wait(60)
        assert (results, reference()) == (["7"], None)
