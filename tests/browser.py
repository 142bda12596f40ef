"""Chromium, for the tests of the report and the playground."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")


@contextmanager
def visit(url, width):
    """Gives the page and the URLs that it asks for. It may not log, fail or open a dialog."""
    trouble, requests = [], []
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": width, "height": 800})
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: trouble.append(what))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        yield page, requests
        browser.close()
    assert not trouble
