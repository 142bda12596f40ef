"""The playground in Chromium, with nothing compiled beforehand."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from playwright.sync_api import Page, sync_playwright

from benchmarks.timing import Result


@contextmanager
def opened() -> Iterator[Page]:
    with tempfile.TemporaryDirectory() as cache, sync_playwright() as playwright:
        command, environment = [sys.executable, "-m", "jaxffn", "play"], {"XDG_CACHE_HOME": cache}
        server = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment)
        try:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1360, "height": 900})
            page.goto(server.stdout.readline().split()[-1].decode())
            page.wait_for_function("() => state?.settled")
            yield page
        finally:
            server.terminate()
            server.wait()


def measure() -> Iterator[Result]:
    if not shutil.which("chromium"):
        return

    def until(condition: str, action: Callable[[], object]) -> float:
        start = time.perf_counter()
        action()
        page.wait_for_function(f"() => {condition}")
        return time.perf_counter() - start

    with opened() as page:
        page.evaluate("""() => {
            const draw = Scene.prototype.draw;
            window.pictures = 0;
            Scene.prototype.draw = function (frame) { window.pictures++; draw.call(this, frame) };
        }""")
        separated = until("Math.min(...state.accuracy) >= 0.97", lambda: page.click("#play"))
        pictures = page.evaluate("pictures") / separated
        choose = page.locator("#learning_rate").select_option
        rate = until("state.settings.learning_rate === 0.03", lambda: choose("0.03"))
        shape = until("scene.layout.tiers.length === 5", lambda: page.click("#more"))
    yield Result("play: spirals separated", "97% of all rows right", separated, 3, True, " s")
    yield Result("play: pictures a second", "", pictures, 20, False, "")
    yield Result("play: a new learning rate", "", rate, 0.2, True, " s")
    yield Result("play: a new shape", "a third hidden layer", shape, 2, True, " s")
