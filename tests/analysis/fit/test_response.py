"""A fit's response fields are valid input to other requests."""

import pytest
from pytest import approx

from tests.analysis.fit.simulated_fits import simulate_problem


@pytest.mark.parametrize(
    ("family", "options", "hold"),
    [
        ("binomial", {}, {}),
        ("binomial", {"formula": "y ~ x + arm + (1 + x | id)", "sds": (2,), "seed": 3}, {}),
        ("poisson", {"formula": "y ~ x + arm + (1 + x | id)", "sds": (1, 0.5)}, {"var(1|id)": 1, "x": 0.5}),
        ("poisson", {}, {"sd(1|id)": 0}),
        ("poisson", {"random_effects": {"id": {"distribution": "gamma"}}}, {}),
    ],
)
def test_a_response_is_valid_input_to_the_other_operations(client, family, options, hold):
    _, spec, columns = simulate_problem(family, **options)
    data = {"columns": {name: column.tolist() for name, column in columns.items()}}

    def post(path, **request):
        response = client.post(f"/v1/{path}", json={"data": data, **request})
        assert response.status_code == 200, response.text
        return response.json()

    result = post("fit", model=spec.model_dump(exclude_none=True), hold=hold)
    point = {name: result[name] for name in ("model", "parameters")}
    assert post("likelihood", **point)["log_likelihood"] == approx(result["log_likelihood"], abs=1e-4)
    point["parameter_covariance"] = result["parameter_covariance"]
    post("predictions", **point)
    post("attenuation", **point)
