//! Where the metrics' pretrained networks come from: each from its makers, pinned by hash where one is published.

use std::path::PathBuf;

use anyhow::Result;

use super::Metric;
use crate::fetch::{Fetcher, Release, unzip_member};

/// A file of pretrained weights.
#[derive(Clone, Copy, Debug)]
enum Published {
    /// An address and its SHA-256.
    Web(&'static str, &'static str),
    /// A file in one commit of a repository of the hub.
    Hub { repo: &'static str, commit: &'static str, file: &'static str, sha256: &'static str },
    /// A member of DreamSim's archive, which has no published hash.
    DreamSim(&'static str),
}

use Published::{DreamSim, Hub, Web};

const ALEXNET: Published = Web(
    "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth",
    "7be5be791159472b1fbf3c69796f7cb30dca7ad8466c2df70058c37116cdee02",
);
const INCEPTION: Published = Web(
    "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/weights-inception-2015-12-05-6726825d.pth",
    "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2",
);
const VGG16: Published = Hub {
    repo: "timm/vgg16.tv_in1k",
    commit: "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
    file: "model.safetensors",
    sha256: "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8",
};
const OPENCLIP: Published = Hub {
    repo: "laion/CLIP-ViT-B-32-laion2B-s34B-b79K",
    commit: "1a25a446712ba5ee05982a381eed697ef9b435cf",
    file: "open_clip_model.safetensors",
    sha256: "ac4f8c4b88af6d963118cbf40ad93176d092abbedfcb752601ae1866352656e6",
};
const DINOV2: Published = Hub {
    repo: "facebook/dinov2-base",
    commit: "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    file: "model.safetensors",
    sha256: "d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841",
};
/// DreamSim's three backbones, then its adapter's settings and weights.
const DREAMSIM: [Published; 5] = [
    Hub {
        repo: "timm/vit_base_patch16_224.dino",
        commit: "4735e392aa9f07d74d9aa296f7be800da73699df",
        file: "model.safetensors",
        sha256: "93181583427d6de3e18ab0e6ee4df35736cfc51a3c1bf9ae0e9b53b1316598dc",
    },
    DreamSim("clip_vitb16_pretrain.pth.tar"),
    DreamSim("open_clip_vitb16_pretrain.pth.tar"),
    DreamSim("ensemble_lora/adapter_config.json"),
    DreamSim("ensemble_lora/adapter_model.safetensors"),
];
const DREAMSIM_ARCHIVE: &str =
    "https://github.com/ssundaram21/dreamsim/releases/download/v0.2.0-checkpoints/dreamsim_ensemble_checkpoint.zip";

impl Published {
    /// Its name in the cache, and in a folder of the user's own weights.
    fn name(self) -> String {
        let last = |path: &'static str| path.rsplit('/').next().unwrap_or(path);
        match self {
            Web(url, _) => last(url).into(),
            Hub { repo, .. } => format!("{}.safetensors", last(repo)),
            DreamSim(member) => member.into(),
        }
    }

    /// The local file, downloaded if need be.
    fn path(self, fetcher: &Fetcher) -> Result<PathBuf> {
        match (fetcher.own_weights(&self.name()), self) {
            (Some(own), _) => Ok(own),
            (None, Web(url, sha256)) => fetcher.file(url, Some(sha256)),
            (None, Hub { repo, commit, file, sha256 }) => fetcher.pinned_hub_file(repo, commit, file, Some(sha256)),
            (None, DreamSim(member)) => {
                let path = fetcher.cache().join("dreamsim").join(member);
                if !path.exists() {
                    unzip_member(&fetcher.file(DREAMSIM_ARCHIVE, None)?, member, &path)?;
                }
                Ok(path)
            }
        }
    }
}

/// A file with AlexNet in it: torchvision's if it is at hand, else a released checkpoint that is, else a download.
pub(super) fn alexnet(fetcher: &Fetcher) -> Result<PathBuf> {
    let is_cached = |name: &str| fetcher.download_path(name).exists();
    match (fetcher.own_weights(&ALEXNET.name()), Release::all().find(|release| is_cached(&release.file))) {
        (Some(own), _) => Ok(own),
        (None, Some(release)) if !is_cached(&ALEXNET.name()) => fetcher.released(release),
        _ => ALEXNET.path(fetcher),
    }
}

/// The files that `metric` reads, downloaded if need be.
pub fn of_metric(metric: Metric, fetcher: &Fetcher) -> Result<Vec<PathBuf>> {
    let files: &[Published] = match metric {
        Metric::Lpips => return Ok(vec![alexnet(fetcher)?]),
        Metric::LpipsVgg | Metric::Dists => &[VGG16],
        Metric::Openclip => &[OPENCLIP],
        Metric::Dino => &[DINOV2],
        Metric::Dreamsim => &DREAMSIM,
        Metric::Mse | Metric::Psnr | Metric::Ssim | Metric::Mae | Metric::MsSsim | Metric::Deltae => &[],
    };
    files.iter().map(|file| file.path(fetcher)).collect()
}

/// The file that FID and KID read, downloaded if need be.
pub fn inception(fetcher: &Fetcher) -> Result<PathBuf> {
    INCEPTION.path(fetcher)
}
