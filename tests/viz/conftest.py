import shutil

import pytest


@pytest.fixture(scope="module")
def chromium():
    return shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("No Chromium")


@pytest.fixture(scope="module")
def browser(chromium):
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens a view, or some HTML, and fails on any console error or request."""
    page, faults = browser.new_page(has_touch=True), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on(
        "request", lambda request: request.url.startswith("http") and faults.append(request.url)
    )

    def open_(view, width=1280):
        page.set_viewport_size({"width": width, "height": 800})
        file = tmp_path / "view.html"
        file.write_text(view, encoding="utf-8") if isinstance(view, str) else view.write_html(file)
        page.goto(file.as_uri())
        return page

    yield open_
    page.close()
    assert faults == []
