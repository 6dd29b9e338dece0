"""Real torch.distributed ranks, and torch's DataLoader."""

import json
import multiprocessing
import os
import re
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest

from pointworld_assets import ClipDataset, ClipLoader, ModelInputs, score
from tests.folders import numbered_folder
from tests.test_measurements import EXAMPLES
from tests.world import wait_until

pytestmark = pytest.mark.slow

TRAIN = """
import json, sys, time
from pathlib import Path
import torch.distributed as dist
from pointworld_assets import ClipLoader

rank, size, stall_after = map(int, sys.argv[1:])
dist.init_process_group("gloo", f"file://{Path.cwd()}/rendezvous{size}", rank=rank, world_size=size)
loader = ClipLoader("data", split="train", batch_size=4 // size, seed=7, workers=2, prefetch=3)
checkpoint, log = Path("checkpoint.json"), []
if checkpoint.exists():
    state, log = json.loads(checkpoint.read_text())
    loader.load_state_dict(state)
for epoch in range(loader.epoch, 2):
    loader.set_epoch(epoch)
    for batch in loader:
        gathered = [None] * size
        dist.all_gather_object(gathered, ([sample["__key__"] for sample in batch], loader.state_dict()))
        assert all(state == loader.state_dict() for _, state in gathered)
        log.append([key for keys, _ in gathered for key in keys])
        if rank == 0:
            checkpoint.write_text(json.dumps([loader.state_dict(), log]))
        if len(log) == stall_after:
            Path(f"stalled{rank}").touch()
            time.sleep(300)
"""


def shared_memory_of(pid):
    """What a kill could leave in /dev/shm. Other tests use that folder too, so entries are matched by inode."""
    mapped = {
        int(line.split()[4]) for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "/dev/shm/" in line
    }
    return [entry.name for entry in os.scandir("/dev/shm") if entry.inode() in mapped]


def test_two_ranks_killed_mid_epoch_resume_on_one_in_the_uninterrupted_order(tmp_path):
    folder = numbered_folder(tmp_path / "data", 37)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    processes = [subprocess.Popen([sys.executable, "-c", TRAIN, str(rank), "2", "4"]) for rank in range(2)]
    try:
        wait_until(lambda: len(list(tmp_path.glob("stalled*"))) == 2)
        assert [shared_memory_of(process.pid) for process in processes] == [[], []]
    finally:
        for process in processes:
            process.kill(), process.wait()
    assert len(json.loads((tmp_path / "checkpoint.json").read_text())[1]) == 4
    subprocess.run([sys.executable, "-c", TRAIN, "0", "1", "-1"], check=True, timeout=180)
    loader = ClipLoader(folder, split="train", batch_size=4, seed=7)
    uninterrupted = [[sample["__key__"] for sample in batch] for _ in range(2) for batch in loader]
    assert json.loads((tmp_path / "checkpoint.json").read_text())[1] == uninterrupted


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_the_dataset_works_in_dataloader_workers(tmp_path, start_method):
    from torch.utils.data import DataLoader

    dataset = ClipDataset(numbered_folder(tmp_path, 20), split="train")
    dataset[0]
    batches = DataLoader(dataset, batch_size=5, num_workers=2, multiprocessing_context=start_method)
    assert [number for batch in batches for number in batch["number"][:, 0].tolist()] == list(range(20))


def draw(sample, rng):
    return rng.integers(1 << 30)


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_persistent_workers_follow_the_epoch(tmp_path, start_method):
    from torch.utils.data import DataLoader

    dataset, seen = ClipDataset(numbered_folder(tmp_path, 6), split="train", transform=draw), set()
    batches = DataLoader(dataset, num_workers=2, persistent_workers=True, multiprocessing_context=start_method)
    for epoch in range(3):
        dataset.set_epoch(epoch)
        drawn = [batch.item() for batch in batches]
        assert drawn == [dataset[n] for n in range(6)]
        seen.update(drawn)
    assert len(seen) == 18


def test_workers_that_a_forked_rank_started_before_its_first_epoch_follow_it(tmp_path):
    from torch.utils.data import DataLoader

    dataset = ClipDataset(numbered_folder(tmp_path, 4), split="train", transform=draw)

    def rank():
        batches = DataLoader(dataset, num_workers=1, persistent_workers=True, multiprocessing_context="fork")
        first = list(batches)
        dataset.set_epoch(1)
        assert [batch.item() for batch in batches] == [dataset[n] for n in range(4)] != first

    before, process = dataset[0], multiprocessing.get_context("fork").Process(target=rank)
    process.start(), process.join()
    assert (process.exitcode, dataset[0]) == (0, before)


def test_under_lightning_the_datasets_draws_change_with_the_epoch(tmp_path):
    import lightning
    import torch

    dataset, seen = ClipDataset(numbered_folder(tmp_path, 6), split="train", transform=draw), []

    class Model(lightning.LightningModule):
        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)

        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch)

        def training_step(self, batch):
            seen.extend(batch.tolist())

    batches = torch.utils.data.DataLoader(dataset, batch_size=2, num_workers=2, persistent_workers=True)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(accelerator="cpu", max_epochs=3, **quiet).fit(Model(), batches)
    assert seen == [dataset.load_in_epoch(epoch, n, {}) for epoch in range(3) for n in range(6)]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("taken", [2, 3])
def test_a_distributed_checkpoint_resumes_within_an_epoch_and_at_its_end(tmp_path, taken):
    import torch.distributed.checkpoint as dcp

    folder = numbered_folder(tmp_path / "data", 6)
    first, resumed = (ClipLoader(folder, split="train", batch_size=2) for _ in range(2))
    list(islice(first, taken))
    dcp.save({"loader": first}, checkpoint_id="saved", no_dist=True)
    dcp.load({"loader": resumed}, checkpoint_id="saved", no_dist=True)
    resumed.set_epoch(0)
    assert len(list(resumed)) == 3 - taken and resumed.epoch == 1


def test_score_takes_tensors(built):
    import torch

    samples = ClipDataset(built.home / "wds", split="test", transform=ModelInputs(64, 8))
    batch = next(iter(torch.utils.data.DataLoader(samples, batch_size=2)))
    predicted = (batch["scene_flows"] + torch.tensor([0, 0.5, 0], requires_grad=True)).bfloat16()
    assert score(batch, predicted)["l2"] == pytest.approx([0.5, 0.5], abs=0.005)


LIGHTNING = """
import json, sys
from pathlib import Path
import lightning, torch
from pointworld_assets import ClipLoader

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 1e-4)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-4, len(train) * self.trainer.max_epochs)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
    def note(self, kind, batch):
        with open(f"{kind}{self.global_rank}.jsonl", "a") as log:
            print(json.dumps(batch[:, 0].int().tolist()), file=log)
    def training_step(self, batch, _):
        self.note("train", batch)
        return self.layer(batch).mean()
    def validation_step(self, batch, _):
        if not self.trainer.sanity_checking:
            self.note("val", batch)
            self.log("mean", batch.mean(), batch_size=len(batch), sync_dist=True)

def collate(samples):
    return torch.stack([torch.from_numpy(sample["number"]) for sample in samples]).float()

train = ClipLoader("data", split="train", batch_size=2, seed=7, collate=collate)
val = ClipLoader("data", split="train", batch_size=2, evaluation=True, collate=collate)
saving = lightning.pytorch.callbacks.ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, callbacks=[saving], logger=False,
    enable_progress_bar=False,
)
trainer.fit(Model(), train, val, ckpt_path=sys.argv[1] or None)
"""


def test_lightning_with_two_ranks_sees_every_batch_once_and_resumes(tmp_path):
    folder = numbered_folder(tmp_path / "data", 16)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    Path("train.py").write_text(LIGHTNING)

    def fit(checkpoint=""):
        subprocess.run([sys.executable, "train.py", checkpoint], check=True, timeout=300)
        seen = {}
        for kind in ("train", "val"):
            logs = [list(map(json.loads, Path(f"{kind}{rank}.jsonl").read_text().splitlines())) for rank in range(2)]
            seen[kind] = [first + second for first, second in zip(*logs, strict=True)]
        for log in Path().glob("*.jsonl"):
            log.unlink()
        return seen

    loader = ClipLoader(folder, split="train", batch_size=4, seed=7)
    expected = [[int(sample["number"][0]) for sample in batch] for _ in range(3) for batch in loader]
    assert fit() == {"train": expected, "val": [list(range(n, n + 4)) for n in range(0, 16, 4)] * 3}
    for step in (6, 4):  # Within an epoch, and with its last batch.
        assert fit(f"saved/step={step}.ckpt")["train"] == expected[step:]


def test_the_training_example_gets_the_same_losses_when_it_is_killed_and_resumed(world):
    world.cli("demo", "--no-ui", "--home", "demo")

    def train(checkpoint, killed_after=None):
        command = [sys.executable, EXAMPLES / "train.py", "demo/wds", checkpoint]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            lines = list(islice(process.stdout, killed_after))
            if killed_after:
                process.kill()
                lines += process.stdout
        assert process.returncode == (-9 if killed_after else 0)
        return lines

    whole, pieces = train("whole.pt"), [train("cut.pt", 5), train("cut.pt", 17), train("cut.pt")]
    assert list(dict.fromkeys(line for piece in pieces for line in piece)) == whole
    assert pieces[-1] and whole[0] not in pieces[1]
    assert Path("cut.csv").read_text() == Path("whole.csv").read_text()
    for line in whole[-2:]:
        ours, still = map(float, re.findall(r"([0-9.]+) m", line))
        assert ours < 0.8 * still
    world.set(home="demo"), world.cli("table", "add", "scores", "whole.csv")
    scored = world.json("query", "FROM scores", "--format", "json")
    assert [row["clip_id"] for row in scored] == ClipDataset("demo/wds", split="val", holdout=0.25).clip_ids
    assert f"l2: {sum(row['l2'] for row in scored) / len(scored):.5f} m" in whole[-2]
