import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import wait_for
from tests.support.wrappers import Fleet

TOKEN = "0123456789abcdef-secret"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture
def dashboard(tmp_path):
    """Starts the command, and gives its address."""
    (tmp_path / "dashboard").mkdir()
    fleet = Fleet(tmp_path / "dashboard")

    def start(url, *options, token=None):
        name = f"dashboard-{len(fleet.processes)}"
        env = {"COORDINATOR_DASHBOARD_TOKEN": token or ""}
        fleet.start(name, "dashboard", "--url", url, "--listen", "127.0.0.1:0", *options, env=env)

        def address():
            return re.search(r"is at (\S+)/", "\n".join(fleet.lines(f"{name}.log")))

        return wait_for(address, 60)[1]

    start.fleet = fleet
    yield start
    fleet.close()
    for log in fleet.folder.glob("*.log"):
        assert TOKEN not in log.read_text() and "Traceback" not in log.read_text()


@pytest.fixture
def page():
    """A tab in Chromium. Nothing that it loads may break a policy, or come from elsewhere."""
    expect.set_options(timeout=60_000)
    program, trouble = shutil.which("chromium"), []
    assert program, "install chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        page = browser.new_page(viewport={"width": 1200, "height": 900})
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on(
            "console", lambda line: "Security Policy" in line.text and trouble.append(line.text)
        )
        page.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or trouble.append(r.url))
        yield page
        browser.close()
    assert not trouble
