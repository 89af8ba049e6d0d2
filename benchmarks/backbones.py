"""RoBERTa, MagFace and the body's ResNet-18 beside stock float32 in batches of 32: the networks alone, once loaded.

MagFace's iResNet-100 has seeded weights. So have the others where theirs cannot be downloaded.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from simulation.measuring import (
    BATCH,
    DEVICE,
    RESNET,
    ROBERTA,
    cosines,
    hardware,
    in_batches,
    published_or_seeded,
    timed,
)
from skimage.data import astronaut

from egocache.pipeline.backbones.image_model import ImageModel
from egocache.pipeline.backbones.magface import FaceEmbedder, IResNet
from egocache.pipeline.backbones.roberta.context_tokens import Context, ContextTokenizer
from egocache.pipeline.backbones.roberta.encoder import RobertaEncoder
from egocache.pipeline.backbones.runtime import Runtime, to_numpy
from egocache.pipeline.backbones.weights import hub_file
from egocache.pipeline.builtin.body import Body
from egocache.pipeline.builtin.magface import MagFace
from egocache.pipeline.builtin.roberta import Roberta
from egocache.support.hardware import fastest_dtype


def crops(count: int, size_px: int) -> np.ndarray:
    portrait, corners = Image.fromarray(astronaut()), np.random.default_rng(0).uniform(0, 200, (count, 2))
    return np.stack([portrait.resize((size_px, size_px), box=(x, y, x + 300, y + 300)) for x, y in corners])


def magface(scratch: Path, count: int):
    torch.manual_seed(0)
    network, faces = IResNet(100).to(DEVICE), crops(count, 112)
    tensors = {f"features.module.{name}": tensor for name, tensor in network.eval().state_dict().items()}
    torch.save({"state_dict": tensors}, scratch / "magface.pth")

    def stock(batch):
        return network(torch.from_numpy(batch).to(DEVICE).flip(-1).permute(0, 3, 1, 2).contiguous() / 255)

    return faces, stock, lambda runtime: FaceEmbedder(scratch / "magface.pth", runtime)


def body(scratch: Path, count: int):
    model = ImageModel.of(Body.Settings(model=published_or_seeded(RESNET, scratch)))
    network = timm.create_model(f"local-dir:{model.config_file.parent}", pretrained=True, num_classes=0)
    preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(network) | {"crop_pct": 1})
    network.eval().to(DEVICE)

    def stock(batch):
        return network(torch.stack([preprocess(Image.fromarray(crop)) for crop in batch]).to(DEVICE))

    return crops(4 * count, 224), stock, model.load


def roberta(scratch: Path, count: int):
    """Seeded tokens, 20 to 80 to a context. As the stage does, ours are put in order of length."""
    name, rng = published_or_seeded(ROBERTA, scratch), np.random.default_rng(0)
    network = transformers.RobertaModel.from_pretrained(name, add_pooling_layer=False).to(DEVICE)
    rows = [(0, *rng.integers(4, 5000, length).tolist(), 2) for length in rng.integers(18, 79, 4 * count)]

    def stock(batch):
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(each.ids) for each in batch], True, 1).to(DEVICE)
        return network(ids, attention_mask=ids != 1).last_hidden_state[:, 0]

    def load(runtime: Runtime):
        tokenizer = ContextTokenizer(hub_file(name, "tokenizer.json"), Roberta.Settings(), with_types=False)
        encoder = runtime.prepare(RobertaEncoder(hub_file(name, "model.safetensors"), tokenizer))
        return runtime.inference()(lambda batch: to_numpy(encoder(batch)))

    return [Context(ids, (0,) * len(ids), "") for ids in rows], stock, load


def compare(stage, inputs, stock, load) -> None:
    in_batches(inputs[:BATCH], stock)  # the first call sets kernels up
    with timed() as usual:
        expected = in_batches(inputs, stock)
    print(f"{stage.__name__}, {len(inputs)} inputs: stock {usual}")
    order = sorted(range(len(inputs)), key=lambda row: len(getattr(inputs[row], "ids", ())))
    ordered = [inputs[row] for row in order] if stage is Roberta else inputs
    for dtype in dict.fromkeys([fastest_dtype(DEVICE), torch.float32]):
        encode, size = load(Runtime(DEVICE, dtype)), stage.batch_sizes[DEVICE.type]
        encode(ordered[:size])
        with timed() as ours:
            found = [encode(ordered[start : start + size]) for start in range(0, len(ordered), size)]
        agreement = cosines(found, [expected[row] for row in order]).mean()
        print(f"  {dtype}: {ours.against(usual)}; cosine {agreement:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=64, help="of faces; there are four times as many other inputs")
    count = parser.parse_args().count
    print(hardware())
    with tempfile.TemporaryDirectory() as name:
        for stage, set_up in (Roberta, roberta), (MagFace, magface), (Body, body):
            compare(stage, *set_up(Path(name), count))


if __name__ == "__main__":
    main()
