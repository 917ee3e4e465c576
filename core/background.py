"""Runs the work that the next window does not need: encoding, saving and previews."""

import contextvars
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import torch


class TaskQueue:
    """Runs tasks in order on one thread. A task's error is raised in the thread that submitted it.

    Leaving the context finishes every task, so a cancelled run keeps its finished windows.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="temporal-id")
        self._pending: deque[Future[object]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._executor.shutdown()
        if error_type is None:
            self.wait()

    def submit(self, task: Callable[[], object]) -> None:
        # The context tells ComfyUI which node a preview belongs to.
        run_task = contextvars.copy_context().run
        self._pending.append(self._executor.submit(run_task, torch.inference_mode()(task)))

    def raise_errors(self) -> None:
        """Raise the error of any finished task, without waiting for the others."""
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()

    def wait(self) -> None:
        """Wait for all tasks. Called before each window's submit, it bounds the queued frames."""
        while self._pending:
            self._pending.popleft().result()
