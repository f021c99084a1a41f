"""A small fictitious crossover trial, from which every operation's example request is built."""

from typing import Any

_PATTERNS = ["1111", "0100", "0000", "1101", "0110", "0000", "1111", "0101", "1000", "0111", "0001", "1011"]

CSV = "id,treated,y\n" + "".join(
    f"{subject},{visit % 2},{y}\n" for subject, pattern in enumerate(_PATTERNS, 1) for visit, y in enumerate(pattern)
)
MODEL = {"formula": "y ~ treated + (1 | id)", "family": "binomial"}
PARAMETERS = {"(Intercept)": -0.5, "treated": 1.25, "sd(1|id)": 1.5}

MODEL_REQUEST: dict[str, Any] = {"data": {"csv": CSV}, "model": MODEL}
EVALUATION_REQUEST = MODEL_REQUEST | {"parameters": PARAMETERS}
PREDICTION_REQUEST = EVALUATION_REQUEST | {"data": {"columns": {"treated": [0, 1]}}}
