import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.playground.pages import visit
from tests.server import serve

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
expect.set_options(timeout=60_000)  # It only turns a hang into a failure.


# Playwright keeps an event loop running in this thread, so it must stop before other tests run.
@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        give_up = pytest.fail if os.environ.get("REQUIRE_BROWSER") else pytest.skip
        give_up("The playground's tests need chromium on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture(scope="module")
def model(browser, tiny):
    """Asks for the browser, so that nothing is started for tests that will be skipped."""
    return tiny()


@pytest.fixture(scope="module")
def server(model, request):
    plugins = request.config.rootpath / "tests/app/plugins.py"
    flags = [f"--plugin={name}={plugins}:{name}" for name in ("fail_at", "slow")]
    with serve(model, "--dtype", "float64", "--cache-tokens", "8192", *flags) as server:
        yield server


@pytest.fixture
def blank_page(browser):
    """Fails a test during which a script raised, in any tab."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, errors = context.new_page(), []
        context.on("weberror", lambda error: errors.append(error.error))
        yield page
        assert not errors


@pytest.fixture
def page(blank_page, server):
    visit(blank_page, server)
    return blank_page
