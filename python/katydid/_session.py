"""An engine's life, and all the waiting for it.

Native code never waits and never calls Python. It rings a descriptor, and one thread here wakes the callers.
"""

import asyncio
import atexit
import contextlib
import itertools
import math
import os
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping
from typing import Any

from . import _native
from ._answers import Answer, Answers
from ._errors import Error
from ._requests import Requests, plain, to_json

# No wait is longer than this, since a notebook's interrupt may set a flag without waking anyone.
_GLANCE_SECONDS = 0.1
# How long Ctrl-C waits for a half-loaded model to be freed. The rest happens in the background.
_UNLOADING_SECONDS = 2.0
_STOP_POLL_SECONDS = 0.002


class _Signal:
    """Unlike threading.Event, it holds no lock that a KeyboardInterrupt could leave taken."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[None] = queue.SimpleQueue()

    def send(self) -> None:
        self._queue.put(None)

    def wait(self) -> None:
        with contextlib.suppress(queue.Empty):
            self._queue.get(timeout=_GLANCE_SECONDS)


class _AsyncSignal:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._event = asyncio.Event()

    def send(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._event.set)

    async def wait(self) -> None:
        await self._event.wait()
        self._event.clear()


def _flag_value(value: Any) -> bool | list[bytes]:
    value = plain(value)
    if isinstance(value, bool):
        return value
    values = [] if value is None else value if isinstance(value, list) else [value]
    return [os.fsencode(one if isinstance(one, str) else to_json(one)) for one in map(plain, values)]


class Session:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """Returns once the model is loaded."""
        self._process = os.getpid()
        self._numbers = itertools.count(_native.PHASE_NUMBER + 1)
        loaded = _Signal()
        self._wakers: dict[int, Callable[[], None]] = {_native.PHASE_NUMBER: loaded.send}
        self._waker = threading.Thread(target=self._wake_callers, name="katydid", daemon=True)
        try:
            self._host = _native.start({name: _flag_value(value) for name, value in arguments.items()})
        except RuntimeError as error:
            raise Error(str(error)) from None
        try:
            _sessions.add(self)
            self._waker.start()
            while self._host.is_loading():
                loaded.wait()
        except BaseException:
            self.close(_UNLOADING_SECONDS)
            raise
        if self._host.has_stopped():
            self.close()
            raise Error(self._host.failure().decode(errors="replace"))

    def close(self, seconds: float | None = None) -> None:
        # A forked child has none of the threads, and their locks may be held for good.
        if os.getpid() != self._process:
            return
        self._host.stop()
        # The garbage collector may call from any thread.
        if self._waker is threading.current_thread():
            return
        # Not Thread.join: once Ctrl-C has interrupted that, Python takes the thread for finished.
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        while not self._host.has_stopped() and time.monotonic() < deadline:
            time.sleep(_STOP_POLL_SECONDS)
        if self._host.has_stopped() and self._waker.is_alive():
            self._waker.join()

    def answer(self, requests: Requests, progress: bool) -> Any:
        signal = _Signal()
        bar = _native.ProgressBar(requests.route, len(requests.bodies))
        with self._opened(requests, signal.send) as answers, contextlib.closing(bar):
            while answers.missing:
                signal.wait()
                count = answers.take_wholes()
                if progress and len(requests.bodies) > 1:
                    bar.advance(count)
            return answers.result()

    def stream(self, requests: Requests, _owner: object) -> Generator[Answer, None, None]:
        """A stream holds `_owner`, whose end would close this session."""
        signal = _Signal()
        with self._opened(requests, signal.send) as answers:
            while answers.missing:
                self._check_process()
                signal.wait()
                yield from answers.take_chunks()

    async def async_answer(self, requests: Requests) -> Any:
        signal = _AsyncSignal()
        with self._opened(requests, signal.send) as answers:
            while answers.missing:
                await signal.wait()
                answers.take_wholes()
            return answers.result()

    async def async_stream(self, requests: Requests, _owner: object) -> AsyncGenerator[Answer, None]:
        signal = _AsyncSignal()
        with self._opened(requests, signal.send) as answers:
            while answers.missing:
                self._check_process()
                await signal.wait()
                for chunk in answers.take_chunks():
                    yield chunk

    @contextlib.contextmanager
    def _opened(self, requests: Requests, wake: Callable[[], None]) -> Iterator[Answers]:
        """Whatever ends the block aborts the requests that are still open."""
        self._check_process()
        number = next(self._numbers)
        call = None
        try:
            self._wakers[number] = wake
            call = self._host.open(requests.route, requests.bodies, number)
            if call is None:
                raise Error("the engine has been shut down")
            yield Answers(requests, call)
        finally:
            if call is not None and os.getpid() == self._process:
                self._host.hang_up(call)
            self._wakers.pop(number, None)

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise Error(
                "this engine belongs to the process that this one was forked from; make an Engine in each "
                'process, and start them with multiprocessing\'s method "spawn"'
            )

    def _wake_callers(self) -> None:
        stopped = False
        while not stopped:
            os.read(self._host.descriptor(), 8)
            # In this order, since every answer has rung before the host stops.
            stopped = self._host.has_stopped()
            for number in self._host.take_numbers():
                if wake := self._wakers.get(number):
                    wake()
        _sessions.discard(self)


_sessions: set[Session] = set()


@atexit.register
def _close_sessions() -> None:
    """An engine's threads must not outlive the libraries that they use."""
    for session in list(_sessions):
        session.close()
