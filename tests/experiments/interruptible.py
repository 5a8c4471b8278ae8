"""An audit and a training run, as programs for the tests to kill, starve and run side by side.

Each piece of work leaves a line in a log. With STALL set, the program waits for ever after that many.
"""

import os
import resource
import sys
import time
from pathlib import Path

import torch
from helpers import samples, small_vit

import xaibook as xb
from xaibook.experiments import audit as audit_loop
from xaibook.store.snapshots import Snapshots

task, output = sys.argv[1], Path(sys.argv[3])
Path(sys.argv[2]).write_text("")


def note():
    log = Path(sys.argv[2])  # as a global, it would be part of the plug-in's key
    if len(log.read_text()) == int(os.environ.get("STALL", -1)):
        print("stalled", flush=True)
        time.sleep(120)
    with log.open("a") as file:
        file.write("\n")


def noted(model, images, targets):
    note()
    return images * torch.rand(16, 16)


def audit():
    audit_loop.FLUSH_SECONDS = 0  # as if each map took over a second
    table = xb.audit({"net": small_vit()}, {"noted": noted}, ["ebpg", "deletion"], samples(10), curves=True)
    return table.to_csv()


def train():
    torch.manual_seed(0)
    network, snapshots = torch.nn.Linear(64, 64), Snapshots("linear", 0)
    optimiser, done = torch.optim.Adam(network.parameters()), 0
    if found := snapshots.latest():
        done, state = found
        network.load_state_dict(state["network"])
        optimiser.load_state_dict(state["optimiser"])
        torch.set_rng_state(state["draws"])
    for step in range(done + 1, 11):
        note()
        optimiser.zero_grad()
        network(torch.randn(8, 64)).square().mean().backward()
        optimiser.step()
        state = {
            "network": network.state_dict(),
            "optimiser": optimiser.state_dict(),
            "draws": torch.get_rng_state(),
        }
        snapshots.save(step, state)
    return str(network.bias.tolist())


room = resource.getrlimit(resource.RLIMIT_FSIZE)
if "LARGEST_FILE" in os.environ:
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(os.environ["LARGEST_FILE"]), room[1]))
result = {"audit": audit, "train": train}[task]()
resource.setrlimit(resource.RLIMIT_FSIZE, room)
output.write_text(result)
