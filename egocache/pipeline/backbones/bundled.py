"""Weights that come inside packages, as a stage's `files` names them. Finding them imports nothing."""

from importlib.metadata import distribution
from pathlib import Path


def vad_files() -> dict[str, Path]:
    return {"vad": _file("silero-vad", "silero_vad/data/silero_vad_16k.safetensors")}


def mtcnn_files() -> dict[str, Path]:
    return {net: _file("facenet-pytorch", f"facenet_pytorch/data/{net}.pt") for net in ("pnet", "rnet", "onet")}


def _file(package: str, name: str) -> Path:
    return Path(str(distribution(package).locate_file(name)))
