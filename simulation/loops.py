"""Shapes of training loop, for simulated jobs and the benchmark. Each takes about `steps`."""

import math
import random
from itertools import islice


def _train(job, batches, after=None):
    for number, batch in enumerate(batches, 1):
        job.step(batch)
        if after is not None:
            after(number)


def _epochs(job, steps, length=None):
    return range(math.ceil(steps / (length or job.batches)))


def epochs(job, steps, after=None):
    loader = job.loader()
    for _ in _epochs(job, steps):
        _train(job, loader, after)


def new_loader_each_epoch(job, steps):
    for _ in _epochs(job, steps):
        loader = job.loader()
        _train(job, loader)


def break_early(job, steps, length=8):
    loader = job.loader()
    for _ in _epochs(job, steps, length):
        _train(job, islice(loader, length))


def break_anywhere(job, steps):
    loader, draw = job.loader(), random.Random(0)
    while steps > 0:
        length = round(job.batches ** draw.random())
        _train(job, islice(loader, length))
        steps -= length


def next_iter(job, steps):
    break_early(job, steps // 8, 1)


def next_iter_after_a_pass(job, steps):
    loader = job.loader()
    _train(job, loader)
    for _ in range(steps // 8):
        job.step(next(iter(loader)))


def peek_between_epochs(job, steps):
    loader = job.loader()
    for _ in _epochs(job, steps):
        next(iter(loader))
        _train(job, loader)


def one_epoch_cut_short(job, steps):
    _train(job, islice(job.loader(), max(1, min(steps, job.batches) // 4)))


def validation_now_and_then(job, steps):
    epochs(job, steps, lambda number: number % 40 or job.busy(0.5))


def idle_now_and_then(job, steps):
    epochs(job, steps, lambda number: number % 10 or job.idle(0.3))


def two_loaders_zipped(job, steps):
    one, other = job.loader(), job.loader()
    for _ in _epochs(job, steps // 2):
        _train(job, (batch for batch, _ in zip(one, other, strict=True)))


SHAPES = (
    *(epochs, new_loader_each_epoch, break_early, break_anywhere, next_iter),
    *(next_iter_after_a_pass, peek_between_epochs, one_epoch_cut_short),
    *(validation_now_and_then, idle_now_and_then, two_loaders_zipped),
)
