"""Real Chromium. Each module closes its own, since Playwright's event loop would stop async tests."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.shared import missing

NOTE_POLICY_VIOLATIONS = "addEventListener('securitypolicyviolation', (e) => { throw Error(e.blockedURI) })"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        missing("chromium is not installed, so the status page was NOT tested")
    with sync_playwright() as playwright:
        # No name resolves, so the browser can reach nothing but the loopback addresses that it is given.
        flags = [
            "--disable-background-networking",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def page(browser, request):
    """Any test fails if a script throws, or if the page breaks its own content security policy."""
    errors = []
    with browser.new_context(**getattr(request, "param", {})) as context:
        page = context.new_page()
        page.add_init_script(NOTE_POLICY_VIOLATIONS)
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert errors == []
