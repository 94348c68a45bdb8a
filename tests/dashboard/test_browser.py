"""An on-call shift in a real browser, on a real etcd."""

import os
from contextlib import closing

from playwright.sync_api import expect

from coordinator import Coordinator
from coordinator._servers import Etcd
from coordinator.queue import SqlQueue
from tests.dashboard.conftest import TOKEN
from tests.support import wait_for
from tests.support.shift import ELECTION, Shift


def look(page, name):
    """It must fit a phone. With SCREENSHOTS=FOLDER, the pictures are kept for a person to see."""
    for kind, width in (("phone", 375), ("desk", 1200)):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{kind}.png", full_page=True)


def sign_in(page, address):
    page.goto(address)
    page.get_by_label("Your name").fill("night <b>shift</b>")
    page.get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Elections")).to_be_visible()


def act(page, label, reason="", **fields):
    """By keyboard alone."""
    page.get_by_role("link", name=label).first.focus()
    page.keyboard.press("Enter")
    expect(page.get_by_label("Reason")).to_be_focused()
    page.keyboard.type(reason)
    for text in fields.values():
        page.keyboard.press("Tab")
        page.keyboard.type(text)
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_be_visible()


def test_a_shift(page, dashboard, etcd, namespace, tmp_path):
    with Shift(tmp_path, etcd.url(namespace), ttl="8s") as shift:
        address = dashboard(shift.url, "--controls", token=TOKEN)
        sign_in(page, address)
        heading, main = page.get_by_role("heading", level=1), page.get_by_role("main")
        expect(heading).to_have_text("Nothing needs attention")
        expect(page.get_by_role("row", name=ELECTION)).to_contain_text("host-1")

        # Why did the backup fail? The page learns of it by itself, and keeps the focus.
        page.get_by_role("link", name=ELECTION).focus()
        shift.admin.trigger(ELECTION, "backup", wait=True)
        expect(heading).to_have_text("1 thing needs attention")
        expect(page.get_by_role("link", name=ELECTION, exact=True)).to_be_focused()
        look(page, "overview")
        page.get_by_role("link", name="nightly / backup").click()
        expect(page.locator("pre.stdout")).to_have_text("dumping orders")
        expect(page.locator("pre.stderr")).to_have_text(
            r"disk full \x1b[2J<script>alert(1)</script>"
        )
        look(page, "task")

        # Asking changes nothing, and neither does a refusal.
        page.get_by_role("link", name="Pause backup").click()
        page.get_by_label("For how long").fill("a while")
        page.get_by_role("button", name="Pause").click()
        expect(page.get_by_role("alert")).to_contain_text("bad duration 'a while'")
        look(page, "confirm")
        assert not shift.admin.status(ELECTION).elections[0].tasks[0].paused
        page.get_by_role("link", name="Go back").click()
        act(page, "Pause backup", "disk <i>full</i>", duration="2h")
        expect(main).to_contain_text("by night <b>shift</b> (dashboard): disk <i>full</i>")
        assert shift.admin.status(ELECTION).elections[0].tasks[0].pause.ends
        act(page, "Resume backup")

        # A past slot fails, and then runs again under the same key.
        shift.admin.trigger(ELECTION, "backup", slot=shift.last_slot, wait=True)
        shift.repair()
        act(page, "Run again", "disk mended")
        expect(main).to_contain_text("Last succeeded at")
        _, first, second = shift.fleet.lines("backups")
        assert first == second

        page.goto(f"{address}/elections/{ELECTION}/tasks/export")
        act(page, "Run now export")
        wait_for(lambda: shift.fleet.lines("exports"))
        act(page, "Cancel the run", "too slow")
        expect(page.locator("#runs")).to_contain_text("cancelled")

        page.get_by_role("link", name=ELECTION, exact=True).click()
        act(page, "Cordon host-1", "new disk")
        expect(heading).to_contain_text("host-2 leads")
        act(page, "Uncordon host-1")
        shift.until_queue("host-2", "host-3", "host-1")
        act(page, "Make leader host-1")
        expect(heading).to_contain_text("host-1 leads")

        shift.fleet.processes["host-1"].kill()
        expect(heading).not_to_contain_text("host-1")
        expect(heading).to_contain_text("leads, with token")
        page.get_by_role("link", name="10m").click()
        expect(page.locator("#timeline rect.lost")).to_have_count(1)
        expect(page.locator("#timeline rect.term")).to_have_count(3)
        look(page, "election")
        actions = shift.admin.history(ELECTION).actions
        ours = [each.action for each in actions if each.by == "night <b>shift</b> (dashboard)"]
        expected = "pause resume trigger trigger cancel cordon uncordon handover"
        assert ours == expected.split()


def test_many_tasks_and_a_store_that_goes_away(page, dashboard):
    with Etcd() as etcd, etcd.relay() as relay, Coordinator(etcd.url(), node="a", ttl=60) as co:
        election = co.election("big")
        for number in range(120):
            election.task(manual=True, name=f"task-{number:03}")(print)
        election.wait(60)
        address = dashboard(etcd.url(via=relay))
        page.goto(f"{address}/elections/big")
        rows = page.locator("#tasks tbody tr")
        expect(page.get_by_text("Page 1 of 3 (120 tasks)")).to_be_visible()
        expect(rows).to_have_count(50)
        expect(page.get_by_role("link", name="Pause")).to_have_count(0)
        page.get_by_role("link", name="Next").click()
        expect(rows.first).to_contain_text("task-050")
        page.get_by_role("searchbox").fill(" TASK-11")
        page.keyboard.press("Enter")
        expect(rows).to_have_count(10)

        relay.cut()
        expect(page.get_by_text("The store or database is away")).to_be_visible()
        expect(rows).to_have_count(10)
        look(page, "away")
        relay.reset()
        relay.heal()
        expect(page.get_by_text("The store or database is away")).to_be_hidden()
        dashboard.fleet.processes["dashboard-0"].terminate()
        expect(page.get_by_text("The dashboard does not answer")).to_be_visible()


def test_dead_letters_are_resent_and_discarded(page, dashboard, etcd, namespace, database):
    def fail(message):
        raise ValueError("<script>alert(2)</script>")

    with closing(SqlQueue(database, "mail", attempts=1)) as queue:
        for body in ("<img src=x onerror=alert(3)>", "second"):
            queue.send(body)
            queue.handle(fail)
        sign_in(
            page, dashboard(etcd.url(namespace), "--controls", "--database", database, token=TOKEN)
        )
        page.locator("#attention").get_by_role("link", name="mail").click()
        expect(page.get_by_role("main")).to_contain_text("<img src=x onerror=alert(3)>")
        look(page, "queue")
        for verb, done in (("Discard", "Discarded."), ("Resend", "Resent.")):
            page.get_by_role("link", name=verb).first.click()
            page.get_by_role("button", name=verb).click()
            expect(page.get_by_role("status")).to_have_text(done)
        assert not queue.dead_letters()
        assert queue.receive(10).body == "second" and queue.receive() is None
