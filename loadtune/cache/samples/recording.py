"""Reads one sample with the dataset's own code, and records the entry that a hit will need."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from loadtune.cache.samples.code_paths import UNFOLLOWED, CodePath
from loadtune.cache.samples.codec import Packed
from loadtune.cache.samples.entry import (
    ADD_TABLE,
    CALL,
    RUN_STEPS,
    EntryBuilder,
    Operation,
    is_singleton,
)
from loadtune.cache.samples.misfits import Misfit, MisfitCause
from loadtune.cache.samples.tracing import OutputTracer
from loadtune.cache.samples.transforms import lookup_table
from loadtune.cache.samples.transforms.chains import Chain
from loadtune.cache.samples.transforms.cuts import TransformCuts
from loadtune.cache.samples.transforms.lookup_table import Uint8Image
from loadtune.cache.samples.transforms.views import AttributePath

_DRAWS = Misfit(
    "the dataset uses random numbers outside its transforms, or works on their output",
    MisfitCause.DRAWS,
)
_CATCHES_ERROR = Misfit(
    "the dataset catches an error, and gives something else in place of the sample",
    MisfitCause.FALLBACK,
)
_LATE_CUT = Misfit("a transform used random numbers for the first time")


class Recording:
    """One read of one sample, through a view whose transforms are run by `call_transform`.

    Unless it `makes_entry`, it only replaces the transforms' last steps with lookup tables.
    """

    def __init__(self, cuts: TransformCuts, *, makes_entry: bool) -> None:
        self._cuts = cuts
        self._makes_entry = makes_entry
        self._builder = EntryBuilder(makes_entry)
        self._tracer = OutputTracer(cuts, self._builder)
        # The generators, as the last draw that is accounted for has left them.
        self._rng_mark = cuts.draws.mark() if makes_entry else None
        self.code_path = CodePath()
        # For each transform that drew before its cut, the step that did.
        self.earlier_cuts: dict[str, int] = {}
        self.uint8_images = 0

    @property
    def misfit(self) -> Misfit | None:
        """Why the sample cannot be cached."""
        return self._builder.misfit

    def read(self, view: Any, key: Any) -> tuple[Any, Packed | None]:
        """Returns the sample, and its entry if it can be cached.

        Raises OutputUsedError if the sample has to be read again, with one cut or table less.
        """
        try:
            watching = self._cuts.draws.tracing_calls(self.code_path.on_call, UNFOLLOWED)
            with watching if self._makes_entry else nullcontext():
                sample = view[key]
            self._check_dataset_draws()
            packed = self._builder.pack(sample)
            sample = self._tracer.resolve(sample)[0]
            self._tracer.check_all_found()
        except Exception:
            self._tracer.blame_last()
            raise
        finally:
            self._tracer.close()
        if self.code_path.has_caught_error and self.misfit is None:
            self._builder.misfit = _CATCHES_ERROR
        return sample, self._builder.build(packed)

    def call_transform(
        self, path: AttributePath, transform: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Runs a transform for the view. An output that a hit makes anew is a placeholder."""
        takes_one = len(args) == 1 and not kwargs
        chain = self._cuts.chain(path, transform, takes_one=takes_one)
        if chain.signature in self._cuts.uncuttable or not self._tracer.is_open:
            return transform(*args, **kwargs)
        (real_args, real_kwargs), traced = self._tracer.resolve((args, kwargs))
        for slot in traced:
            # No transform can be given an image that still waits for its table.
            if type(slot.value) is Uint8Image:
                self._tracer.on_use(slot)
        self._check_dataset_draws()
        # With an input that a hit makes anew, no step can be cached.
        cut = 0 if traced else self._cut_in(chain)
        if takes_one and traced:
            return self._run_uncached(path, chain, real_args[0], 0, stored=args[0])
        if takes_one:
            return self._run_chain(path, chain, real_args[0], cut)
        if cut > 0:
            output = transform(*real_args, **real_kwargs)
            self._check_step_draws(chain, 0)
            return output
        inputs = self._builder.pack((args, kwargs))
        output = self._unfollowed(transform, *real_args, **real_kwargs)
        return self._trace(output, chain, Operation(CALL, path), inputs)

    def _cut_in(self, chain: Chain) -> int:
        if not self._makes_entry:
            return 0
        return self._cuts.positions.get(chain.signature, len(chain.steps))

    def _run_chain(self, path: AttributePath, chain: Chain, value: Any, cut: int) -> Any:
        """Runs the steps whose output is cached, and then any others."""
        start = min(cut, self._cuts.table_starts.get(chain.signature, len(chain.steps)))
        for index in range(start):
            value = chain.steps[index](value)
            self._check_step_draws(chain, index)
        if start == len(chain.steps):
            return value
        return self._run_uncached(path, chain, value, start, stored=value)

    def _run_uncached(
        self, path: AttributePath, chain: Chain, value: Any, start: int, stored: Any
    ) -> Any:
        """Runs the steps from `start`, which a hit runs too.

        `stored` is their input for the entry: `value`, or the same with its placeholders.
        """
        cuts = self._cuts
        operation = Operation(RUN_STEPS, path, (start, chain.signature in cuts.table_starts))
        is_table_next = start == cuts.table_starts.get(chain.signature)
        if is_table_next and stored is value and self._makes_entry:
            image_format = lookup_table.format_of(value)
            if image_format is not None and cuts.table(chain, image_format) is not None:
                operation = Operation(ADD_TABLE, path, image_format)
                stored = lookup_table.pixels_of(value, image_format)
        inputs = self._builder.pack(stored)
        output = self._unfollowed(cuts.run, chain, value, start, uses_table=True)
        return self._trace(output, chain, operation, inputs)

    def _unfollowed(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Keeps `work` out of the code path. A hit does it again, so any branch in it is fine."""
        self.code_path.is_following = False
        try:
            return work(*args, **kwargs)
        finally:
            self.code_path.is_following = True

    def _trace(self, output: Any, chain: Chain, operation: Operation, inputs: Packed) -> Any:
        """What the dataset gets for the output of an operation: as a rule, a placeholder."""
        if self._makes_entry:
            self._rng_mark = self._cuts.draws.mark()
        if type(output) is Uint8Image:
            self.uint8_images += 1
        elif not self._makes_entry:
            return output
        if is_singleton(output):
            self._builder.misfit = _DRAWS
            return output
        return self._tracer.placeholder_for(output, chain.signature, operation, inputs)

    def _check_step_draws(self, chain: Chain, index: int) -> None:
        if self._has_drawn():
            self.earlier_cuts.setdefault(chain.signature, index)
            self._builder.misfit = _LATE_CUT

    def _check_dataset_draws(self) -> None:
        if self._makes_entry and self._has_drawn():
            self._builder.misfit = _DRAWS

    def _has_drawn(self) -> bool:
        """Whether anything has drawn a random number since this was last asked."""
        before = self._rng_mark
        self._rng_mark = self._cuts.draws.mark()
        return self._rng_mark != before
