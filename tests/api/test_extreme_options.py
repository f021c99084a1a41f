"""Every real-valued option, at extreme float values, gets a result or a problem with status 422."""

import pytest

from marglik.api.operations import OPERATIONS

OPTIONS = [
    pytest.param(operation, name, nested_name, id=f"{operation.name}-{nested_name or name}")
    for operation in OPERATIONS
    for name, nested_name in [
        ("integration", "tolerance"),
        ("integration", "total_tolerance"),
        ("confidence", None),
        ("between_subject", None),
    ]
    if name in operation.request.model_fields and operation.reply
]


@pytest.mark.parametrize(("operation", "name", "nested_name"), OPTIONS)
def test_extreme_values_cause_no_internal_error(client, operation, name, nested_name):
    for value in 5e-324, 1 - 2**-53, 1e308:
        reply = client.post(
            operation.path, json=operation.example | {name: {nested_name: value} if nested_name else value}
        )
        assert reply.status_code in (200, 422), value


@pytest.mark.parametrize("marginalized", [False, True])
def test_attenuation_by_a_variance_that_overflows(client, marginalized):
    model = {"formula": "y ~ x + (1 | id)", "family": "binomial", "marginalized": marginalized}
    parameters = {"(Intercept)": -0.5, "x": 1.25, "sd(1|id)": 1e155}
    reply = client.post("/v1/attenuation", json={"model": model, "parameters": parameters})
    assert (reply.status_code, reply.json()["code"]) == (422, "invalid_parameters")
