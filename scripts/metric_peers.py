"""The metrics' own Python packages, fed the same weight files as detfill, and seeded stand-ins for those files.

Importing this module switches off PyTorch's downloads. Only DINOv2's two small settings files come from the hub.
"""

import json
import os
import subprocess
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import hintauc
import numpy as np
import open_clip
import torch
import torchvision
import transformers
from dreamsim.feature_extraction.vision_transformer import vit_base
from safetensors.torch import load_file, save_file
from torch_fidelity import feature_extractor_inceptionv3 as fidelity

State = dict[str, torch.Tensor]
DINOV2 = "facebook/dinov2-base"
RANK, ALPHA = 4, 0.5


def refuse_download(url: str, *_: object, **__: object) -> NoReturn:
    raise RuntimeError(f"a package tried to download {url}")


mock.patch("torch.hub.download_url_to_file", refuse_download).start()


def noise(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Uniform in [-1, 1), from a hash of the name and the index. src/eval/net/tests.rs has the same."""
    x = np.arange(int(np.prod(shape)), dtype=np.uint32) + np.uint32(zlib.crc32(name.encode()))
    for factor in (0x9E3779B1, 0x2C1B3C6D, 0x297A2D39):
        x *= np.uint32(factor)
        x ^= x >> 15
    return torch.from_numpy((x >> 8).astype(np.float32) / 2.0**23 - 1).reshape(shape)


def seeded(state: Mapping[str, torch.Tensor], salt: str, prefix: str = "") -> State:
    """Weights of these shapes that keep activations near 1. Names are hashed without `prefix`."""

    def one(name: str, like: torch.Tensor) -> torch.Tensor:
        values = noise(salt + name.removeprefix(prefix), tuple(like.shape))
        if not name.endswith(("weight", "running_var", "lambda1")):
            return values * 0.25
        return values * 0.25 + 1 if like.ndim == 1 else values * (6 / like[0].numel()) ** 0.5

    return {name: one(name, like) if like.is_floating_point() else like for name, like in state.items()}


def write_alexnet(folder: Path) -> None:
    state = torchvision.models.alexnet().features.state_dict(prefix="features.")
    torch.save(seeded(state, "", "features."), folder / "alexnet-owt-7be5be79.pth")


def write_vgg(folder: Path) -> None:
    state = torchvision.models.vgg16().features.state_dict(prefix="features.")
    save_file(seeded(state, "", "features."), folder / "vgg16.tv_in1k.safetensors")


def write_openclip(folder: Path) -> None:
    state = open_clip.create_model("ViT-B-32").state_dict()
    save_file(seeded(state, "", "visual."), folder / "CLIP-ViT-B-32-laion2B-s34B-b79K.safetensors")


def dinov2() -> Any:
    return transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(DINOV2))


def write_dinov2(folder: Path) -> None:
    save_file(seeded(dinov2().state_dict(), ""), folder / "dinov2-base.safetensors")


def write_dino(folder: Path) -> None:
    save_file(seeded(vit_base(16).state_dict(), "0"), folder / "vit_base_patch16_224.dino.safetensors")


def write_dreamsim(folder: Path) -> None:
    extra = {"proj": torch.empty(768, 512), "pos_drop.weight": torch.empty(768), "pos_drop.bias": torch.empty(768)}
    state = vit_base(16).state_dict() | extra
    for salt, name in (("1", "clip"), ("2", "open_clip")):
        torch.save({"state_dict": seeded(state, salt)}, folder / f"{name}_vitb16_pretrain.pth.tar")
    lora, prefix = folder / "ensemble_lora", "base_model.model.extractor_list."
    lora.mkdir(exist_ok=True)
    factors = {"A": torch.empty(RANK, 768), "B": torch.empty(2304, RANK)}
    places = [f"{prefix}{backbone}.model.blocks.{block}.attn.qkv" for backbone in range(3) for block in range(12)]
    adapter = {f"{place}.lora_{factor}.weight": like for place in places for factor, like in factors.items()}
    save_file(seeded(adapter, "", prefix), lora / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "lora_dropout": 0.3, "bias": "none"}
    (lora / "adapter_config.json").write_text(json.dumps(settings | {"target_modules": ["qkv"]}))


def write_inception(folder: Path) -> None:
    extractor = fidelity.FeatureExtractorInceptionV3
    with mock.patch.object(fidelity, "load_state_dict_from_url"), mock.patch.object(extractor, "load_state_dict"):
        state = seeded(extractor("inception", ["2048"]).state_dict(), "")
    torch.save(state, folder / "weights-inception-2015-12-05-6726825d.pth", _use_new_zipfile_serialization=False)


WRITERS: dict[str, Callable[[Path], None]] = {
    "alexnet": write_alexnet,
    "vgg16": write_vgg,
    "openclip": write_openclip,
    "dinov2": write_dinov2,
    "dino": write_dino,
    "dreamsim": write_dreamsim,
    "inception": write_inception,
}


def read_state(path: Path) -> State:
    return load_file(path) if path.suffix == ".safetensors" else torch.load(path, weights_only=True)


def peers(detfill: Path, metrics: list[str], scratch: Path) -> Any:
    """hintauc's evaluator, with each package given the files that `detfill fetch` names for its metric."""

    def files(metric: str) -> list[Path]:
        found = subprocess.run([detfill, "fetch", metric], check=True, text=True, stdout=subprocess.PIPE).stdout
        return [Path(line) for line in found.splitlines()]

    def loaded(model: Any, state: State) -> Any:
        model.load_state_dict(state)
        return model

    def backbone(build: Callable[[], Any], metric: str) -> Callable[..., Any]:
        def pretrained(**_: object) -> Any:
            model, state = build(), read_state(files(metric)[0])
            if "model" in state:  # a released checkpoint, where the keys are loss_fn_alex.net.sliceK.N.weight
                inner = {k: v for k, v in dict(state["model"]).items() if k.startswith("loss_fn_alex.net.")}
                state = {"features." + k.split(".", 3)[3]: v for k, v in inner.items()}
            loaded(model.features, {k.removeprefix("features."): v for k, v in state.items() if "features." in k})
            return model

        return pretrained

    clip = open_clip.create_model_and_transforms
    replacements = {
        "torchvision.models.alexnet": backbone(torchvision.models.alexnet, "lpips"),
        "torchvision.models.vgg16": backbone(torchvision.models.vgg16, "lpips_vgg"),
        "open_clip.create_model_and_transforms": lambda name, **_: clip(name, pretrained=str(files("openclip")[0])),
        "transformers.AutoModel.from_pretrained": lambda _: loaded(dinov2(), read_state(files("dino")[0])),
        "torch.hub.load": lambda *_: loaded(vit_base(16), read_state(files("dreamsim")[0])),
        f"{fidelity.__name__}.load_state_dict_from_url": lambda *_, **__: read_state(files("fid")[0]),
    }
    for target, replacement in replacements.items():
        mock.patch(target, replacement).start()
    if "dreamsim" in metrics:
        _, *towers, settings, _ = files("dreamsim")
        for path in (*towers, settings.parent):
            (scratch / path.name).symlink_to(path.resolve())
        # The package loads DINO's projection head and never runs it.
        head = [f"mlp.{layer}.{part}" for layer in (0, 2, 4) for part in ("weight", "bias")] + ["last_layer.weight"]
        student = {f"module.head.{name}": torch.zeros(1) for name in head}
        torch.save({"student": student}, scratch / "dino_vitb16_pretrain.pth")
        os.environ["HINTAUC_CACHE_DIR"] = str(scratch)
    return hintauc.Evaluator(metrics=metrics, device="cpu")
