import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import numpy as np
import pytest

from marglik.plots.scales import choose_log_ticks

COLUMN, LEVELS = "<b>$x^$</b>", ["_a & $b$", "]]><script>"]


@pytest.mark.parametrize("kind", ["curves", "estimands", "profile"])
def test_user_text_is_escaped(draw_plot_texts, ecg, kind):
    rows = [line.split(",") for line in ecg["data"]["csv"].split()[1:]]
    data = {"records": [{"id": row[0], COLUMN: LEVELS[int(row[3])], "y": int(row[4])} for row in rows]}
    model = {"formula": f"y ~ `{COLUMN}` + (1 | id)", "family": "binomial", "levels": {COLUMN: LEVELS}}
    term = f"`{COLUMN}`{LEVELS[1]}"
    parameters = {"parameters": {"(Intercept)": -1, term: 1, "sd(1|id)": 2}}
    fields = {"curves": parameters, "estimands": {"term": term}, "profile": parameters | {"parameter": term}}[kind]
    found = draw_plot_texts(kind, {"data": data, "model": model, "title": "$\\frac{$\x00</text>"} | fields)
    assert "$\\frac{$ </text>" in found
    assert {COLUMN, *LEVELS} <= set(found) if kind == "curves" else term in " ".join(found)


@pytest.mark.slow
def test_a_missing_glyph_logs_no_warning():
    script = "from marglik.plots.canvas import open_canvas\n"
    script += "with open_canvas(300, '剂量 खुराक') as canvas: assert '剂量' in canvas.render_svg()"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0 and "Warning" not in process.stderr


def test_concurrent_and_sequential_requests_get_the_same_bytes(client, ecg):
    def draw(title):
        return client.post("/v1/plots/curves", json=ecg | {"title": title, "observed": True}).text

    titles = list("abcd")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(draw, titles * 2)) == list(map(draw, titles)) * 2
    assert len(set(map(draw, titles))) == 4 and matplotlib.rcParams["svg.fonttype"] == "path"


@pytest.mark.slow
def test_the_service_starts_without_matplotlib():
    script = "import sys, marglik.api.app, marglik.api.engine; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(("low", "high"), [(-0.01, 0.02), (-0.3, 1.7), (0.31, 0.32), (-40, 90), (-300, 2000)])
def test_a_log_axis_has_a_few_true_labels(low, high):
    ticks, labels = choose_log_ticks(low, high, 8)
    assert 2 <= len(ticks) <= 9 and low <= min(ticks) and max(ticks) <= high
    logs = [
        np.log10(float(label.partition("e")[0])) + float(label.partition("e")[2].replace("\u2212", "-") or 0)
        for label in labels
    ]
    np.testing.assert_allclose(logs, ticks, atol=1e-9)


def test_a_mean_too_large_for_an_axis_is_refused(get_plot_error, ecg):
    ecg["model"]["family"] = "poisson"
    ecg["parameters"] |= {"(Intercept)": 350, "sd(1|id)": 0}
    assert get_plot_error("curves", ecg)[0] == "invalid_parameters"
