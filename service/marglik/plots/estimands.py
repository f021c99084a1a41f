"""A comparison's estimates and intervals, with ratios on a log axis."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from marglik.plots import canvas as c
from marglik.plots.options import Appearance
from marglik.plots.scales import choose_linear_ticks, choose_log_ticks, compute_axis_limits, format_tick_number

_METHODS = {
    "mixed_model": "Mixed model",
    "conditional_logistic": "Conditional logistic",
    "gee": "GEE",
    "attenuated_closed_form": "Attenuated, closed form",
    "attenuated_integrated": "Attenuated, integrated",
    "marginalized": "Marginalized model",
}
_ESTIMANDS = {
    "subject_specific": ("Within a subject", c.SUBJECT_COLOR, "s"),
    "population_averaged": ("Across the population", c.POPULATION_COLOR, "o"),
}
_PROBLEM_LABELS = {"no_finite_estimate": "infinite", "unsupported_model": "does not apply"}
_KEYS = ("coefficient", "lower", "upper")
_MIN_SIDE_BY_SIDE_WIDTH, _HEADING_HEIGHT = 520, 28


def plot_estimands(comparison: Mapping[str, Any], appearance: Appearance) -> str:
    """Draw `comparison`, a response of /v1/comparison."""
    entries, is_ratio = comparison["estimates"], comparison["measure"] != "difference"
    log_base = math.log(10) if is_ratio else 1
    limits = compute_axis_limits(
        np.array([0, *(entry[key] / log_base for entry in entries for key in _KEYS if key in entry)]), 0.06
    )
    # On a narrow figure, an interval goes under its label and not beside it.
    is_narrow = appearance.width < _MIN_SIDE_BY_SIDE_WIDTH
    left, right, row_height = (12, 12, 38) if is_narrow else (170, 150, 28)
    width, height = appearance.width - left - right, row_height * len(entries) + _HEADING_HEIGHT * len(_ESTIMANDS)
    with c.open_canvas(appearance.width, appearance.title) as canvas:
        frame, y = c.PlotFrame(canvas, left, width, height, limits, (height, 0)), 0
        ticks = (choose_log_ticks if is_ratio else choose_linear_ticks)(*limits, max(3, width // 45))
        frame.draw_ticks("x", *ticks, grid=not is_narrow)
        frame.draw_line([0, 0], [0, height], color=c.GRID_COLOR if is_narrow else c.FAINT_COLOR, linewidth=1.2)
        for estimand, (heading, colour, marker) in _ESTIMANDS.items():
            y += _HEADING_HEIGHT
            canvas.draw_text(8, canvas.top + y - 7, heading, color=colour, weight="bold")
            for entry in (entry for entry in entries if entry["estimand"] == estimand):
                baseline, middle = canvas.top + y + (14 if is_narrow else 18), y + (26 if is_narrow else 14)
                canvas.draw_text(8, baseline, _METHODS[entry["method"]], size=11 if is_narrow else 12)
                style = {"color": c.MUTED_COLOR, "style": "italic"} if "problem" in entry else {}
                canvas.draw_text(
                    appearance.width - 8, baseline, _format_estimate(entry, is_ratio), ha="right", size=11, **style
                )
                if "lower" in entry:
                    interval = [entry["lower"] / log_base, entry["upper"] / log_base]
                    frame.draw_line(interval, [middle] * 2, color=colour, linewidth=2)
                if "coefficient" in entry:
                    point = [entry["coefficient"] / log_base], [middle]
                    frame.draw_line(*point, color=colour, marker=marker, markersize=9, markeredgecolor="white")
                y += row_height
        canvas.top += height + 24
        quantity = comparison["quantity"]
        if is_ratio and quantity.startswith("coefficient of"):
            quantity = f"exponential of the {quantity}"
        level = f"{100 * comparison['confidence']:g}%"
        canvas.draw_paragraph(
            f"{quantity[0].upper()}{quantity[1:]}, with {level} intervals{', on a log axis' * is_ratio}."
        )
        return canvas.render_svg()


def _format_three_digits(value: float) -> str:
    """With trailing zeros, so that 1.80 lines up with 1.77."""
    return f"{value:#.3g}".replace("-", "\N{MINUS SIGN}") if 1e-4 <= abs(value) < 99 else format_tick_number(value)


def _format_estimate(entry: Mapping[str, Any], is_ratio: bool) -> str:
    if "problem" in entry:
        code = entry["problem"].code
        return _PROBLEM_LABELS.get(code, code.replace("_", " "))
    keys = ("ratio", "ratio_lower", "ratio_upper") if is_ratio else _KEYS
    estimate, lower, upper = (_format_three_digits(entry[key]) if key in entry else "∞" for key in keys)
    return f"{estimate} ({lower} to {upper})" if "lower" in entry else estimate
