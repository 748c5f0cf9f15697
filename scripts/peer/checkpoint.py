"""Write a .pth file laid out as the released ones are."""

from collections import OrderedDict
from pathlib import Path

import torch

from .bridge import M
from .unet import Weights

ALEXNET = {"1.0": (64, 3, 11, 11), "2.3": (192, 64, 5, 5), "3.6": (384, 192, 3, 3), "4.8": (256, 384, 3, 3), "5.10": (256, 256, 3, 3)}
BUFFERS = ("m_t", "m_tminus", "variance_t", "variance_tminus", "variance_t_tminus", "posterior_variance_t")


def write(path: Path, ema: Weights) -> None:
    """`model` gets other weights than `ema`, so reading the wrong one shows. LPIPS and the buffers are filler."""
    rng = torch.Generator().manual_seed(0)
    heads = {f"{k}.model.1.weight": torch.rand(1, dims[0], 1, 1, generator=rng) for k, dims in enumerate(ALEXNET.values())}
    model = OrderedDict((name, torch.from_numpy(M).float()) for name in BUFFERS)
    model.update({f"denoise_fn.{k}": v * 0.5 for k, v in ema.items()})
    model["loss_fn_alex.scaling_layer.shift"] = torch.tensor([-0.030, -0.088, -0.188]).view(1, 3, 1, 1)
    model["loss_fn_alex.scaling_layer.scale"] = torch.tensor([0.458, 0.448, 0.450]).view(1, 3, 1, 1)
    for name, dims in ALEXNET.items():
        model[f"loss_fn_alex.net.slice{name}.weight"] = 0.03 * torch.randn(dims, generator=rng)
        model[f"loss_fn_alex.net.slice{name}.bias"] = 0.03 * torch.randn(dims[0], generator=rng)
    model.update({f"loss_fn_alex.{lin}{k}": v for lin in ("lin", "lins.") for k, v in heads.items()})
    model._metadata = OrderedDict({"": {"version": 1}})  # type: ignore[attr-defined]
    shadow = {f"denoise_fn.{k}": v for k, v in ema.items()} | {f"loss_fn_alex.lin{k}": v.clone() for k, v in heads.items()}
    torch.save({"step": 400000, "model": model, "epoch": 200, "ema": shadow}, path)
