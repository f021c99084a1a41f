import json
import os
import subprocess
import sys

import pytest

from marglik.api import examples
from marglik.cli import main


@pytest.fixture
def run_command(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("os.environ", {"MARGLIK_DATA_DIR": str(tmp_path / "tables")})

    def run_command(operation, request, *options):
        (file := tmp_path / "request.json").write_text(json.dumps(request))
        return main(["run", operation, str(file), *map(str, options)]), *capsys.readouterr()

    return run_command


def test_run_gives_the_servers_reply(run_command, client):
    status, out, _ = run_command("likelihood", examples.EVALUATION_REQUEST)
    assert (status, json.loads(out)) == (0, client.post("/v1/likelihood", json=examples.EVALUATION_REQUEST).json())


def test_run_takes_its_table_from_a_file(run_command, tmp_path):
    (table := tmp_path / "table.csv").write_text(examples.CSV)
    status, out, _ = run_command("model", {"model": examples.MODEL}, "--data", table)
    assert (status, json.loads(out)["n_observations"]) == (0, 48)
    assert not (tmp_path / "tables").exists()


def test_a_problem_goes_to_standard_error(run_command):
    status, out, err = run_command("likelihood", examples.MODEL_REQUEST)
    assert (status, out, json.loads(err)["code"]) == (1, "", "invalid_parameters")


def test_an_unknown_operation_lists_the_known_ones(run_command):
    status, _, err = run_command("likelihoods", {})
    assert (status, "likelihood/batch" in err) == (2, True)


def test_serve_refuses_an_open_address_without_keys(run_command, capsys, monkeypatch):
    monkeypatch.setattr("marglik.api.server.serve", lambda settings: pytest.fail("it started"))
    assert main(["serve", "--host", "0.0.0.0"]) == 2
    assert "MARGLIK_API_KEYS" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("imports", "excluded_module"),
    [
        ("marglik.cli", "numpy"),
        ("marglik.api.server", "numba"),
        ("marglik; marglik.Client", "numba"),
    ],
)
def test_entry_points_defer_slow_imports(imports, excluded_module):
    subprocess.run(
        [sys.executable, "-c", f"import sys, {imports}; assert '{excluded_module}' not in sys.modules"], check=True
    )


@pytest.mark.slow
def test_a_run_in_its_own_process_imports_only_what_it_uses():
    command = [sys.executable, "-X", "importtime", "-m", "marglik", "run", "likelihood", "-"]
    process = subprocess.run(
        command, input=json.dumps(examples.EVALUATION_REQUEST), capture_output=True, text=True, check=True
    )
    assert json.loads(process.stdout)["n_subjects"] == 12
    assert [name in process.stderr for name in ("numba.core", "scipy.optimize")] == [True, False]


def run_with_cache_log(*arguments, **options):
    """Run Python with `arguments`, and return its output with Numba's cache log."""
    environment = os.environ | {"NUMBA_DEBUG_CACHE": "1"}
    return subprocess.check_output([sys.executable, *arguments], env=environment, text=True, **options)


@pytest.mark.slow
def test_a_run_loads_only_the_kernels_that_it_uses():
    log = run_with_cache_log("-m", "marglik", "run", "likelihood", "-", input=json.dumps(examples.EVALUATION_REQUEST))
    assert [name in log for name in ("interpreter.", "dispatch.", "woodbury")] == [True, False, False]


@pytest.mark.slow
def test_warming_up_leaves_no_kernel_for_a_request_to_load():
    script = """
import importlib, pkgutil, marglik
from marglik.analysis.warm_up import load_kernels, warm_up
warm_up()
print("ready")
for module in pkgutil.walk_packages(marglik.__path__, "marglik."):
    module.name.endswith("__main__") or importlib.import_module(module.name)
load_kernels()
"""
    log = run_with_cache_log("-c", script)
    assert "dispatch." in log and log.endswith("ready\n")
