"""Train with FSDP2, on GPUs or CPUs, with global clipping and a distributed checkpoint.

    torchrun --standalone --nproc-per-node 2 examples/train_sharded.py --checkpoint talweg-results/sharded

Run it again with more --steps, on any number of processes, and it resumes from the latest checkpoint.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from talweg import optim

GLOBAL_BATCH_SIZE = 240  # summed over all ranks


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 1))


def make_batch(step):
    x = torch.randn(GLOBAL_BATCH_SIZE, 16, generator=torch.Generator().manual_seed(step))
    return x, x[:, :1].sin() + x[:, 1:2] * x[:, 2:3]


def get_checkpoint_state(model, optimizer):
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state}


def load_latest_checkpoint(model, optimizer, directory):
    """Load the latest complete checkpoint, if there is one, and return its step."""
    step = max((int(path.parent.name) for path in directory.glob("*/.metadata")), default=0)
    if step:
        state = get_checkpoint_state(model, optimizer)
        dcp.load(state, checkpoint_id=directory / str(step))
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return step


def main():
    parser = argparse.ArgumentParser(description="Train a small network with FSDP2. Start it with torchrun.")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--checkpoint", type=Path, help="a directory that every rank can access")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    model = fully_shard(make_model(), mesh=mesh)
    optimizer = optim.AdamW(model.parameters(), lr=3e-3, max_grad_norm=1.0, skip_nonfinite=True)

    start_step = load_latest_checkpoint(model, optimizer, args.checkpoint) if args.checkpoint else 0
    for step in range(start_step + 1, args.steps + 1):
        x, y = (tensor.tensor_split(mesh.size())[dist.get_rank()].to(device) for tensor in make_batch(step))
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and (step % 50 == 0 or step == args.steps):
            print(f"step {step}: rank 0's loss {loss.item():.4f}, gradient norm {optimizer.grad_norm:.4f}")

    if args.checkpoint and args.steps > start_step:
        dcp.save(get_checkpoint_state(model, optimizer), checkpoint_id=args.checkpoint / str(args.steps))
    if dist.get_rank() == 0:
        print(optimizer.plan())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
