"""The manual's list of the layers that a batch passes, against the call stacks of a real job."""

import itertools
import re
import sys

import pytest

import loadtune.pipeline
from loadtune import Config
from loadtune.live.resume.sampler_pass import SamplerPass
from loadtune.pipeline.events import MoveProposed
from loadtune.pipeline.hooks import FetchHook
from loadtune.pipeline.source import Source
from loadtune.pipeline.transport import Transport
from tests.conftest import ROOT
from tests.helpers import WRITES
from tests.pipelines import Pictures, usual

MANUAL = (ROOT / "docs" / "contributing.md").read_text("utf-8")
# The worker levers are on beneath these.
EVERY_LEVER = Config(
    num_workers=1,
    persistent_workers=True,
    across_epochs=True,
    sample_cache=2**22,
    finish_on_device=True,
)


def callers():
    """loadtune's objects on the stack, outermost first. A `Source` only holds the user's code."""
    found, frame = [], sys._getframe()
    while frame is not None:
        item = frame.f_locals.get("self")
        is_ours = frame.f_globals["__name__"].startswith("loadtune.")
        if is_ours and item is not None and type(item) is not Source:
            found.insert(0, item)
        frame = frame.f_back
    return [next(same) for _, same in itertools.groupby(found, id)]


def names(items):
    return [type(item).__name__ for item in items]


class TellsItsCallers(Pictures):
    def sample(self, image, index):
        stack = callers()
        if "WorkerDataset" in names(stack):
            stack = stack[names(stack).index("WorkerDataset") :]
            hooks = [item for item in stack if isinstance(item, FetchHook)]
            layers = [item for item in stack if not isinstance(item, FetchHook)]
            self.file.write_text(f"{' '.join(names(layers))}\n{' '.join(names(hooks))}")
        return super().sample(image, index)


@pytest.fixture
def stacks(tmp_path, monkeypatch, no_moves):
    """The loop's stack as it draws keys for workers, and a worker's as it reads a sample."""
    dataset = TellsItsCallers(usual(), 24)
    loader = loadtune.DataLoader(
        dataset, 4, device="cpu", allow="sample_cache", ignore=WRITES, epochs=9
    )
    dataset.file = tmp_path / "worker"
    iter(loader)
    runtime = loader._loadtune
    runtime.monitor.job.screen.begin(Source.of(loader))
    runtime.monitor.wait_for_screen()
    runtime.supervisor.events.append(MoveProposed(EVERY_LEVER, "a test"))
    seen, draw = [], SamplerPass.__next__
    monkeypatch.setattr(SamplerPass, "__next__", lambda self: seen.append(callers()) or draw(self))
    assert len(list(loader)) == 6
    loader.close()
    return seen[-1], [line.split() for line in dataset.file.read_text().splitlines()]


@pytest.mark.fork
def test_the_listed_layers_and_hooks_are_the_real_ones(stacks):
    in_loop, (in_worker, fetch_hooks) = stacks
    upwards = ["SamplerPass", *names(reversed(in_loop))]
    at = upwards.index("WorkerPool")
    layers = [*upwards[:at], *in_worker, *upwards[at:]]
    assert layers == re.findall(r"^\| \d+ \| `(\w+)`", MANUAL, re.M)
    in_source = loadtune.pipeline.__doc__.split("\n\n")[1]
    assert layers == re.findall(r"\b_?[A-Z]\w+", in_source)
    assert len(layers) <= 16

    def listed(name):
        row = re.search(rf"^\| `{name}`.*? \| (.*) \|$", MANUAL, re.M)[1]
        return re.findall(r"`(\w+)`", row)

    transport = next(item for item in in_loop if isinstance(item, Transport))
    assert fetch_hooks == listed("fetch_hooks")
    assert names(transport.plan.reader_hooks) == listed("reader_hooks")
