"""The weights that the built-in stages use by default, and how any weights are found.

They are sought in the folder that EGOCACHE_WEIGHTS names, then among earlier downloads, and only then online.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import urlparse

from platformdirs import user_cache_path

from egocache.support.digests import remembered_digest
from egocache.support.errors import InputError
from egocache.support.files import replacing
from egocache.support.terminal import log

Check = Callable[[Path], object]  # raises InputError if a file is not the one that was wanted

_HUB = "huggingface.co"
_CONNECT_AND_READ_TIMEOUTS_S = 5, 30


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
        return f"{_HUB}/{self.repository}"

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
    alternative: str  # the options that name a stage in its place
    source: str  # the page that says how to get it
    filenames: tuple[str, ...]  # the authors' names for it and its variants, the best first
    hub_copy: tuple[str, str] | None = None  # a repository and a file in it
    address: str | None = None

    def find(self) -> Path | None:
        """The file, if it is on this machine."""
        places = [folder / filename for folder in _weights_folders() for filename in self.filenames]
        if self.address:
            places.append(_download_path(self.address))
        found = next((path for path in places if path.is_file()), None)
        return found or (_find(*self.hub_copy) if self.hub_copy else None)

    def fetch(self, location: str | None, check: Check) -> Path:
        """The file or address that the user named, or else the published file. `check` vets downloads."""
        advice = (
            f"Get {self.filenames[0]} through {self.source}, and put it in a folder that EGOCACHE_WEIGHTS names, "
            f"or pass --set {self.stage}.weights=FILE."
        )
        if location and location != self.address:  # stored recipes name the default by its address
            return _named_file(location, check, f"{advice} Or do without it: {self.alternative}.")
        if found := self.find():
            return found
        cause = "its authors offer no direct link"
        try:
            if self.hub_copy:
                return _download_from_hub(*self.hub_copy, check)
        except ConnectionError as error:
            cause = str(error)
        try:
            if self.address:
                return _download(self.address, check)
        except ConnectionError as error:
            cause += f"; {error}"
        raise WeightsUnavailable(f"{self.name}'s weights cannot be downloaded ({cause}). {advice}")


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
_MTCNN_PATHS = {net: f"facenet_pytorch/data/{net}.pt" for net in ("pnet", "rnet", "onet")}
MTCNN = PackagedModel("MTCNN", "MIT", "facenet-pytorch", _MTCNN_PATHS)
SILERO_VAD = PackagedModel("Silero VAD", "MIT", "silero-vad", {"vad": "silero_vad/data/silero_vad_16k.safetensors"})
MODELS = WHISPER_SMALL, CLIP_VIT_B32, SIXDREPNET, MAGFACE, RESNET_18, ROBERTA_BASE, WAVLM_BASE_PLUS, MTCNN, SILERO_VAD

_PUBLISHED = {model.repository: model for model in MODELS if isinstance(model, HubModel)}


def hub_file(model: str, *filenames: str) -> Path:
    """A file of a local model folder or a Hub repository. With several `filenames`, it is the first that exists."""
    path = next(filter(None, (_find(model, name) for name in filenames)), None) or _download_any(model, filenames)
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
    """A model's file, if it is on this machine."""
    from huggingface_hub import try_to_load_from_cache

    if folder := _model_folder(model):
        return folder / filename if (folder / filename).is_file() else None
    with suppress(ValueError):  # not a repository's name
        path = try_to_load_from_cache(model, filename)
        if published := _PUBLISHED.get(model):
            # Another revision will do if its files are the same. Loaders read the configuration beside the weights.
            needed = [filename, *list(published.digests)[:2]]
            if not (isinstance(path, str) and all(published.matches(Path(path).with_name(name)) for name in needed)):
                path = try_to_load_from_cache(model, filename, revision=published.revision)
        return Path(path) if isinstance(path, str) else None
    return None


def _named_file(location: str, check: Check, advice: str) -> Path:
    """The file or address that a user named."""
    if urlparse(location).scheme in ("http", "https"):
        try:
            return _download(location, check)
        except ConnectionError as error:
            raise InputError(f"Could not download {location} ({error}). {advice}") from None
    if not (path := Path(location).expanduser()).is_file():
        raise InputError(f"{path} is not a file. {advice}")
    return path


def _download_any(model: str, filenames: tuple[str, ...]) -> Path:
    if folder := _model_folder(model):
        raise InputError(f"{folder} has no {' or '.join(filenames)}. Name a folder that holds the whole model.")
    for filename in filenames:
        try:
            return _download_from_hub(model, filename)
        except ConnectionError as error:
            cause = str(error)
    if published := _PUBLISHED.get(model):
        raise WeightsUnavailable(
            f"{published.name} cannot be downloaded ({cause}). Check the network, or run `hf download {model} "
            f"{' '.join(published.digests)} --revision {published.revision} --local-dir DIR/{model}` on another "
            "machine, and set EGOCACHE_WEIGHTS to a copy of DIR."
        )
    raise InputError(
        f"'{model}' is not a folder, and {filenames[0]} could not be fetched from the Hugging Face Hub under "
        f"that name ({cause}). Check the name and the network, or name a local folder."
    )


def _download_from_hub(repository: str, filename: str, check: Check = Path.stat) -> Path:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    revision = _PUBLISHED[repository].revision if repository in _PUBLISHED else "main"
    with _downloading_from(_HUB):
        # Without a network this fails at once, where the download itself would retry for half a minute.
        get_hf_file_metadata(hf_hub_url(repository, filename, revision=revision))
        path = Path(hf_hub_download(repository, filename, revision=revision))
        try:
            check(path)
        except InputError:
            path.unlink()  # or it would be found next time
            raise
        return path


def _download_path(address: str) -> Path:
    from pooch.utils import unique_file_name

    return user_cache_path("egocache") / "weights" / unique_file_name(address)


def _download(address: str, check: Check) -> Path:
    """Download a file unless that was done before. It is kept only if `check` accepts it."""
    import pooch

    if not (path := _download_path(address)).is_file():
        with _downloading_from(urlparse(address).hostname):
            log.info("Downloading %s", address)
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as partial:
                pooch.HTTPDownloader(timeout=_CONNECT_AND_READ_TIMEOUTS_S)(address, partial, None)
                check(partial)  # dead links often answer with a web page
    return path


@contextmanager
def _downloading_from(host: str | None) -> Iterator[None]:
    """Raises `ConnectionError`, with just the cause, if EGOCACHE_DOWNLOADS forbids the host or the download fails."""
    given = os.environ.get("EGOCACHE_DOWNLOADS", "")
    if (allowed := given.strip().lower() or "all") not in ("all", "hub", "none"):
        raise InputError(f"EGOCACHE_DOWNLOADS is '{given}'. Set it to all, hub or none.")
    if allowed == "none" or (allowed == "hub" and host != _HUB):
        raise ConnectionError(f"{host}: EGOCACHE_DOWNLOADS is {allowed}")
    try:
        yield
    except InputError:
        raise ConnectionError(f"{host}: it is not the expected checkpoint") from None
    except Exception as error:  # the Hub's client raises from several unrelated families
        cause = str(error).strip().partition("\n")[0].rstrip(".")[:160]
        raise ConnectionError(f"{host}: {cause or type(error).__name__}") from None
