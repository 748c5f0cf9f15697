"""Write the files that the checkpoint and config readers are tested on, with PyTorch and PyYAML themselves."""

import argparse
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml  # type: ignore[import-untyped]
from safetensors.torch import save_file

FIXTURES = Path(__file__).resolve().parent.parent / "tests/fixtures"


def awkward() -> dict[Any, Any]:
    """Every layout, number type and neighbour that a real checkpoint may have."""
    ramp = torch.arange(24.0)
    shared = OrderedDict(weight=torch.nn.Parameter(ramp[:6].view(2, 3) / 4), bias=ramp[20:22])
    shared._metadata = {"": {"version": 1}}  # type: ignore[attr-defined]
    types = (torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.int32, torch.int16, torch.int8)
    return {
        "model": shared,
        "ema": shared,
        "layouts": {
            "channels_last": ramp.view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
            "transposed": ramp.view(4, 6).t(),
            "expanded": ramp[3:5].expand(3, 2),
            "scalar": torch.tensor(1234.5),
            "empty": torch.zeros(0, 3),
        },
        "types": {n: (ramp[:3] - 1).to(dtype) for n, dtype in enumerate(types)} | {"flag": ramp[:2] > 0},
        "neighbours": [2**70, -3, 0.5, b"x", {1}, np.arange(2), argparse.Namespace(lr=0.1), torch.device("cpu")],
    }


def tensors(node: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(node, torch.Tensor):
        yield name[1:], node.detach().float().contiguous().clone()
    elif isinstance(node, dict):
        for key, value in node.items():
            yield from tensors(value, f"{name}.{key}")


def namespace(node: Any) -> Any:
    return argparse.Namespace(**{k: namespace(v) for k, v in node.items()}) if isinstance(node, dict) else node


def main() -> None:
    folder, saved = FIXTURES / "checkpoint", awkward()
    torch.save(saved, folder / "zip.pth")
    torch.save(saved, folder / "protocol5.pth", pickle_protocol=5)
    torch.save(saved, folder / "legacy.pth", _use_new_zipfile_serialization=False)
    save_file(dict(tensors(saved)), folder / "expected.safetensors")

    # What upstream's trainer adds to a config before it dumps it beside its checkpoints.
    config = namespace(yaml.load((FIXTURES / "config/upstream.yaml").read_text(), yaml.FullLoader))
    config.args = argparse.Namespace(config="configs/scribble_illust.yaml", seed=1234, train=True, resume_model=None)
    config.result = argparse.Namespace(result_path="results/a", ckpt_path="results/a/checkpoint")
    config.training.use_DDP, config.training.local_rank, config.training.device = True, 0, [torch.device("cuda:0")]
    (FIXTURES / "config/dumped.yaml").write_text(yaml.dump(config))


if __name__ == "__main__":
    main()
