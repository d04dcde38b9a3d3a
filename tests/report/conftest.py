"""A headless browser. A page that logs an error or makes a network request fails its test."""

import os
import shutil
import subprocess
from importlib.util import find_spec

import pytest

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
OFFLINE_ARGUMENTS = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)
DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 360, "height": 740}


def skip_or_fail(message):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(message)


@pytest.fixture(scope="module")  # playwright holds the event loop, which other modules need
def browser():
    executable = next(filter(None, map(shutil.which, BROWSERS)), None)
    if not (executable and find_spec("playwright")):
        skip_or_fail("The report tests need chromium on the PATH, and playwright.")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=OFFLINE_ARGUMENTS)


@pytest.fixture
def open_report(browser):
    """Open a file, and check what must hold of every report at phone and desktop widths."""
    context, errors = browser.new_context(viewport=PHONE, offline=True), []
    context.set_default_timeout(30_000)
    context.on("weberror", lambda error: errors.append(str(error.error)))
    context.on("console", lambda message: errors.append(message.text))
    context.on(
        "request",
        lambda request: (
            request.url.startswith(("file:", "data:", "blob:")) or errors.append(request.url)
        ),
    )

    def open_report(path):
        page = context.new_page()
        page.goto(path.as_uri())
        if page.locator("canvas").count():
            page.wait_for_selector("#viewer[data-ready]")
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        page.set_viewport_size(DESKTOP)
        page.evaluate("new Promise(resolve => requestAnimationFrame(() => setTimeout(resolve)))")
        assert "For research, not diagnosis." in page.inner_text("header")
        assert page.locator("[data-chart]:not(:has(svg))").count() == 0
        assert page.locator("b:has-text('\"x\"')").count() == 0  # MARKUP, parsed as markup
        return page

    yield open_report
    context.close()
    assert not errors


@pytest.fixture
def read_pdf(tmp_path):
    """Print a page in DejaVu Sans, a wide font, to `page.pdf`, and return the PDF's text."""
    if not shutil.which("pdftotext"):
        skip_or_fail("The printing tests need pdftotext, from poppler-utils.")

    def read_pdf(page, paper="A4"):
        page.add_style_tag(content='body { font-family: "DejaVu Sans" !important; }')
        page.pdf(path=tmp_path / "page.pdf", format=paper)
        command = ["pdftotext", "-layout", "-enc", "UTF-8", tmp_path / "page.pdf", "-"]
        return subprocess.check_output(command, encoding="utf-8")

    return read_pdf
