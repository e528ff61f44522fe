"""Photographs every page, light and dark: `python -m tests.dashboard.screenshots DIRECTORY`."""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import sync_playwright

from tests.dashboard.conftest import QUIET
from tests.dashboard.lively import MARKUP, lively_cluster
from tests.live import program

FLAKY = "seq -f 'reading shard %g' 6; sleep 1; echo 'shard 7: bad checksum' >&2; exit 3"


def play(lively):
    """Teams arrive one by one, and their shares settle as tasks end."""
    for role, weight in {"research": 3, "analytics": 2}.items():
        lively.client.set_role(role, weight=weight)
    lively.submit(MARKUP, "dee", "web", "cpus:1;mem:64", f"echo '{MARKUP}'")
    lively.submit("import-shards", "cy", "analytics", "cpus:1;mem:64", FLAKY, retries=1)
    arrivals = {
        0: ("protein-sweep", "ana", "research", "cpus:4;mem:8G", {"count": 4000}),
        1: ("storefront", "dee", "web", "cpus:2;mem:4G", {"service": {"replicas": 50}}),
        8: ("nightly-etl", "cy", "analytics", "cpus:3;mem:12G", {"count": 3000}),
        18: ("test-matrix", "bo", "ci", "cpus:2;mem:2G", {"count": 2000, "max_running": 90}),
        30: ("genome-assembly", "ana", "research", "cpus:32;mem:200G", {}),
    }
    for second in range(40):
        if second in arrivals:
            *job, fields = arrivals[second]
            lively.submit(*job, **fields)
        for agent in lively.agents:
            for launch_id, shape in agent.running.copy().items():
                if shape["mem"] != 4096_000 and agent.random.random() < 0.08:
                    agent.end(launch_id)
        time.sleep(1)
    lively.client.drain("rack3-07", "kernel upgrade")
    lively.client.drain("rack3-08", "kernel upgrade")


def main(directory):
    with (
        TemporaryDirectory() as scratch,
        lively_cluster(Path(scratch), agents=119) as lively,
        sync_playwright() as playwright,
    ):
        play(lively)
        pages = {name: name for name in ("overview", "agents", "waiting", "jobs", "relations")}
        pages["task"] = f"work?id={lively.jobs['import-shards']}"
        pages["job"] = f"work?id={lively.jobs['nightly-etl']}"
        pages["agent"] = "agent?name=rack3-07"
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)
        for scheme in ("light", "dark"):
            page = browser.new_page(viewport={"width": 1400, "height": 960}, color_scheme=scheme)
            page.on("pageerror", print)
            page.goto(lively.url)
            page.screenshot(path=directory / f"login-{scheme}.png")
            page.goto(f"{lively.url}/#token={lively.token}")
            for name, fragment in pages.items():
                page.wait_for_timeout(200)
                page.goto(f"{lively.url}/#{fragment}")
                page.wait_for_timeout(700)
                page.screenshot(path=directory / f"{name}-{scheme}.png")
            page.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
