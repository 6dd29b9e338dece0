"""Trains a tiny world model, and scores it on each validation clip. Stop it at any time: it goes on where it was.

python examples/train.py pointworld-demo/wds checkpoint.pt
"""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import torch

from pointworld_assets import ClipLoader, ModelInputs, score, stack

folder, checkpoint, epochs = sys.argv[1], Path(sys.argv[2]), 12
holdout = 0 if Path(folder, "val").is_dir() else 0.25  # A folder without val/ lends some train episodes.
shared = {"holdout": holdout, "batch_size": 2, "transform": ModelInputs(2048, 64, augment=True), "collate": stack}
train, val = ClipLoader(folder, split="train", **shared), ClipLoader(folder, split="val", **shared)
usual = train.statistics()["scene_features"]

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(31, 64), torch.nn.ReLU(), torch.nn.Linear(64, 11), torch.nn.Sigmoid())
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
parts = {"model": model, "optimizer": optimizer, "loader": train}
for name, state in torch.load(checkpoint).items() if checkpoint.exists() else ():
    parts[name].load_state_dict(state)


def predict(batch):
    """The model says how much of the gripper's move each point has shared by each frame."""
    shares = model(torch.from_numpy((batch["scene_features"] - usual["mean"]) / usual["std"])).transpose(1, 2)
    gripper = torch.from_numpy(batch["robot_flows"]).mean(dim=2, keepdim=True)
    return torch.from_numpy(batch["scene_flows"][:, :1]) + shares[..., None] * (gripper - gripper[:, :1])


while (epoch := train.epoch) < epochs:
    for step, batch in enumerate(train, train.state_dict()["position"] // shared["batch_size"]):
        errors = (predict(batch) - torch.from_numpy(batch["scene_flows"])).norm(dim=-1)
        loss = (errors * torch.from_numpy(1 + 4 * batch["moved"]))[batch["valid"]].mean()  # Few points move.
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"epoch {epoch} step {step}: loss {loss.item():.8f}", flush=True)
        torch.save({name: part.state_dict() for name, part in parts.items()}, f"{checkpoint}.new")
        Path(f"{checkpoint}.new").replace(checkpoint)
        checkpoint.with_suffix(".json").write_text(json.dumps(train.state_dict()))  # For `pointworld-assets lineage`.

scores = [score(batch, predict(batch)) for batch in val]
still = [score(batch, batch["scene_flows"][:, :1].repeat(11, axis=1)) for batch in val]
for name in ("l2", "l2_moved"):
    ours, theirs = (np.nanmean(np.concatenate([one[name] for one in side])) for side in (scores, still))
    print(f"validation {name}: {ours:.5f} m, against {theirs:.5f} m if nothing moves")
with checkpoint.with_suffix(".csv").open("w", newline="") as table:  # For `pointworld-assets table add`.
    csv.writer(table).writerows([scores[0], *(row for one in scores for row in zip(*one.values(), strict=True))])
