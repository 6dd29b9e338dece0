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
from urllib.parse import urlsplit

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
def delayed(url, seconds, held=None):
    """A forwarded port on which all that is sent, either way, takes so long. While `held` is set, websockets wait."""

    async def carry(reader, writer):
        queue, is_websocket = asyncio.Queue(), False

        async def deliver():
            while (item := await queue.get())[1]:
                await asyncio.sleep(item[0] - time.monotonic())
                while is_websocket and held and held.is_set():
                    await asyncio.sleep(0.02)
                writer.write(item[1])
            writer.close()

        delivering = asyncio.create_task(deliver())
        with suppress(OSError):
            while block := await reader.read(1 << 16):
                is_websocket |= block.startswith(b"HTTP/1.1 101")
                queue.put_nowait((time.monotonic() + seconds, block))
        queue.put_nowait((0, b""))
        await delivering

    async def forward(reader, writer):
        with closing(writer), suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
            await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    async def serve():
        async with await asyncio.start_server(forward, sock=listening):
            await asyncio.to_thread(done.wait)

    listening, done = socket.create_server(("127.0.0.1", 0)), threading.Event()
    thread = threading.Thread(target=lambda: asyncio.run(serve()))
    address = f"http://127.0.0.1:{listening.getsockname()[1]}{urlsplit(url).path}"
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

    def events(self, asset, partition=None):
        """Its materializations and observations, newest first, each with its tags and its metadata's texts."""
        fields = "partition timestamp tags { key value } metadataEntries { label ... on TextMetadataEntry { text } }"
        query = f"""query($key: [String!]!, $partitions: [String!]) {{ assetNodeOrError(assetKey: {{path: $key}}) {{
            ... on AssetNode {{ made: assetMaterializations(partitions: $partitions, limit: 1000) {{ {fields} }}
            noted: assetObservations(partitions: $partitions, limit: 1000) {{ {fields} }} }} }} }}"""
        found = self.graphql(query, key=[asset], partitions=partition and [partition])["assetNodeOrError"]
        events = [
            event
            | {"is_made": kind == "made", "tags": {tag["key"]: tag["value"] for tag in event["tags"]}}
            | {"texts": {entry["label"]: entry.get("text") for entry in event["metadataEntries"]}}
            for kind in found
            for event in found[kind]
        ]
        return sorted(events, key=lambda event: -int(event["timestamp"]))

    def note(self, asset, partition):
        """The state that its last event gives."""
        return next((event["texts"].get("state") for event in self.events(asset, partition)), None) or ""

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
