"""What ModelInputs costs on full-size clips, against webdataset's plain decoding of them."""

import time

from benchmarks.common import exported_home, heading, spread, timed
from benchmarks.loader import with_webdataset
from pointworld_assets import ClipLoader, ModelInputs, score, stack

ROUNDS, EPOCHS = 7, 2


def per_clip(read):
    """Milliseconds of the whole process's CPU time, and of the clock. `read` returns how many clips it read."""
    cpu, clock = time.process_time(), time.perf_counter()
    clips = read()
    return (time.process_time() - cpu) * 1000 / clips, (time.perf_counter() - clock) * 1000 / clips


def main():
    heading("The model's inputs")
    folder = exported_home() / "wds"
    tars = sorted(map(str, folder.glob("train/*.tar")))

    def loader(workers):
        transform = ModelInputs(12000, 200, cameras=True, augment=True)
        return ClipLoader(folder, split="train", batch_size=4, workers=workers, transform=transform, collate=stack)

    def with_ours(workers):
        batches = loader(workers)
        return sum(len(batch["__key__"]) for _ in range(EPOCHS) for batch in batches)

    batch = next(iter(loader(0)))
    print(f"points in a sample, after the cut-outs: {batch['valid'][:, 0].sum(axis=1).tolist()}")
    contenders = {
        "webdataset, plain decoding": lambda: with_webdataset(tars),
        "no threads": lambda: with_ours(0),
        "one thread": lambda: with_ours(1),
        "two threads": lambda: with_ours(2),
    }
    rounds = [{name: per_clip(read) for name, read in contenders.items()} for _ in range(ROUNDS)]
    for name in contenders:
        cpu, clock = zip(*(one[name] for one in rounds), strict=True)
        print(f"{name}: {spread(cpu, 'CPU ms')} and {spread(clock, 'ms')} a clip")
    for name in ("no threads", "one thread"):
        costs = [one[name][0] / one["webdataset, plain decoding"][0] for one in rounds]
        print(f"{name}, against webdataset: {spread(costs, 'times the CPU time')}")
        gains = [one[name][1] / one["two threads"][1] for one in rounds]
        print(f"two threads, against {name}: {spread(gains, 'times as fast')}")

    scoring = [timed(lambda: score(batch, batch["scene_flows"])) * 1000 / 4 for _ in range(ROUNDS)]
    print(f"score: {spread(scoring, 'ms')} a clip")
    measured = loader(2)
    print(f"statistics: {timed(measured.statistics) * 1000 / len(measured.dataset):.1f} ms a clip, with two threads")


if __name__ == "__main__":
    main()
