"""The weights that the built-in stages use by default, and how any weights are found.

They are sought in the folder that EGOCACHE_WEIGHTS names, then among earlier downloads, and only then online.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import urlparse

from egocache.pipeline.backbones.downloads import (
    Check,
    DownloadError,
    download,
    download_from_hub,
    download_path,
    in_hub_cache,
)
from egocache.support.digests import remembered_digest
from egocache.support.errors import InputError


class WeightsUnavailable(InputError):
    """A default model that is not on this machine and cannot be downloaded. The message says how to get it.

    A wrong file or name that the user gave is a plain `InputError`, so that it is never replaced by a fallback.
    """


@dataclass(frozen=True)
class HubModel:
    """A model on the Hugging Face Hub, at a fixed revision."""

    name: str
    licence: str
    repository: str
    revision: str
    digests: Mapping[str, str | None]  # by file name: its configuration, its weights, and then any others

    @property
    def source(self) -> str:
        return f"huggingface.co/{self.repository}"

    def find(self) -> Path | None:
        """The file of weights, if it is on this machine."""
        return _find(self.repository, list(self.digests)[1])

    def matches(self, path: Path) -> bool:
        digest = self.digests.get(path.name)
        return path.is_file() and (digest is None or remembered_digest(path) == digest)


@dataclass(frozen=True)
class Checkpoint:
    """A single file that its authors publish themselves."""

    name: str
    licence: str
    stage: str  # whose `weights` setting can name the file
    alternative: str  # how to name a stage that can take its place
    source: str  # the page that says how to get it
    filenames: tuple[str, ...]  # the authors' names for it and its variants, the best first
    hub_copy: tuple[str, str] | None = None  # a repository and a file in it
    address: str | None = None

    def find(self) -> Path | None:
        """The file, if it is on this machine."""
        places = [folder / filename for folder in _weights_folders() for filename in self.filenames]
        if self.address:
            places.append(download_path(self.address))
        found = next((path for path in places if path.is_file()), None)
        return found or (_find(*self.hub_copy) if self.hub_copy else None)

    def fetch(self, location: str | None, check: Check) -> Path:
        """The file or address that the user named, or else the published file. `check` vets downloads."""
        if location and location != self.address:  # stored recipes name the default by its address
            return self._named(location, check)
        if found := self.find():
            return found
        causes = []
        if self.hub_copy:
            try:
                return self._download_hub_copy(*self.hub_copy, check)
            except DownloadError as error:
                causes.append(f"Hugging Face: {error}")
        if self.address:
            try:
                return download(self.address, check)
            except DownloadError as error:
                causes.append(f"{urlparse(self.address).hostname}: {error}")
        cause = "; ".join(causes) or "its authors offer no direct link"
        raise WeightsUnavailable(f"{self.name}'s weights cannot be downloaded ({cause}). {self._advice}")

    @property
    def _advice(self) -> str:
        return (
            f"Get {self.filenames[0]} through {self.source}, and put it in a folder that EGOCACHE_WEIGHTS names, "
            f"or pass --set {self.stage}.weights=FILE."
        )

    def _named(self, location: str, check: Check) -> Path:
        advice = f"{self._advice} Or do without it: {self.alternative}."
        if urlparse(location).scheme in ("http", "https"):
            try:
                return download(location, check)
            except DownloadError as error:
                raise InputError(f"Could not download {location} ({error}). {advice}") from None
        if not (path := Path(location).expanduser()).is_file():
            raise InputError(f"{path} is not a file. {advice}")
        return path

    @staticmethod
    def _download_hub_copy(repository: str, filename: str, check: Check) -> Path:
        path = download_from_hub(repository, filename, "main")
        try:
            check(path)
        except InputError:
            path.unlink()  # or it would be found next time
            raise DownloadError("it is not the expected checkpoint") from None
        return path


@dataclass(frozen=True)
class PackagedModel:
    """Weights that are installed with a Python package. Finding them imports nothing."""

    name: str
    licence: str
    package: str
    paths: Mapping[str, str]  # within the package, by their labels in a recipe

    @property
    def source(self) -> str:
        return f"the package {self.package}"

    def files(self) -> dict[str, Path]:
        return {label: Path(str(distribution(self.package).locate_file(path))) for label, path in self.paths.items()}

    def find(self) -> Path | None:
        return next((path for path in self.files().values() if path.is_file()), None)


WHISPER_SMALL = HubModel(
    name="Whisper-small",
    licence="Apache-2.0",
    repository="openai/whisper-small",
    revision="973afd24965f72e36ca33b3055d56a652f456b4d",
    digests={
        "config.json": "ad501163d1fd7fee04bebfeb55ae5faf",
        "model.safetensors": "c4b28e0d19781a1e4e1cb10a0555904e",
        "generation_config.json": "0c2f91f50888bf497ccf79060105ecb4",
        "tokenizer.json": "2b544891ff19c166a22c08022f7457a2",
    },
)
CLIP_VIT_B32 = HubModel(
    name="CLIP ViT-B/32",
    licence="Apache-2.0",
    repository="timm/vit_base_patch32_clip_224.openai",
    revision="a6f597a30f7b82c51704746581f9a4e41421e878",
    digests={
        "open_clip_config.json": "4fc9c7d715b8a9830a076a67acd75022",
        "open_clip_model.safetensors": "5fc098cf94550c27e7e706ebf00a0bf6",
    },
)
RESNET_18 = HubModel(
    name="ResNet-18",
    licence="Apache-2.0",
    repository="timm/resnet18.a1_in1k",
    revision="491b427b45c94c7fb0e78b5474cc919aff584bbf",
    digests={
        "config.json": "2d2c1c7314788e4ab1e42b998e4d279f",
        "model.safetensors": "c88f7db97616cc1657366aba3bc62f0d",
    },
)
ROBERTA_BASE = HubModel(
    name="RoBERTa-base",
    licence="MIT",
    repository="FacebookAI/roberta-base",
    revision="e2da8e2f811d1448a5b465c236feacd80ffbac7b",
    digests={
        "config.json": "713bc6fb808cd733d66ee24d30a55824",
        "model.safetensors": "e99022bc77c0922622793f79a0f4d28c",
        "tokenizer.json": "6794bfcf990225244ec5544af3854eb6",
    },
)
# The next three have no pinned revision or digest, because their files could not be had to check one against.
WAVLM_BASE_PLUS = HubModel(
    name="WavLM Base+",
    licence="See its model card",
    repository="microsoft/wavlm-base-plus",
    revision="main",
    digests=dict.fromkeys(["config.json", "pytorch_model.bin", "preprocessor_config.json"]),
)
SIXDREPNET = Checkpoint(
    name="6DRepNet",
    licence="None stated; trained on research data",
    stage="sixdrepnet",
    alternative="--set pose=landmark-pose, or --stage landmark-pose",
    source="https://github.com/thohemp/6DRepNet",
    filenames=("6DRepNet_300W_LP_AFLW2000.pth",),
    hub_copy=("osanseviero/6DRepNet_300W_LP_AFLW2000", "model.pth"),  # the demo that its authors link to loads this
    address="https://cloud.ovgu.de/s/Q67RnLDy6JKLRWm/download/6DRepNet_300W_LP_AFLW2000.pth",
)
MAGFACE = Checkpoint(
    name="MagFace",
    licence="None stated; trained on research data",
    stage="magface",
    alternative="--set face=clip-face, or --stage clip-face",
    source="https://github.com/IrvingMeng/MagFace",
    filenames=("magface_epoch_00025.pth", "magface_iresnet50_MS1MV2_ddp_fp32.pth", "magface_iresnet18_casia_dp.pth"),
)
MTCNN = PackagedModel(
    name="MTCNN",
    licence="MIT",
    package="facenet-pytorch",
    paths={net: f"facenet_pytorch/data/{net}.pt" for net in ("pnet", "rnet", "onet")},
)
SILERO_VAD = PackagedModel(
    name="Silero VAD",
    licence="MIT",
    package="silero-vad",
    paths={"vad": "silero_vad/data/silero_vad_16k.safetensors"},
)
MODELS = WHISPER_SMALL, CLIP_VIT_B32, SIXDREPNET, MAGFACE, RESNET_18, ROBERTA_BASE, WAVLM_BASE_PLUS, MTCNN, SILERO_VAD

_PUBLISHED = {model.repository: model for model in MODELS if isinstance(model, HubModel)}


def hub_file(model: str, *filenames: str) -> Path:
    """A file of a local model folder or a Hub repository. Once downloaded, it needs no network.

    With several `filenames`, it is the first that the model has.
    """
    found = next(filter(None, (_find(model, filename) for filename in filenames)), None)
    if not found and (folder := _model_folder(model)):
        raise InputError(f"{folder} has no {' or '.join(filenames)}. Name a folder that holds the whole model.")
    path = found or _download_any(model, filenames)
    if model in _PUBLISHED and not _PUBLISHED[model].matches(path):
        raise InputError(
            f"{path} is not the file of {model} that egocache knows. Delete it and download it again, or use it as "
            f"it is by setting the stage's model to {path.parent.absolute()}."
        )
    return path


def _weights_folders() -> list[Path]:
    """The folder that EGOCACHE_WEIGHTS names, if it is set."""
    if not (name := os.environ.get("EGOCACHE_WEIGHTS")):
        return []
    if not (folder := Path(name).expanduser().absolute()).is_dir():
        raise InputError(f"EGOCACHE_WEIGHTS is {name}, which is not a folder. Name the folder that holds the weights.")
    return [folder]


def _model_folder(model: str) -> Path | None:
    """The folder that `model` names, or the model's folder in EGOCACHE_WEIGHTS, with or without its owner's name."""
    places = [Path(model).expanduser()]
    if model.count("/") == 1 and not model.startswith((".", "~", "/")):
        places += [folder / name for folder in _weights_folders() for name in (model, model.partition("/")[2])]
    return next((place for place in places if place.is_dir()), None)


def _find(model: str, filename: str) -> Path | None:
    if folder := _model_folder(model):
        return folder / filename if (folder / filename).is_file() else None
    latest = in_hub_cache(model, filename, "main")
    if not (published := _PUBLISHED.get(model)):
        return latest
    # Another revision will do if its files are the same. Loaders read the configuration from beside the weights.
    needed = [filename, *list(published.digests)[:2]]
    if latest and all(published.matches(latest.with_name(name)) for name in needed):
        return latest
    return in_hub_cache(model, filename, published.revision)


def _download_any(model: str, filenames: tuple[str, ...]) -> Path:
    published = _PUBLISHED.get(model)
    for filename in filenames:
        try:
            return download_from_hub(model, filename, published.revision if published else "main")
        except DownloadError as error:
            cause = str(error)
    if published:
        raise WeightsUnavailable(
            f"{published.name} cannot be downloaded ({cause}). Check the network, or run `hf download {model} "
            f"{' '.join(published.digests)} --revision {published.revision} --local-dir DIR/{model}` on another "
            "machine, and set EGOCACHE_WEIGHTS to a copy of DIR."
        )
    raise InputError(
        f"'{model}' is not a folder, and {filenames[0]} could not be fetched from the Hugging Face Hub under "
        f"that name ({cause}). Check the name and the network, or name a local folder."
    )
