"""ClipLoader against webdataset on one bucket, with 30 ms of delay a request."""

import itertools
import json
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import webdataset
import zstandard

from benchmarks.common import COMMAND, CORES, DATA, exported_home, heading, measure, spread
from pointworld_assets import ClipLoader
from pointworld_assets.training.opening import WHOLE, CompletionMarker, IndexSummary
from tests.folders import numbered_folder
from tests.s3 import BUCKET, NO_CLOUD, Proxy, direct, s3_server

DELAY, ROUNDS, EPOCHS, MANY_TARS = 0.03, 3, 2, 3400
TWO_FIELDS = ["*_scene_flows", "gripper_pose"]


def with_ours(folder, fields=None):
    loader = ClipLoader(f"s3://{BUCKET}/{folder}", split="train", batch_size=4, remainder="uneven", fields=fields)
    return sum(len(batch) for _ in range(EPOCHS) for batch in loader)


def with_webdataset(urls):
    return sum(1 for _ in range(EPOCHS) for _ in webdataset.WebDataset(urls, shardshuffle=False).decode("rgb8"))


def with_webdataset_processes(urls):
    # The processes only count their samples: a real DataLoader would also have to send them over.
    with ProcessPoolExecutor(CORES, multiprocessing.get_context("fork")) as pool:
        return sum(pool.map(with_webdataset, [urls[n::CORES] for n in range(CORES)]))


def first_batch(folder):
    return len(next(iter(ClipLoader(f"s3://{BUCKET}/{folder}", split="train", batch_size=4))))


def measured(function, *arguments):
    began = time.perf_counter()
    count = function(*arguments)
    seconds = time.perf_counter() - began
    return count, seconds, int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measured, function, *arguments).result()


def fill(store, scratch):
    """Full-size clips in `clips`; small samples in `many`, and in `copied` as another program would put them."""
    home = exported_home()
    (scratch / "all.yaml").write_text(json.dumps({"sources": [{"shards": f"{home}/wds/train/*.tar"}]}))
    measure(
        [
            *COMMAND,
            "mix",
            scratch / "all.yaml",
            "-o",
            f"s3://{BUCKET}/clips",
            "--home",
            scratch / "home",
            "--tar-size",
            "126MB",
        ]
    )
    folder = numbered_folder(scratch / "many", MANY_TARS * 150, per_tar=150)
    for path in folder.glob("train/*.tar"):
        os.truncate(path, 150 * 2048)  # The rest is padding.
    files = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    for name in ("many", "copied"):
        store.put([f"{folder}/{file}" for file in files], [f"{BUCKET}/{name}/{file}" for file in files], batch_size=16)
    tars = {file: IndexSummary.of(folder / file) for file in files if file.endswith(".tar")}
    store.pipe_file(f"{BUCKET}/many/{WHOLE}", zstandard.compress(CompletionMarker(tars=tars).to_bytes()))


def main():
    heading("The loader on a bucket")
    os.environ.update(NO_CLOUD, NO_PROXY="127.0.0.1")
    DATA.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DATA) as scratch, s3_server(Path(scratch)) as port, Proxy(port) as proxy:
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"
        fill(direct(port), Path(scratch))
        os.environ["AWS_ENDPOINT_URL"], proxy.delay = proxy.url, DELAY
        signer = direct(proxy.server_port)
        urls = [f"pipe:curl -sf '{signer.sign(tar, 3600)}'" for tar in direct(port).glob(f"{BUCKET}/clips/train/*.tar")]
        contenders = {
            "ClipLoader, all fields": (with_ours, "clips"),
            "webdataset, one process": (with_webdataset, urls),
            f"webdataset, {CORES} processes": (with_webdataset_processes, urls),
            "ClipLoader, two fields": (with_ours, "clips", TWO_FIELDS),
            f"first batch at {MANY_TARS} tars": (first_batch, "many"),
            f"first batch at {MANY_TARS} tars that another program copied": (first_batch, "copied"),
        }
        # The server takes more of the cores than either reader, which a store on other machines would not.
        for remembered, (name, call) in itertools.product((False, True), contenders.items()):
            if remembered:
                name, proxy.memory = f"{name}, answered from the proxy's memory", {}
                in_new_process(*call)
            proxy.requests.clear()
            counts, seconds, megabytes = zip(*(in_new_process(*call) for _ in range(ROUNDS)), strict=True)
            read = sum(request.size for request in proxy.requests) / sum(counts) / 1e6
            rate = counts[0] / statistics.median(seconds)
            print(
                f"{name}: {counts[0]} clips in {spread(seconds)}, {rate:.1f} clips/s; "
                f"{read:.2f} MB a clip; {len(proxy.requests) // ROUNDS} requests; {max(megabytes):.0f} MB of memory",
                flush=True,
            )


if __name__ == "__main__":
    main()
