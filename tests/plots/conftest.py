import xml.etree.ElementTree as xml
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def ecg():
    """The trial at its maximum."""
    return {
        "data": {"csv": (EXAMPLES / "ecg.csv").read_text()},
        "model": {"formula": "response ~ treatment + period + (1 | id)", "family": "binomial"},
        "parameters": {"(Intercept)": -5.1191, "treatment": 1.8631, "period": 1.0376, "sd(1|id)": 4.9432},
    }


@pytest.fixture
def draw_plot_texts(client):
    """Draws a plot, and returns the texts in it."""

    def draw(kind, request):
        reply = client.post(f"/v1/plots/{kind}", json=request)
        assert reply.status_code == 200, reply.text
        assert reply.headers["content-type"].startswith("image/svg+xml")
        return [node.text for node in xml.fromstring(reply.content).findall(".//{*}text")]

    return draw


@pytest.fixture
def get_plot_error(client):
    """Asks for a plot, and returns its problem's code and pointer."""

    def post_plot(kind, request):
        problem = client.post(f"/v1/plots/{kind}", json=request).json()
        return problem["code"], problem["errors"][0]["pointer"]

    return post_plot
