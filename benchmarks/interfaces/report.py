"""The survey's two tables."""

from collections.abc import Iterator

from benchmarks.harness import Row
from benchmarks.interfaces.interfaces import WAYS
from benchmarks.interfaces.survey import AT_MOST, OF_EVERY_KIND, SIZES, run_survey


def summarise_by_interface(sizes: tuple[int, ...] = SIZES) -> Iterator[Row]:
    """For each way in and size, the request on which it does worst."""
    for way in WAYS:
        for rows in sizes:
            timings = [each for each in run_survey(sizes) if each.rows == rows and way.name in each.ways]
            worst = max(timings, key=lambda each: each.ways[way.name][0] / each.ways[way.name][1])
            taken, needed = worst.ways[way.name]
            what = f"{way.name}, {rows:,} rows; worst of {len(timings)}: `{worst.path}`, {worst.case}"
            yield Row(what, taken, "parsing and computing", needed, at_most=AT_MOST)


def summarise_by_endpoint(sizes: tuple[int, ...] = SIZES) -> str:
    """Markdown: milliseconds on a stored table, at each size."""
    cells: dict[str, dict[str, list[str]]] = {}
    for each in run_survey(sizes):
        cell = "refused" if each.stored is None else f"{each.stored:,.{0 if each.stored >= 10 else 1}f}"
        cells.setdefault(each.case, {}).setdefault(each.path, []).append(cell)
    lines = [f"| model | {' | '.join(f'`{path}`' for path in OF_EVERY_KIND)} |", "|---|---|---|---|"]
    for kind, row in cells.items():
        if "fit" in row:  # the shapes have only a likelihood
            lines.append(f"| {kind} | {' | '.join(' / '.join(row[path]) for path in OF_EVERY_KIND)} |")
    lines += ["", "| endpoint, on the binary model | |", "|---|---|"]
    lines += [f"| `{path}` | {' / '.join(row)} |" for path, row in cells["binary"].items() if path not in OF_EVERY_KIND]
    return "\n".join(lines)
