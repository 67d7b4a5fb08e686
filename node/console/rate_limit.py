"""A sliding-window limit on sign-in attempts, per user name and per client address."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

WINDOW_SECONDS = 300
MAX_PER_NAME = 5
MAX_PER_ADDRESS = 30


class _Attempt(NamedTuple):
    time: float
    name: str
    address: str


class RateLimiter:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._attempts: deque[_Attempt] = deque()
        self._lock = threading.Lock()

    def try_acquire(self, name: str, address: str) -> bool:
        """Count an attempt if it is within both limits. Call it first, so that concurrent attempts all count."""
        with self._lock:
            now = self._clock()
            while self._attempts and self._attempts[0].time <= now - WINDOW_SECONDS:
                self._attempts.popleft()
            name_count = sum(attempt.name == name for attempt in self._attempts)
            address_count = sum(attempt.address == address for attempt in self._attempts)
            if allowed := name_count < MAX_PER_NAME and address_count < MAX_PER_ADDRESS:
                self._attempts.append(_Attempt(now, name, address))
            return allowed

    def reset(self, name: str, address: str) -> None:
        """Discard the attempts on `name` from `address`. Those from other addresses still count."""
        with self._lock:
            self._attempts = deque(attempt for attempt in self._attempts if attempt[1:] != (name, address))
