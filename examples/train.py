"""Trains a tiny model to predict how each point moves, given the robot's action.

Stop it at any time, and it goes on exactly where it was.

python examples/train.py pointworld-demo/wds checkpoint.pt
"""

import json
import sys
from pathlib import Path

import torch

from pointworld_assets import ClipLoader, SamplePoints, stack

folder, checkpoint, epochs = sys.argv[1], Path(sys.argv[2]), 12
shared = {
    "holdout": 0 if Path(folder, "val").is_dir() else 0.25,  # A folder without val/ lends some train episodes.
    "batch_size": 2,
    "fields": ["gripper_pose", "action_cartesian_velocity"],
    "transform": SamplePoints(512),
    "collate": stack,
}
train = ClipLoader(folder, split="train", **shared)
val = ClipLoader(folder, split="val", **shared)

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(12, 64), torch.nn.ReLU(), torch.nn.Linear(64, 3))
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
parts = {"model": model, "optimizer": optimizer, "loader": train}
if checkpoint.exists():
    for name, state in torch.load(checkpoint).items():
        parts[name].load_state_dict(state)


def loss_on(batch):
    """From a point's colour, its place beside the gripper and the mean command, to the point's own move."""
    points, valid = torch.from_numpy(batch["scene_flows"]), torch.from_numpy(batch["valid"])
    colours = torch.from_numpy(batch["scene_colors"])[:, 0] / 255
    gripper = torch.from_numpy(batch["gripper_pose"])[:, :1, :3]
    action = torch.from_numpy(batch["action_cartesian_velocity"]).float().mean(dim=1, keepdim=True)
    moves = model(torch.cat([colours, points[:, 0] - gripper, action.expand(-1, colours.shape[1], -1)], dim=-1))
    return (moves - (points[:, -1] - points[:, 0])).norm(dim=-1)[valid[:, 0] & valid[:, -1]].mean()


while (epoch := train.epoch) < epochs:
    for step, batch in enumerate(train, train.state_dict()["position"] // shared["batch_size"]):
        loss = loss_on(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"epoch {epoch} step {step}: loss {loss.item():.8f}", flush=True)
        if step == len(train) - 1:
            with torch.no_grad():
                total = sum(loss_on(held_out).item() * len(held_out["__key__"]) for held_out in val)
            print(f"epoch {epoch} validation: loss {total / len(val.dataset):.8f}", flush=True)
        torch.save({name: part.state_dict() for name, part in parts.items()}, f"{checkpoint}.new")
        Path(f"{checkpoint}.new").replace(checkpoint)
        checkpoint.with_suffix(".json").write_text(json.dumps(train.state_dict()))  # For `pointworld-assets lineage`.
