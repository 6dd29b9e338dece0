"""ClipLoader against webdataset on full-size clips from the page cache, and the cost of resuming."""

import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product

import webdataset

from benchmarks.common import CORES, exported_home, heading, spread, timed
from pointworld_assets import ClipLoader
from pointworld_assets.training.loader import permutation

ROUNDS, EPOCHS = 9, 4
PAIRS = 61


def with_webdataset(tars):
    return sum(1 for _ in range(EPOCHS) for _ in webdataset.WebDataset(tars, shardshuffle=False).decode("rgb8"))


def main():
    heading("The loader")
    folder = exported_home() / "wds"
    tars = sorted(map(str, folder.glob("train/*.tar")))

    def loader(workers=CORES, fields=None):
        return ClipLoader(folder, split="train", batch_size=4, workers=workers, remainder="uneven", fields=fields)

    def with_ours(workers, fields=None, epochs=EPOCHS):
        batches = loader(workers, fields)
        return sum(len(batch) for _ in range(epochs) for batch in batches)

    clips = with_ours(0)
    assert clips == with_webdataset(tars)
    with ProcessPoolExecutor(CORES) as pool:
        # The processes only count their samples: a real DataLoader would also have to send them over.
        contenders = {
            "ClipLoader, no threads": lambda: with_ours(0),
            "webdataset, one process": lambda: with_webdataset(tars),
            f"ClipLoader, {CORES} threads": lambda: with_ours(CORES),
            f"webdataset, {CORES} processes": lambda: list(
                pool.map(with_webdataset, [tars[n::CORES] for n in range(CORES)])
            ),
        }
        results = [{name: timed(contender) for name, contender in contenders.items()} for _ in range(ROUNDS)]
    for name in contenders:
        seconds = [result[name] for result in results]
        print(f"{name}: {clips / statistics.median(seconds):.0f} clips/s; {clips} clips in {spread(seconds)}")

    # The difference is smaller than the machine's drift, so single epochs take turns and each pair gives a ratio.
    for workers, actions in product((0, CORES), ("action_joint_velocity", "action_*")):
        plain, whole = (partial(with_ours, workers, fields, 1) for fields in (None, ["*", actions, "instructions"]))
        low, median, high = statistics.quantiles(timed(plain) / timed(whole) for _ in range(PAIRS))
        print(f"{workers} threads, with {actions} and instructions: {median:.2f} ({low:.2f} to {high:.2f}) as fast")

    def first_batch(share):
        resumed = loader()
        resumed.load_state_dict(resumed.state_dict() | {"position": int(share * len(resumed.dataset))})
        next(iter(resumed))

    for share in (0, 0.9):
        milliseconds = statistics.median(timed(lambda share=share: first_batch(share)) for _ in range(51)) * 1000
        print(f"from opening to the first batch, at {share:.0%} of an epoch: {milliseconds:.0f} ms")
    print(f"shuffling 510,000 clips: {timed(lambda: permutation(510_000, 0, 0)) * 1000:.0f} ms")


if __name__ == "__main__":
    main()
