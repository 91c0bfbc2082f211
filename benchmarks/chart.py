"""Draws the README's picture from the table in docs/benchmarks.md, so that the two agree."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
_COLUMN = "Import changed"
_MEAN = "**Geometric mean**"
_BLUE = "#2a6fb0"
_GREY = "#555555"


def speedups(page: str) -> dict[str, float]:
    """Reads the column of the changed import, by dataset, from the first table that has it."""
    table = next(block for block in page.split("\n\n") if f"| {_COLUMN} |" in block)
    headings, _, *rows = (_cells(line) for line in table.splitlines())
    column = headings.index(_COLUMN)
    return {row[0]: float(row[column]) for row in rows}


def draw(by_dataset: dict[str, float]) -> Figure:
    bars = {name: value for name, value in by_dataset.items() if not name.startswith("**")}
    names = sorted(bars, key=bars.__getitem__, reverse=True)
    figure = Figure(figsize=(9, 3.1), layout="constrained")
    axes = figure.subplots()
    drawn = axes.bar(names, [bars[name] for name in names], color=_BLUE)
    axes.bar_label(drawn, fmt="%.1f", fontsize=9, padding=2)
    axes.axhline(1, color="black", linewidth=1, linestyle="--", label="torch's DataLoader")
    axes.legend(frameon=False)
    mean = by_dataset[_MEAN]
    title = f"Whole jobs on 2 cores, with only the import changed: {mean:.1f} times as fast"
    axes.set_title(f"{title} (geometric mean)", loc="left", fontsize=11)
    axes.set_ylabel("Times as fast", color=_GREY)
    axes.set_xticks(range(len(names)), names, rotation=35, ha="right", rotation_mode="anchor")
    axes.margins(x=0.01, y=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip("|").split("|")]


if __name__ == "__main__":
    page = (DOCS / "benchmarks.md").read_text("utf-8")
    draw(speedups(page)).savefig(DOCS / "speedup.png", dpi=130)
