import json
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def test_the_first_call_gives_the_reply_that_is_shown(server_url):
    text = (ROOT / "README.md").read_text()
    call = re.search(r"```sh\n(curl .*?)```", text, re.DOTALL)[1].replace("http://127.0.0.1:8000", server_url)
    expected = json.loads(re.search(r"```json\n(.*?)```", text, re.DOTALL)[1])
    reply = json.loads(subprocess.run(["sh", "-c", call], cwd=ROOT, check=True, capture_output=True).stdout)
    assert reply.keys() == expected.keys()
    assert reply["log_likelihood"] == pytest.approx(expected["log_likelihood"], abs=1e-9)
    assert reply["error_estimate"] == pytest.approx(expected["error_estimate"], rel=0.01)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
