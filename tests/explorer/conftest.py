import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.live_server import live_server

KEY = "a-key-for-the-tests"
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the page's tests need chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def open_page(browser):
    """A function that opens a URL. A script error, a policy violation or a request to another host fails the test."""
    context, errors = browser.new_context(permissions=["clipboard-read", "clipboard-write"]), []

    def open_at(url):
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Security Policy" in message.text and errors.append(message.text))
        page.on(
            "request", lambda request: request.url.removeprefix("blob:").startswith(url) or errors.append(request.url)
        )
        page.goto(url)
        return page

    yield open_at
    context.close()
    assert not errors


@pytest.fixture
def page(open_page, server_url):
    page = open_page(server_url)
    expect(page.locator("#curves-plot img")).to_be_visible()
    return page


@pytest.fixture(scope="module")
def server_with_key(browser):
    """A server that requires an API key, and that key."""
    with live_server(api_keys=KEY) as server:
        yield server, KEY
