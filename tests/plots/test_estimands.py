import re
import xml.etree.ElementTree as xml

import numpy as np
import pytest


@pytest.mark.parametrize("width", [720, 320])
def test_each_method_has_its_ratio_or_its_reason(draw_plot_texts, ecg, width):
    labels = draw_plot_texts(
        "estimands",
        {"data": ecg["data"], "model": ecg["model"], "term": "treatment", "intervals": "wald", "width": width},
    )
    assert labels[labels.index("Mixed model") + 1] == "6.44 (1.05 to 39.6)"
    assert labels[labels.index("Conditional logistic") + 1] == "infinite"
    assert labels[labels.index("GEE") + 1].startswith("1.77 ")


def test_an_interval_is_drawn_at_its_axis_coordinates(client, ecg):
    request = {"data": ecg["data"], "model": ecg["model"], "term": "treatment", "intervals": "wald"}
    svg = xml.fromstring(client.post("/v1/plots/estimands", json=request).content)
    x_by_label = {node.text: float(node.get("x")) for node in svg.findall(".//{*}text") if node.get("x")}
    bar = next(path for path in svg.findall(".//{*}path") if "#d55e00; stroke-width: 2" in path.get("style", ""))
    ends = np.array(re.findall(r"[ML] (\S+)", bar.get("d")), float)
    np.testing.assert_allclose(
        10 ** ((ends - x_by_label["1"]) / (x_by_label["10"] - x_by_label["1"])), [1.047, 39.6], rtol=2e-3
    )


def test_a_difference_has_a_linear_axis(draw_plot_texts, ecg):
    model = ecg["model"] | {"link": "probit"}
    labels = draw_plot_texts(
        "estimands", {"data": ecg["data"], "model": model, "term": "treatment", "intervals": "wald"}
    )
    assert "Coefficient of treatment (event: response = 1), with 95% intervals." in " ".join(labels) and "0" in labels
