"""The dashboard, in headless Chromium. With SCREENSHOTS=DIR it saves a picture of each page."""

from __future__ import annotations

import os
import re
import shutil
import unittest

from cluster import Cluster, wait_until
from playwright.sync_api import Locator, expect, sync_playwright
from scenes import CONFIG, add_silent_nodes, make_busy, shell

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
expect.set_options(timeout=60_000)


class InBrowser(unittest.TestCase):
    """Fails a test whose page throws, opens an alert, breaks its policy or loads from elsewhere."""

    @classmethod
    def setUpClass(cls) -> None:
        cls.cluster = Cluster(CONFIG)
        cls.addClassCleanup(cls.cluster.close)
        playwright = sync_playwright().start()
        cls.addClassCleanup(playwright.stop)
        cls.browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        cls.addClassCleanup(cls.browser.close)

    def setUp(self) -> None:
        self.page = self.browser.new_page(viewport={"width": 1360, "height": 860})
        self.addCleanup(self.page.close)
        faults: list[str] = []
        own = self.cluster.url
        self.page.on("pageerror", lambda error: faults.append(str(error)))
        self.page.on("dialog", lambda dialog: faults.append(dialog.message))
        self.page.on("console", lambda it: "Policy" in it.text and faults.append(it.text))
        self.page.on("request", lambda it: it.url.startswith(own) or faults.append(it.url))
        self.addCleanup(lambda: self.assertEqual(faults, []))

    def open(self, place: str, heading: str, token: str | None = None) -> None:
        if token or not self.page.url.startswith(self.cluster.url):
            self.page.goto(f"{self.cluster.url}/#token={token}" if token else self.cluster.link)
            expect(self.page.locator("h1")).to_have_text("Cluster")
        self.page.goto(f"{self.cluster.url}/#/{place}")
        expect(self.page.locator("h1")).to_have_text(heading)

    def section(self, name: str) -> Locator:
        return self.page.get_by_role("region", name=name, exact=True)

    def screenshot(self, name: str) -> None:
        if folder := os.environ.get("SCREENSHOTS"):
            self.page.screenshot(path=f"{folder}/{name}.png", full_page=True)


class Busy(InBrowser):
    @classmethod
    def setUpClass(cls) -> None:
        super().setUpClass()
        cls.apps = make_busy(cls.cluster)

    def test_signing_in_by_link_and_by_hand_and_out_by_revocation(self) -> None:
        page = self.page
        self.open("", "Cluster")
        self.assertNotIn(self.cluster.token, page.url)
        page.get_by_role("button", name="Sign out").click()
        page.get_by_label("Token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.locator("main .error")).to_contain_text("not one of this cluster's")
        self.screenshot("sign-in")
        issued = self.cluster.call("POST", "/v1/admin/tokens", {"role": "viewer"})
        page.get_by_label("Token").fill(f" {issued['token']} ")
        page.keyboard.press("Enter")
        expect(page.locator("header")).to_contain_text("viewer")
        self.open(f"apps/{self.apps['sweep']}", "sweep")
        expect(page.get_by_role("button", name="Kill")).to_have_count(0)
        self.cluster.call("DELETE", f"/v1/admin/tokens/{issued['id']}")
        expect(page.locator("main .error")).to_contain_text("was revoked")

    def test_the_cluster_page_updates_and_works_by_keyboard_in_both_themes(self) -> None:
        page = self.page
        self.open("", "Cluster")
        expect(page.locator(".rack")).to_have_count(10)
        expect(page.locator(".chart path.cpu").first).to_have_attribute("d", re.compile("L"))
        cell = page.get_by_title(re.compile("^worker00150:"))
        expect(cell).to_have_attribute("data-heat", "0")
        ask = {"id": "all", "nodes": ["worker00150"], "resources": {"cpu": 32}}
        page.locator(".cells a").first.focus()
        self.cluster.submit("late", ask)
        expect(cell).to_have_attribute("data-heat", "5")

        backgrounds = set()
        for theme in ["Dark", "Light"]:
            page.get_by_role("button", name=f"{theme} theme").press("Enter")
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
            self.screenshot(f"cluster-{theme.lower()}")
        self.assertEqual(len(backgrounds), 2)

        page.keyboard.press("/")
        for key in ["Tab", "Tab", "ArrowDown", "ArrowRight", "Enter"]:
            page.keyboard.press(key)
        expect(page.locator("h1")).to_have_text("node4")

    def test_queues_are_a_tree_with_use_against_guarantee_and_maximum(self) -> None:
        self.open("queues", "Queues")
        names = self.page.locator(".branch a")
        expect(names).to_have_text(["default", "prod", "etl", "web", "research"])
        web = self.cluster.get("/v1/queues/web")
        held, guaranteed, most = (web[it]["cpu"] for it in ["allocated", "guaranteed", "max"])
        label = f"{held:,} held, {guaranteed:,} guaranteed, {most:,} at most"
        expect(self.page.get_by_role("img", name=label)).to_be_visible()
        self.screenshot("queues")
        self.page.get_by_label("Find queues").fill("ET")
        expect(names).to_have_text(["prod.etl"])
        names.click()
        expect(self.page.locator("tbody tr")).to_have_count(2)

    def test_usage_is_plotted_by_day_for_users_and_queues(self) -> None:
        self.open("usage", "Usage")
        totals = self.cluster.get("/v1/usage")["items"]
        users = {it["user"] for it in totals if it["resource_seconds"]["cpu"] > 0}
        names = self.section("Those who have held most").locator("td.text")
        expect(names).to_have_count(len(users))
        self.assertEqual(set(names.all_inner_texts()), users)
        lines = self.page.get_by_role("img", name="CPU-hours").locator(".line")
        expect(lines).to_have_count(1 + min(4, len(users)))
        self.screenshot("usage")
        self.page.get_by_label("Add up by").select_option("queue")
        expect(names.filter(has_text="prod.web")).to_have_count(1)

    def test_an_application_shows_requests_waits_containers_and_live_logs(self) -> None:
        self.open("apps", "Applications")
        self.screenshot("apps")
        self.page.get_by_role("link", name="nightly-etl").click()
        maps = self.section("Requests").get_by_role("row", name="maps-3")
        expect(maps).to_contain_text(re.compile("5 of 5.*4 node, 1 rack"))
        expect(self.section("Why it waits")).to_contain_text(re.compile("reduce.*too small"))
        expect(self.section("Containers").locator(".run[data-state=succeeded]")).to_have_count(10)
        log = self.page.get_by_role("log")
        expect(log).to_have_text("waiting for maps\n")
        (self.cluster.path / "go").touch()
        expect(log).to_contain_text("merged")
        self.screenshot("app")
        self.section("Containers").get_by_role("link").nth(2).click()
        expect(log).to_contain_text("reading split")

    def test_a_node_shows_who_holds_each_core_and_gpu_to_those_who_may_know(self) -> None:
        def holders(text: str) -> Locator:
            return self.section("Topology").get_by_role("img", name=re.compile(text))

        self.open("nodes/gpu1", "gpu1")
        expect(holders("^Thread.*held by train-ranker")).to_have_count(2)
        expect(holders("^GPU.*held by train-ranker")).to_have_count(2)
        expect(holders("^GPU.*held by embed-images")).to_have_count(2)
        self.screenshot("node")
        self.open("nodes/gpu1", "gpu1", self.cluster.token_of("dave"))
        expect(holders("^GPU.*held by another user")).to_have_count(2)
        expect(self.page.locator("main")).not_to_contain_text("carol")
        self.open(f"apps/{self.apps['train-ranker']}", "This cannot be shown")

    def test_kill_and_drain_ask_first(self) -> None:
        page, app = self.page, self.cluster.submit("doomed")
        self.open(f"apps/{app}", "doomed")
        for dismissal in ["Escape", "Enter"]:
            page.get_by_role("button", name="Kill…").press("Enter")
            expect(page.get_by_role("dialog")).to_contain_text("Kill doomed?")
            page.keyboard.press(dismissal)
            expect(page.get_by_role("dialog")).to_be_hidden()
        self.assertEqual(self.cluster.get(f"/v1/apps/{app}")["state"], "running")
        page.get_by_role("button", name="Kill…").press("Enter")
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.locator(".heading .badge")).to_have_text("killed")

        self.open("nodes/worker00159", "worker00159")
        page.get_by_role("button", name="Drain…").click()
        page.get_by_label("Stop what is left after").fill("soon")
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog")).to_contain_text("not a duration")
        self.screenshot("drain")
        self.assertIsNone(self.cluster.get("/v1/nodes/worker00159")["drain"])
        page.get_by_label("Stop what is left after").fill("10m")
        page.keyboard.press("Enter")
        expect(page.locator(".heading .badge")).to_have_text("drained")

    def test_users_text_stays_text(self) -> None:
        ask = {"id": "x", "nodes": ["node1"], "launch": shell(f"echo '{MARKUP}'; sleep 600")}
        app = self.cluster.submit(MARKUP, ask, tags=[MARKUP], type=MARKUP)
        self.cluster.call("PUT", "/v1/nodes/node1/labels", {"note": MARKUP})
        self.open("nodes/node1", "node1")
        expect(self.page.get_by_text(MARKUP)).to_have_count(2)
        self.open(f"apps/{app}", MARKUP)
        expect(self.page.get_by_role("log")).to_contain_text(MARKUP)
        self.cluster.call(
            "POST", f"/v1/apps/{app}/finish", {"status": "failed", "diagnostics": MARKUP}
        )
        expect(self.page.get_by_text(MARKUP)).to_have_count(5)
        expect(self.page.locator("main img")).to_have_count(0)

    def test_the_focus_stays_on_an_application_as_the_list_shifts(self) -> None:
        self.open("apps", "Applications")
        self.page.get_by_role("link", name="sweep").focus()
        self.cluster.submit("newcomer")
        expect(self.page.get_by_role("link", name="newcomer")).to_be_visible()
        self.page.keyboard.press("Enter")
        expect(self.page.locator("h1")).to_have_text("sweep")

    def test_an_outage_is_said_and_then_passes(self) -> None:
        self.open("nodes", "Nodes")
        self.page.context.set_offline(True)
        expect(self.page.locator("#notice")).to_contain_text("Not up to date")
        expect(self.page.locator("tbody tr")).to_have_count(50)
        self.page.context.set_offline(False)
        expect(self.page.locator("#notice")).to_be_empty()


class Jobs(InBrowser):
    @classmethod
    def setUpClass(cls) -> None:
        super().setUpClass()
        cls.cluster.add_node("big1", "--label=partition=big", "--resources=cpu:10;memory:8GiB")

    def submit(self, name: str, groups: str) -> str:
        (self.cluster.path / f"{name}.toml").write_text(f'name = "{name}"\n{groups}')
        return self.cluster.creel("submit", f"{name}.toml").strip()

    def test_partitions_are_summed_and_choose_queues_and_nodes(self) -> None:
        page = self.page
        ask = {"id": "x", "count": 3, "partition": "big", "resources": {"cpu": 2}}
        self.cluster.submit("pooled", ask, queue="research")
        self.open("", "Cluster")
        row = self.section("Partitions").get_by_role("row", name="big")
        expect(row).to_contain_text("6 of 10")
        self.screenshot("partitions")
        page.get_by_label("Partition", exact=True).select_option("big")
        expect(page.locator(".cells b")).to_have_text(["big1"])
        row.get_by_role("link", name="big").click()
        expect(page.get_by_role("img", name="6 held, 2.5 guaranteed, 6 at most")).to_be_visible()
        self.screenshot("queues-in-partition")
        self.open("nodes?partition=big", "Nodes")
        expect(page.locator("tbody a")).to_have_text(["big1"])
        page.locator("tbody a").click()
        expect(self.section("About")).to_contain_text(
            re.compile("Serves.*user.*Capabilities.*freeze")
        )

    def test_a_service_shows_its_url_and_usage_and_only_a_web_address_is_a_link(self) -> None:
        groups = f"""[[groups]]
            name = "web"
            restart = "always"
            resources = {{ cpu = 0.5, memory = "256MiB", ports = 1 }}
            command = ["python3", "-c", "import time; held = b'x' * (64 << 20); time.sleep(600)"]
            discovery.url = "http://@node.address@:@container.ports.0@/"
            discovery.script = "javascript:alert(1)"
            discovery.note = "{MARKUP}"
        """
        self.open(f"apps/{self.submit('site', groups)}", "site")
        services = self.section("Services")
        link = services.get_by_role("link", name="http://127")
        expect(link).to_have_attribute("href", re.compile(r"^http://127\.0\.0\.1:\d+/$"))
        for text in ["javascript:alert(1)", MARKUP]:
            expect(services.get_by_role("cell", name=text)).to_be_visible()
            expect(services.get_by_role("link", name=text)).to_have_count(0)
        row = self.section("Containers").get_by_role("row", name="web[0]")
        expect(row).to_contain_text(re.compile(r"CPU, [6-9]\d MiB"))
        self.screenshot("service")

    def test_a_job_shows_its_tasks_and_who_holds_the_room_that_they_wait_for(self) -> None:
        only = {"nodes": ["node4"], "relax_locality": False}
        self.cluster.submit("hog", {"id": "x", "resources": {"cpu": 3}, **only}, queue="etl")
        groups = """queue = "etl"
            [[groups]]
            name = "quick"
            count = 2
            command = ["true"]
            [[groups]]
            name = "slow"
            resources = { cpu = 3 }
            nodes = ["node4"]
            relax_locality = false
            command = ["true"]
        """
        self.open(f"apps/{self.submit('steps', groups)}", "steps")
        counts = "0 running, 1 waiting, 2 done, 0 failed"
        expect(self.page.locator(".facts")).to_contain_text(counts)
        expect(self.section("Containers")).to_contain_text("quick[1]")
        expect(self.section("Why it waits").get_by_role("link", name="hog")).to_be_visible()
        self.screenshot("job")
        self.open("apps", "Applications")
        expect(self.page.get_by_role("row", name="steps")).to_contain_text(counts)


class Large(InBrowser):
    def test_ten_thousand_nodes_are_mapped_paged_and_searched(self) -> None:
        page = self.page
        add_silent_nodes(self.cluster, 10_000, 40)
        racks = [f"/row{it:03}" for it in range(0, 250, 3)]
        app = self.cluster.submit(
            "wide", {"id": "x", "count": 6000, "racks": racks, "resources": {"cpu": 9}}
        )
        wait_until("it is granted", lambda: self.cluster.get(f"/v1/apps/{app}")["outstanding"] == 0)
        self.open("", "Cluster")
        expect(page.locator(".cells a")).to_have_count(10_004)
        self.screenshot("large")
        page.get_by_label("Find nodes or racks").fill("worker0999")
        expect(page.locator(".cells a")).to_have_count(10)

        self.open("nodes", "Nodes")
        page.get_by_role("button", name="Next").click()
        expect(page.locator("tbody a").first).to_have_text("worker00046")
        self.screenshot("nodes")
        page.get_by_role("button", name="Previous").click()
        expect(page.locator("tbody a").first).to_have_text("node1")
        page.keyboard.press("/")
        page.keyboard.type("ROW249")
        expect(page.locator("tbody tr")).to_have_count(40)
