"""Diagnostics as a client reads them."""

import json
from pathlib import Path

import pandas as pd

from marglik.analysis.diagnostics import run_diagnostics
from marglik.api.codec import encode_reply
from marglik.api.schemas.diagnostics import DiagnosticsReply
from marglik.language.spec import ModelSpec
from marglik.likelihood.options import Integration
from marglik.tables.inline import read_columns

ECG_MODEL = {"formula": "response ~ treatment + period + (1 | id)", "family": "binomial"}
ECG_FIT = {"(Intercept)": -5.119, "treatment": 1.863, "period": 1.038, "sd(1|id)": 4.943}


def read_example(name):
    return pd.read_csv(Path(__file__).parents[3] / "examples" / name).to_dict("list")


def request_diagnostics(columns, model, parameters, integration=None, **options):
    table, integration = read_columns(columns), Integration(**integration or {})
    text = encode_reply(
        run_diagnostics(table, ModelSpec.model_validate(model), parameters, integration=integration, **options)
    )
    assert b"null" not in text
    DiagnosticsReply.model_validate_json(text)
    return json.loads(text)


def index_findings(reply):
    return {finding["code"]: finding for finding in reply["findings"]}
