"""Computes the weights with which Pillow resizes one axis, in the same order of operations."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from loadtune.kernels.compiler import address_of, compile_function
from loadtune.kernels.kernel import round_up, to_float32

if TYPE_CHECKING:
    from loadtune.kernels.code import Code, Double, Int, Value

# Pillow's weights are integers with this many bits after the point.
PRECISION = 22
# The numbers of `Image.Resampling`, and how many pixels each filter reaches to either side.
LANCZOS = 1
BILINEAR = 2
BICUBIC = 3
BOX = 4
HAMMING = 5
REACH = {LANCZOS: 3.0, BILINEAR: 1.0, BICUBIC: 2.0, BOX: 0.5, HAMMING: 1.0}


@dataclass(slots=True)
class Axis:
    """One axis of a resize: `length` pixels, whose part from `low` to `high` becomes `size`."""

    length: int
    low: float
    high: float
    size: int
    resample: int

    @property
    def changes(self) -> bool:
        return self.size != self.length or self.low != 0 or self.high != self.size

    def most_taps(self, multiple: int) -> int:
        """Bounds the number of taps, the old pixels that one new pixel sums, in a `multiple`."""
        reach = REACH[self.resample] * max((self.high - self.low) / self.size, 1.0)
        return round_up(math.ceil(2 * reach) + 1, multiple)


@dataclass(slots=True)
class Weights:
    """Two tables of i32: for each new pixel, the first old one that it sums, and `taps` weights."""

    # Keeps both tables alive.
    memory: np.ndarray
    starts_address: int
    address: int
    taps: int
    # The old pixels that any new one sums.
    used: range


class WeightCalculator:
    """Computes weights in compiled code, because a random crop needs new ones for each call."""

    def __init__(self) -> None:
        self._compute_weights = compile_function(_compute_weights)
        self._sin_and_cos = address_of("sin"), address_of("cos")

    def __call__(self, axis: Axis, multiple: int) -> Weights:
        """Computes the weights, padded with zeros to a `multiple` of taps.

        The axis must be at least `most_taps` long.
        """
        most_taps = axis.most_taps(multiple)
        # The starts, the weights, and scratch space for one pixel's weights as doubles.
        memory = np.zeros(axis.size * (1 + most_taps) + 2 * most_taps, np.int32)
        starts = memory.ctypes.data
        weights = starts + 4 * axis.size
        scratch = weights + 4 * axis.size * most_taps
        taps = self._compute_weights(
            axis.length,
            axis.low,
            axis.high,
            axis.size,
            axis.resample,
            REACH[axis.resample],
            multiple,
            starts,
            weights,
            scratch,
            *self._sin_and_cos,
        )
        used = range(memory.item(0), memory.item(axis.size - 1) + taps)
        return Weights(memory, starts, weights, taps, used)


def _compute_weights(
    code: Code,
    length: Int,
    low: Double,
    high: Double,
    size: Int,
    resample: Int,
    reach: Double,
    multiple: Int,
    starts: Int,
    weights: Int,
    scratch: Int,
    sin: Int,
    cos: Int,
) -> Value:
    """Fills `starts` and `weights`, and returns the number of taps."""
    scale = (high.to("f32") - low.to("f32")).to("f64") / size.to("f64")
    stretch = scale.at_least(1)
    shrink = code.constant("f64", 1) / stretch
    support = reach * stretch

    def window(index: Value) -> tuple[Value, Value, Value]:
        """Gives a new pixel's centre, the first old pixel that it sums, and how many it sums."""
        center = low + (index.to("f64") + 0.5) * scale
        first = (center - support + 0.5).to("i64").at_least(0)
        end = (center + support + 0.5).to("i64").at_most(length)
        return center, first, end - first

    # All pixels get the same number of taps, so that the loop over them is predictable.
    with code.loop(size, carry=[code.constant("i64", 1)]) as widest:
        _, _, count = window(widest.index)
        widest.carried = [widest.carried[0].at_least(count)]
    taps = (widest.carried[0] + multiple - 1) / multiple * multiple

    with code.each(size) as index:
        center, first, count = window(index)
        with code.loop(count, carry=[code.constant("f64", 0)]) as summing:
            distance = ((summing.index + first).to("f64") - center + 0.5) * shrink
            slot = scratch + summing.index * 8
            _store_filter(code, slot, resample, distance, sin, cos)
            summing.carried = [summing.carried[0] + code.load("f64", slot)]
        total = summing.carried[0].equals(0).choose(1, summing.carried[0])
        # At the far edge the padding goes in front, so that no tap is outside the image.
        start = first.at_most(length - taps)
        code.store(starts + index * 4, start.to("i32"))
        with code.each(count) as tap:
            weight = code.load("f64", scratch + tap * 8) / total
            half = (weight < 0).choose(code.constant("f64", -0.5), 0.5)
            rounded = (weight * (1 << PRECISION) + half).to("i32")
            code.store(weights + (index * taps + first - start + tap) * 4, rounded)
    return taps


def _store_filter(
    code: Code, slot: Value, resample: Value, distance: Value, sin: Value, cos: Value
) -> None:
    """Stores the filter's height at `distance` from its middle."""
    x = code.intrinsic("fabs", distance)

    def sinc(at: Value) -> Value:
        angle = at * math.pi
        return at.equals(0).choose(1, code.call(sin, angle) / angle)

    with code.when(resample.equals(BILINEAR)):
        code.store(slot, (1 - x).at_least(0))
    with code.when(resample.equals(BICUBIC)):
        near = (x * 1.5 - 2.5) * x * x + 1
        far = (((x - 5) * x + 8) * x - 4) * -0.5
        code.store(slot, (x < 1).choose(near, (x < 2).choose(far, 0)))
    with code.when(resample.equals(BOX)):
        is_inside = (distance > -0.5) & (distance <= 0.5)
        code.store(slot, is_inside.choose(code.constant("f64", 1), 0))
    with code.when(resample.equals(LANCZOS)):
        is_inside = (distance >= -3) & (distance < 3)
        code.store(slot, is_inside.choose(sinc(distance) * sinc(distance / 3), 0))
    with code.when(resample.equals(HAMMING)):
        # Pillow writes these two constants in single precision.
        window = code.call(cos, x * math.pi) * to_float32(0.46) + to_float32(0.54)
        code.store(slot, x.equals(0).choose(1, (x < 1).choose(sinc(x) * window, 0)))
