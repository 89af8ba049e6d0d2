"""Each network alone, once loaded, beside OpenVINO and beside its stock library in float32.

6DRepNet and MagFace's iResNet-100 have seeded weights. So have the others where theirs cannot be downloaded.
"""

import argparse
import tempfile
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import numpy as np
import open_clip
import pandas as pd
import timm
import torch
import transformers
from PIL import Image
from simulation.ego4d_like import UTTERANCE_S, read_sound
from simulation.measuring import (
    CLIP,
    DEVICE,
    RESNET,
    ROBERTA,
    SHARED,
    WHISPER,
    cosines,
    hardware,
    published_or_seeded,
    save_seeded_pose_model,
    timed,
)
from simulation.peer import HAS_PEER, Stock, openvino_time, stock_clip, stock_pose, stock_whisper
from skimage.data import astronaut

from egocache.pipeline.backbones.image_model import ImageModel
from egocache.pipeline.backbones.magface import IResNet, load_face_model
from egocache.pipeline.backbones.roberta.dialogue import ContextTokenizer, DialogueTurn, Role
from egocache.pipeline.backbones.runtime import Runtime, to_numpy
from egocache.pipeline.backbones.sixdrepnet import load_pose_model
from egocache.pipeline.backbones.weights import hub_file
from egocache.pipeline.builtin.body import Body
from egocache.pipeline.builtin.clip import ClipLips
from egocache.pipeline.builtin.magface import MagFace
from egocache.pipeline.builtin.roberta import Roberta
from egocache.pipeline.builtin.sixdrepnet import SixDRepNetPose
from egocache.pipeline.builtin.whisper import Whisper
from egocache.support.hardware import fastest_dtype

IMAGENET = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
EXACT = {"exact": {"precision": "auto"}}
WITH_INT8 = EXACT | {"default": {"precision": "fast"}, "precision=int8": {"precision": "int8"}}


class Case(NamedTuple):
    batches: list  # as egocache takes them
    stock: Stock
    stock_input: Callable[[object], torch.Tensor]
    load: Callable[..., Callable]  # from a runtime and a variant's settings, to a function of a batch
    variants: dict[str, dict] = EXACT
    stock_rows: Callable[[np.ndarray], np.ndarray] = lambda output: output


def in_batches_of(stage: type, inputs) -> list:
    size = stage.batch_sizes[DEVICE.type]
    return [inputs[start : start + size] for start in range(0, len(inputs), size)]


def crops(count: int, size_px: int) -> np.ndarray:
    portrait, corners = Image.fromarray(astronaut()), np.random.default_rng(0).uniform(0, 200, (count, 2))
    return np.stack([portrait.resize((size_px, size_px), box=(x, y, x + 300, y + 300)) for x, y in corners])


def normalised(mean, std) -> Callable[[np.ndarray], torch.Tensor]:
    return lambda batch: torch.from_numpy((batch / 255 - mean) / std).float().permute(0, 3, 1, 2).contiguous()


def clip(scratch: Path, count: int) -> Case:
    name = published_or_seeded(CLIP, scratch)

    def load(runtime, **settings):
        return ImageModel.of(ClipLips.Settings(model=name, **settings)).load(runtime)

    normalise = normalised(open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    return Case(in_batches_of(ClipLips, crops(count, 224)), stock_clip(name), normalise, load, WITH_INT8)


def sixdrepnet(scratch: Path, count: int) -> Case:
    weights = save_seeded_pose_model(scratch / "pose.pth")
    return Case(
        in_batches_of(SixDRepNetPose, crops(count, 224)),
        stock_pose(weights),
        normalised(*IMAGENET),
        lambda runtime, **_: load_pose_model(weights, runtime),
        stock_rows=lambda rotations: rotations[:, :, 0],  # the direction of the first three outputs
    )


def whisper(scratch: Path, count: int) -> Case:
    name, length = published_or_seeded(WHISPER, scratch), round(16000 * UTTERANCE_S)
    demo = min(Path(str(files("egocache.demo")), "sample/v2/clips").glob("f*.mp4"))
    sound = read_sound(SHARED / "speech/ES2003a.flac" if SHARED.is_dir() else demo)
    utterances = list(np.resize(sound[::-1], (max(count // 16, 1), length))[:, ::-1].copy())  # from its end
    extractor = transformers.WhisperFeatureExtractor()

    def load(runtime, **settings):
        stage = Whisper(Whisper.Settings(**{"model": name, "padding_stride": 5} | settings))
        stage.load(runtime)
        return lambda batch: np.concatenate(stage.encoder(batch))

    return Case(
        in_batches_of(Whisper, utterances),
        stock_whisper(name),
        lambda batch: extractor(batch, sampling_rate=16000, return_tensors="pt").input_features,
        load,
        WITH_INT8 | {"exact": {"precision": "auto", "padding_stride": 1}},
        lambda windows: np.concatenate(windows[:, : length // 320]),
    )


def roberta(scratch: Path, count: int) -> Case:
    """Windows of real meetings where those are at hand. Both sides get them in order of length."""
    name, table = published_or_seeded(ROBERTA, scratch), SHARED / "ami/utterances.csv"
    texts = pd.read_csv(table).text.dropna().tolist() if table.exists() else ["Could you hold this for me?"] * 99999
    tokenize = ContextTokenizer(hub_file(name, "tokenizer.json"), Roberta.Settings(tokens=False), with_types=False)
    windows = [texts[start : start + 5] for start in range(0, 100 * count, 50)]
    contexts = sorted(
        (tokenize([DialogueTurn(Role.CURRENT, " ".join(each))]) for each in windows), key=lambda c: len(c.ids)
    )
    model = transformers.RobertaModel.from_pretrained(name, add_pooling_layer=False)

    def load(runtime, **settings):
        stage = Roberta(Roberta.Settings(model=name, **settings))
        stage.load(runtime)
        return runtime.inference()(lambda batch: to_numpy(stage.encoder(batch)))

    return Case(
        in_batches_of(Roberta, contexts),
        Stock(model, lambda model, ids: model(ids, attention_mask=ids != 1).last_hidden_state[:, 0]),
        lambda batch: torch.nn.utils.rnn.pad_sequence([torch.tensor(each.ids) for each in batch], True, 1),
        load,
        WITH_INT8,
    )


def magface(scratch: Path, count: int) -> Case:
    torch.manual_seed(0)
    network = IResNet(100)
    tensors = {f"features.module.{name}": tensor for name, tensor in network.state_dict().items()}
    torch.save({"state_dict": tensors}, scratch / "magface.pth")
    return Case(
        in_batches_of(MagFace, crops(count // 2, 112)),
        Stock(network),
        lambda batch: normalised(0, 1)(batch[..., ::-1]),
        lambda runtime, **_: load_face_model(scratch / "magface.pth", runtime),
    )


def body(scratch: Path, count: int) -> Case:
    model = ImageModel.of(Body.Settings(model=published_or_seeded(RESNET, scratch)))
    network = timm.create_model(f"local-dir:{model.files['config'].parent}", pretrained=True, num_classes=0)
    batches = in_batches_of(Body, crops(2 * count, 224))
    return Case(batches, Stock(network), normalised(*IMAGENET), lambda runtime, **_: model.load(runtime))


def compare(name: str, case: Case) -> None:
    tensors = [case.stock_input(batch).to(DEVICE) for batch in case.batches]
    with torch.no_grad():
        if DEVICE.type == "cuda":
            case.stock(tensors[0])  # the first call sets kernels up
        with timed() as usual:
            expected = np.concatenate([case.stock_rows(case.stock(batch).cpu().numpy()) for batch in tensors])
    peer = openvino_time(case.stock, tensors) if HAS_PEER else None
    print(f"{name}, {sum(map(len, tensors))} inputs: stock {usual}; OpenVINO {peer or 'skipped'}")
    for variant, settings in case.variants.items():
        runtime = Runtime(DEVICE, fastest_dtype(DEVICE), allows_int8=True)
        encode = case.load(runtime, **settings)
        encode(case.batches[0])
        with timed() as ours:
            found = np.concatenate([encode(batch) for batch in case.batches])
        ratios = (f"{other.ratio_to(ours)} {label}" for label, other in (("OpenVINO", peer), ("stock", usual)) if other)
        agreement = cosines(found[:, : expected.shape[1]], expected).mean()
        print(f"  {variant} ({runtime.precision}): {ours}; {'; '.join(ratios)}; cosine {agreement:.4f}", flush=True)


def main() -> None:
    cases = {case.__name__: case for case in (clip, sixdrepnet, whisper, roberta, magface, body)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(cases), help=f"of {', '.join(cases)}")
    parser.add_argument("--count", type=int, default=32, help="of faces; other inputs are in proportion")
    options = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        for name in options.names:
            compare(name, cases[name](Path(folder), options.count))


if __name__ == "__main__":
    main()
