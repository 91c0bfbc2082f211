"""The benchmark's command-line options, and the jobs that they ask for."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.real.catalog import KINDS, missing_libraries
from benchmarks.real.job import Job

COLUMNS = ("stock", "same", "default", "allowed", "autotune", "nodes")
# Past this, the data would take tens of gigabytes.
_MOST_GROWTH = 8
_FEWEST_SAMPLES = 4


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the parts on real datasets")
    group.add_argument("--datasets", nargs="+", choices=KINDS)
    group.add_argument("--columns", nargs="+", choices=COLUMNS, default=COLUMNS)
    group.add_argument("--scale", type=float, default=1.0, help="multiplies the sample counts")
    group.add_argument("--data", type=Path, metavar="FOLDER", help="keep the data for later runs")
    group.add_argument(
        "--no-search", action="store_true", help="give the rivals a worker for each core"
    )


@dataclass(frozen=True)
class Plan:
    """What to run, where and how often."""

    datasets: Sequence[str] | None
    columns: Sequence[str]
    scale: float
    folder: Path
    searches: bool
    repeats: int
    device: str
    cores: int

    @classmethod
    def of(
        cls, options: argparse.Namespace, scratch: Path, device: str, cores: float, repeats: int
    ) -> "Plan":
        return cls(
            datasets=options.datasets,
            columns=[column for column in COLUMNS if column in options.columns],
            scale=options.scale,
            folder=(options.data or scratch).resolve(),
            searches=not options.no_search,
            repeats=repeats,
            device=device,
            cores=max(1, round(cores)),
        )

    def job(self, dataset: str, count: float) -> Job:
        """A job with a worker for each core, on `count` samples times the scale."""
        scaled = max(_FEWEST_SAMPLES, round(count * self.scale))
        return Job(dataset, str(self.folder), scaled, self.device, self.cores)

    def jobs(self, usual_datasets: Sequence[str]) -> Iterator[Job]:
        """A job for each dataset that can run here, with more samples for more cores."""
        growth = min(self.cores / 2, _MOST_GROWTH)
        for name in self.datasets or usual_datasets:
            if missing := missing_libraries(name):
                print(f"| {name} | skipped: {', '.join(missing)} not installed |", flush=True)
            else:
                yield self.job(name, KINDS[name].count * growth)
