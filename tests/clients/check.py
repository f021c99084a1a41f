"""Generate clients from the OpenAPI document, and run each against a live server.

    python -m tests.clients.check [python] [python-client] [typescript] [r]

Each program uploads the ECG trial, evaluates, fits, predicts and reads a problem, and prints what it got.
That must equal what marglik's own client gets.
"""

import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from benchmarks.live_server import live_server
from marglik import Client, Problem

HERE = Path(__file__).resolve().parent
SCHEMA = HERE.parents[1] / "openapi/openapi.json"
TABLE = HERE.parents[1] / "examples/ecg.csv"
KEY = "key-for-the-generated-clients"
# The generators pin libraries that the service uses too, so they get an environment of their own.
TOOLS = ["openapi-generator-cli==7.29.0", "openapi-python-client==0.29.1", "urllib3", "python-dateutil"]


def run_command(*command):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def run_generator(language, *options):
    run_command("openapi-generator-cli", "generate", "-i", SCHEMA, "-g", language, "-o", language, *options)


def build_python_client():
    run_generator("python")
    return "python", shutil.copy(HERE / "with_openapi_generator.py", "python")


def build_openapi_python_client():
    options = "--config", HERE / "openapi_python_client.yml", "--meta", "none", "--fail-on-warning"
    run_command("openapi-python-client", "generate", "--path", SCHEMA, *options)
    return "python", shutil.copy(HERE / "with_openapi_python_client.py", ".")


def build_typescript_client():
    run_generator("typescript-fetch")
    program = shutil.copy(HERE / "with_typescript_fetch.ts", "typescript-fetch")
    run_command("npm", "install", "--prefix", ".", "--no-audit", "typescript@7", "@types/node@26")
    run_command(
        "node_modules/.bin/tsc", "--strict", "--target", "es2022", "--module", "commonjs", "--types", "node", program
    )
    return "node", Path(program).with_suffix(".js")


def build_r_client():
    run_generator("r", "--library", "httr2", "--package-name", "marglik")
    run_command("R", "CMD", "INSTALL", "--no-docs", "--library=.", "r")
    return "Rscript", HERE / "with_r.R"


CLIENTS = {
    "python": build_python_client,
    "python-client": build_openapi_python_client,
    "typescript": build_typescript_client,
    "r": build_r_client,
}


def compute_expected_results(url):
    model = {"formula": "response ~ treatment + period + (1 | id)", "family": "binomial"}
    parameters = {"(Intercept)": -3, "treatment": 1.23456789, "period": -1, "sd(1|id)": 5}
    with Client(url, KEY) as client:
        data = client.upload(TABLE)
        value = client.likelihood(data, model, parameters, output={"gradient": True})
        fit = client.fit(data, model)
        new = {"columns": {"treatment": [0, 1], "period": [1, 1]}}
        rows = client.predict(new, model, fit["parameters"], parameter_covariance=fit["parameter_covariance"])
        numbers = [value["log_likelihood"], value["gradient"]["sd(1|id)"], fit["parameters"]["treatment"]]
        try:
            client.likelihood(data, model, {"treatment": 1})
        except Problem as problem:
            return [*numbers, rows["rows"]["upper"][1], problem.code]


def main(names):
    failure_count = 0
    with tempfile.TemporaryDirectory() as directory, live_server(api_keys=KEY) as server:
        os.chdir(directory)
        venv.create("tools", with_pip=True)
        os.environ["PATH"] = f"{Path('tools/bin').resolve()}{os.pathsep}{os.environ['PATH']}"
        run_command("pip", "install", "--quiet", *TOOLS)
        *numbers, code = compute_expected_results(server.url)
        for name in names:
            *actual, actual_code = json.loads(run_command(*CLIENTS[name](), server.url, KEY, TABLE))
            agrees = (
                actual_code == code
                and all(map(math.isclose, actual, numbers, strict=False))
                and len(actual) == len(numbers)
            )
            print(f"{name}: {'agrees' if agrees else f'got {actual} {actual_code}, not {numbers} {code}'}")
            failure_count += not agrees
    print(f"{len(names) - failure_count} passed, {failure_count} failed")
    return failure_count


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["python", "python-client", "typescript"]))
