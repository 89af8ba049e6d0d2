"""Write the statistics that the int8 layers of CLIP, Whisper-small and RoBERTa are rounded by.

The inputs are fixed: scikit-image's public-domain photographs, and the demo's synthetic speech and sentences.
No benchmark or test judges accuracy on them.
"""

from collections import defaultdict
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch
from demo_sample import sentences
from PIL import Image
from safetensors.torch import save
from skimage import data
from torch import nn

from egocache.cache_schema.clip import Media
from egocache.pipeline.backbones import kernels
from egocache.pipeline.backbones.image_model import ImageModel, ImageSettings
from egocache.pipeline.backbones.kernels import CALIBRATIONS
from egocache.pipeline.backbones.roberta.dialogue import ContextTokenizer, DialogueTurn, Role
from egocache.pipeline.backbones.runtime import Runtime
from egocache.pipeline.builtin.roberta import Roberta
from egocache.pipeline.builtin.whisper import Whisper
from egocache.pipeline.media.audio import SAMPLE_RATE_HZ, sounds_at
from egocache.support.digests import digest_file

RUNTIME = Runtime(torch.device("cpu"), torch.float32)
LINES = sentences.requests("train") + sentences.remarks("train") + ["Yeah.", "Okay, so um", "No, I think not.", ""]


def calibrate(name: str, weights: Path, network: nn.Module, run: Callable[[], object], leave: tuple[str, ...]) -> None:
    """Record every linear layer's inputs during `run`, except those whose names begin with `leave`."""
    inputs = defaultdict(list)
    for label, layer in network.named_modules():
        if isinstance(layer, nn.Linear) and not label.startswith(leave):
            layer.register_forward_pre_hook(
                lambda _, given, to=inputs[label]: to.append(given[0].flatten(0, -2).clone())
            )
    with RUNTIME.inference():
        run()
    statistics = {}
    for label, batches in inputs.items():
        spread, mean = torch.std_mean(torch.cat(batches), dim=0)
        # A channel that is quiet here may not be on other inputs.
        statistics[label] = torch.stack([mean, spread.clamp(min=spread.median() / 4)]).half()
    CALIBRATIONS.mkdir(exist_ok=True)
    (CALIBRATIONS / f"{name}-{digest_file(weights)}.safetensors").write_bytes(save(statistics))
    print(f"{name}: {len(statistics)} layers")


def clip() -> None:
    model, rng = ImageModel.of(ImageSettings()), np.random.default_rng(0)
    squares = [(data.astronaut(), *rng.normal((224, 145), 4), side) for side in (16, 24, 32, 40, 48, 56, 64, 80)]
    squares += [(data.astronaut(), 225, 125, side) for side in (110, 140, 170, 240)]
    squares += [(data.camera(), 230, 150, 60), (data.camera(), 230, 150, 140)]
    squares += [(data.chelsea(), 250, 200, 100), (data.coffee(), 200, 200, 60)]
    crops = [
        Image.fromarray(picture)
        .convert("RGB")
        .resize((224, 224), box=(x - side / 2, y - side / 2, x + side / 2, y + side / 2))
        for picture, x, y, side in squares
    ]
    encoder = model.load(RUNTIME)
    # Patches have no bias. The last block's later layers see one token in fifty, so they cost little as they are.
    leave = "conv1.", "transformer.11.after_attention", "transformer.11.feed_forward"
    calibrate("clip", model.files["weights"], encoder.network, lambda: encoder(np.stack(crops)), leave)


def whisper() -> None:
    stage = Whisper(Whisper.Settings())
    stage.load(RUNTIME)
    clips = sorted(Path(str(files("egocache.demo")), "sample/v2/clips").glob("*.mp4"))
    rng, waveforms = np.random.default_rng(0), []
    for path, seconds, noise in zip(clips, (2, 4, 6, 8), (0.03, 0.01, 0.003, 0), strict=False):
        (sound,) = sounds_at(Media(path=str(path)), [range(seconds * SAMPLE_RATE_HZ)])
        waveforms.append(sound.waveform + rng.normal(0, noise, len(sound.waveform)).astype(np.float32))
    encoder = stage.encoder
    calibrate("whisper", stage.files()["weights"], encoder.network, lambda: encoder.whole_windows(waveforms), ())


def roberta() -> None:
    stage = Roberta(Roberta.Settings())
    stage.load(RUNTIME)
    tokenize, rng = ContextTokenizer(stage.files()["tokenizer"], stage.settings, False), np.random.default_rng(0)
    contexts = []
    for count in list(range(8)) * 3:
        roles = [*rng.choice([Role.WEARER, Role.THIRD_PERSON], count), Role.CURRENT]
        contexts.append(tokenize([DialogueTurn(Role(role), rng.choice(LINES)) for role in roles]))
    last = "model.encoder.layer.11."  # all but its keys and values are computed for one token
    leave = tuple(last + name for name in ("attention.self.query", "attention.output", "intermediate", "output"))
    calibrate("roberta", stage.files()["weights"], stage.encoder, lambda: [stage.encoder([c]) for c in contexts], leave)


if __name__ == "__main__":
    kernels._has_fast_onednn = lambda: False  # the layers must stay torch's own to be watched
    clip()
    whisper()
    roberta()
