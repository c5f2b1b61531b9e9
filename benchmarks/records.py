"""Saving and loading a model with its Adam state, against `torch.save` and `torch.load`.

Both sides sync what they save, and load from the page cache into objects that already have a state. Extra memory is
the rise in peak resident size, mapped pages of the file included. It needs Linux, for /proc.
"""

import argparse
import ctypes
import os
import re
import tempfile
from pathlib import Path

import torch
from torch import nn

from fuseline import record
from fuseline.tools.timing import race


def resident_megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def extra_megabytes(run):
    # Memory that the allocator has kept would hide what `run` takes.
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    before = resident_megabytes("VmRSS")
    # Resets the peak.
    Path("/proc/self/clear_refs").write_text("5")
    run()
    return resident_megabytes("VmHWM") - before


def trained(megabytes, width):
    count = max(1, round(megabytes * 1e6 / (3 * 4 * width * width)))
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def compare(folder, model, optimizer, rounds, only):
    ours, half, theirs = folder / "full.safetensors", folder / "half.safetensors", folder / "full.pt"

    def torch_save():
        with theirs.open("wb") as file:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
            file.flush()
            os.fsync(file.fileno())

    def torch_load():
        state = torch.load(theirs)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    saves = {
        "torch.save": torch_save,
        "record.save": lambda: record.save(ours, model, optimizer, precision=record.FullPrecisionSettings),
        "record.save, half": lambda: record.save(half, model, optimizer, precision=record.HalfPrecisionSettings),
    }
    loads = {
        "torch.load": torch_load,
        "record.load": lambda: record.load(ours, model, optimizer),
        "record.load, half": lambda: record.load(half, model, optimizer),
    }
    if only == "load":
        for save in saves.values():
            save()
    for contenders in {"save": [saves], "load": [loads], None: [saves, loads]}[only]:
        seconds = race(contenders, range(rounds))
        for name, run in contenders.items():
            ratio = seconds[name] / next(iter(seconds.values()))
            print(f"{name:<18} {seconds[name]:6.2f} s {ratio:5.2f}× {extra_megabytes(run):7.1f} MB extra", flush=True)

    torch_load()
    exact = [tensor.clone() for tensor in (model[-1].weight, optimizer.state[model[0].weight]["exp_avg_sq"])]
    record.load(half, model, optimizer)
    record.load(ours, model, optimizer)
    loaded = model[-1].weight, optimizer.state[model[0].weight]["exp_avg_sq"]
    assert all(map(torch.equal, loaded, exact)), "the record did not restore the state"
    size = ours.stat().st_size
    print(f"file: {size / 1e6:.0f} MB, and {half.stat().st_size / size:.1%} of that at half precision")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="the size of the state")
    parser.add_argument("--width", type=int, default=2048, help="of each square weight")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", choices=["save", "load"])
    parser.add_argument("--folder", type=Path, help="on the disk to measure; by default the temporary one")
    options = parser.parse_args()
    print(f"largest tensor: {4 * options.width**2 / 1e6:.1f} MB; threads: {torch.get_num_threads()}")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        compare(Path(folder), *trained(options.megabytes, options.width), options.rounds, options.only)


if __name__ == "__main__":
    main()
