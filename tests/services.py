"""Real servers for the slow tests, on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import urllib.request
from contextlib import contextmanager, suppress

from tests.world import COMMAND, wait_until


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(command, **options):
    """A process in its own group, all of which ends with the block."""
    process = subprocess.Popen(list(map(str, command)), start_new_session=True, **options)
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Ui:
    def __init__(self, port, process):
        self.process = process
        self.url = f"http://127.0.0.1:{port}"

    def graphql(self, query, **variables):
        body = json.dumps({"query": query, "variables": variables}).encode()
        request = urllib.request.Request(f"{self.url}/graphql", body, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=600) as response:
            answer = json.load(response)
        assert "errors" not in answer, answer
        return answer["data"]

    def assets(self):
        return {
            node["assetKey"]["path"][0] for node in self.graphql("{ assetNodes { assetKey { path } } }")["assetNodes"]
        }

    def runs(self):
        found = self.graphql("{ runsOrError { ... on Runs { results { id jobName status tags { key value } } } } }")
        return [run | {"tags": {t["key"]: t["value"] for t in run["tags"]}} for run in found["runsOrError"]["results"]]

    def partitions(self):
        return self.graphql('{ assetNodeOrError(assetKey: {path: ["shard"]}) { ... on AssetNode { partitionKeys } } }')[
            "assetNodeOrError"
        ]["partitionKeys"]

    def materialized(self):
        """The partitions that count as materialized, by asset."""
        query = """{ assetNodes { assetKey { path } assetPartitionStatuses {
            ... on DefaultPartitionStatuses { materializedPartitions } } } }"""
        nodes = self.graphql(query)["assetNodes"]
        return {n["assetKey"]["path"][-1]: set(n["assetPartitionStatuses"]["materializedPartitions"]) for n in nodes}

    def backfill(self, assets, partitions):
        parameters = {"assetSelection": [{"path": [asset]} for asset in assets], "partitionNames": partitions}
        query = """mutation($p: LaunchBackfillParams!) {
            launchPartitionBackfill(backfillParams: $p) { ... on LaunchBackfillSuccess { backfillId } } }"""
        return self.graphql(query, p=parameters)["launchPartitionBackfill"]["backfillId"]

    def backfill_ended(self, backfill_id):
        query = (
            "query($id: String!) { partitionBackfillOrError(backfillId: $id) { ... on PartitionBackfill { status } } }"
        )
        status = self.graphql(query, id=backfill_id)["partitionBackfillOrError"]["status"]
        return status if status.startswith(("COMPLETED", "FAILED")) else None


@contextmanager
def served(command=(*COMMAND, "ui"), **options):
    port = free_port()
    with running([*command, "--port", port], **options) as process:
        wait_until(lambda: process.poll() is not None or accepts(port))
        assert process.poll() is None
        ui = Ui(port, process)
        wait_until(ui.assets)
        yield ui


@contextmanager
def browser():
    """A page in headless Chromium that can reach no other host."""
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "install Chromium"
    arguments = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    expect.set_options(timeout=600_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=arguments).new_page()
        page.set_viewport_size({"width": 1500, "height": 950}), page.set_default_timeout(600_000)
        yield page
