"""The simulator's event loop: tasks that share some cores, and a disk with a few channels."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Generator
from typing import NamedTuple


class _Timer(NamedTuple):
    """A task that is asleep, or reading. `order` breaks ties."""

    ends: float
    order: int
    task: Generator
    holds_channel: bool


class _Work(NamedTuple):
    """A task on the CPU, which is done when the engine's `service` reaches `ends`."""

    ends: float
    order: int
    task: Generator


class Engine:
    """Runs generators that yield ("sleep" | "cpu" | "disk", seconds) or ("until", key)."""

    def __init__(self, cores, channels):
        self.now = 0.0
        # The CPU time that a task would have had, if it had been running from the start.
        self.service = 0.0
        self.cores = cores
        self.free_channels = channels
        # Two heaps, with the first to end on top.
        self.timers = []
        self.running = []
        self.disk_queue = deque()
        # The keys that have been signalled, and the tasks that wait for each of the others.
        self.happened = set()
        self.waiters = {}
        self.ready = deque()
        self.order = itertools.count()

    def signal(self, key):
        self.happened.add(key)
        self.ready.extend(self.waiters.pop(key, ()))

    def do(self, task):
        """Runs everything until `task` has ended, and returns what it returned."""
        done = object()
        answer = []

        def whole():
            answer.append((yield from task))
            self.signal(done)

        self.ready.append(whole())
        self.run(done)
        return answer[0]

    def run(self, until, seconds=math.inf):
        """Runs everything until the key `until` is signalled. False if `seconds` pass first."""
        limit = self.now + seconds
        while True:
            while self.ready:
                self._advance(self.ready.popleft())
            if until in self.happened:
                return True
            # Every running task gets an equal share of the cores.
            rate = min(1.0, self.cores / max(1, len(self.running)))
            by_cpu = (self.running[0].ends - self.service) / rate if self.running else math.inf
            by_timer = self.timers[0].ends - self.now if self.timers else math.inf
            passed = min(by_cpu, by_timer, limit - self.now)
            assert passed < math.inf, "nothing is left that could end the wait"
            self.now += passed
            self.service += passed * rate
            if passed == by_cpu:
                self.ready.append(heapq.heappop(self.running).task)
            elif passed == by_timer:
                timer = heapq.heappop(self.timers)
                self.ready.append(timer.task)
                if timer.holds_channel:
                    self.free_channels += 1
                    self._serve_disk()
            else:
                return False

    def end_all_tasks(self):
        self.free_channels += len([timer for timer in self.timers if timer.holds_channel])
        for tasks in (self.timers, self.running, self.disk_queue, self.waiters, self.ready):
            tasks.clear()

    def end_tasks(self, tasks):
        """Ends these tasks, and leaves the others running."""
        reading = [timer for timer in self.timers if timer.holds_channel and timer.task in tasks]
        self.free_channels += len(reading)
        for heap in (self.timers, self.running):
            heap[:] = [entry for entry in heap if entry.task not in tasks]
            heapq.heapify(heap)
        self.disk_queue = deque(read for read in self.disk_queue if read[1] not in tasks)
        self.ready = deque(task for task in self.ready if task not in tasks)
        self._serve_disk()
        for task in tasks:
            task.close()

    def _serve_disk(self):
        while self.free_channels and self.disk_queue:
            seconds, task = self.disk_queue.popleft()
            self.free_channels -= 1
            heapq.heappush(self.timers, _Timer(self.now + seconds, next(self.order), task, True))

    def _advance(self, task):
        kind, value = next(task, (None, None))
        if kind == "cpu":
            heapq.heappush(self.running, _Work(self.service + value, next(self.order), task))
        elif kind == "sleep":
            heapq.heappush(self.timers, _Timer(self.now + value, next(self.order), task, False))
        elif kind == "disk":
            self.disk_queue.append((value, task))
            self._serve_disk()
        elif kind == "until" and value in self.happened:
            self.ready.append(task)
        elif kind == "until":
            self.waiters.setdefault(value, []).append(task)
