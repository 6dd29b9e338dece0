"""Real servers for the slow tests, on loopback."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import closing, contextmanager, suppress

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


@contextmanager
def delayed(url, seconds):
    """A forwarded port on which all that is sent, either way, takes so long."""

    async def carry(reader, writer):
        queue = asyncio.Queue()

        async def deliver():
            while (item := await queue.get())[1]:
                await asyncio.sleep(item[0] - time.monotonic())
                writer.write(item[1])
            writer.close()

        delivering = asyncio.create_task(deliver())
        with suppress(OSError):
            while block := await reader.read(1 << 16):
                queue.put_nowait((time.monotonic() + seconds, block))
        queue.put_nowait((0, b""))
        await delivering

    async def forward(reader, writer):
        with closing(writer), suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
            await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    async def serve():
        async with await asyncio.start_server(forward, sock=listening):
            await asyncio.to_thread(done.wait)

    listening, done = socket.create_server(("127.0.0.1", 0)), threading.Event()
    thread = threading.Thread(target=lambda: asyncio.run(serve()))
    address = f"http://127.0.0.1:{listening.getsockname()[1]}"
    thread.start()
    try:
        yield address
    finally:
        done.set(), thread.join()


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

    def materialized(self, status="materialized"):
        """The partitions that count as materialized, or as failed, by asset."""
        query = """{ assetNodes { assetKey { path } assetPartitionStatuses {
            ... on DefaultPartitionStatuses { materializedPartitions failedPartitions } } } }"""
        found = {n["assetKey"]["path"][-1]: n["assetPartitionStatuses"] for n in self.graphql(query)["assetNodes"]}
        others = {asset: found[asset]["failedPartitions"] if status != "failed" else () for asset in found}
        return {asset: set(found[asset][f"{status}Partitions"]).difference(others[asset]) for asset in found}

    def notes(self, asset, partition=None):
        """The materializations that its pane can show."""
        query = """query($key: [String!]!, $partitions: [String!]) { assetNodeOrError(assetKey: {path: $key}) {
            ... on AssetNode { assetMaterializations(partitions: $partitions) { description } } } }"""
        found = self.graphql(query, key=[asset], partitions=partition and [partition])
        return found["assetNodeOrError"]["assetMaterializations"]

    def terminate(self, run):
        self.graphql("mutation($id: String!) { terminateRun(runId: $id) { __typename } }", id=run["id"])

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
