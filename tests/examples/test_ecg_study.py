import math
import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "ecg_study.py"


def test_the_study_runs_from_the_table_to_the_report(server_url):
    report = subprocess.run([sys.executable, SCRIPT, server_url], capture_output=True, text=True, check=True).stdout
    assert "Maximum log-likelihood: -68.1302" in report
    assert "the odds ratio for treatment (event: response = 1) is 6.44" in report
    assert "the odds ratio for treatment (event: response = 1) is 1.77" in report
    assert "none has the responses (1, 0)" in report
    assert re.search(r"mixed_model +6\.44 +5\.18", report)
    # Conditioning on each sequence's discordant pairs, 6 : 0.25 and 4 : 2, has a closed form.
    probed = re.search(r"conditional_logistic +no_finite_estimate +(\S+)", report)[1]
    assert float(probed) == pytest.approx(math.sqrt(6 / 0.25 * 4 / 2), abs=0.005)
