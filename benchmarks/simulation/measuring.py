"""What the speed benchmarks share: a stopwatch, agreement, and models that need no download."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import open_clip
import timm
import torch
import transformers
from safetensors.torch import save_file
from sixdrepnet.model import SixDRepNet
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.processors import RobertaProcessing

from egocache.pipeline.backbones.weights import hub_file
from egocache.support.errors import InputError
from egocache.support.files import write_json
from egocache.support.hardware import choose_device, device_name, fastest_dtype

SHARED = Path(__file__).resolve().parents[3] / "shared/data"
DEVICE = choose_device("auto")
BATCH = 32

torch.backends.cudnn.allow_tf32 = False  # or the baseline's convolutions would not be in float32
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def hardware() -> str:
    name = device_name(DEVICE)
    return (
        f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}, auto precision {fastest_dtype(DEVICE)}"
    )


@dataclass
class Time:
    wall_s: float = 0
    cpu_s: float = 0

    def __add__(self, other: "Time") -> "Time":
        return Time(self.wall_s + other.wall_s, self.cpu_s + other.cpu_s)

    def __sub__(self, other: "Time") -> "Time":
        return Time(self.wall_s - other.wall_s, self.cpu_s - other.cpu_s)

    def __str__(self) -> str:
        return f"{self.wall_s:.1f} s (CPU {self.cpu_s:.1f} s)"

    def ratio_to(self, ours: "Time") -> str:
        return f"{self.wall_s / ours.wall_s:.2f}x (CPU {self.cpu_s / ours.cpu_s:.2f}x)"

    def against(self, usual: "Time") -> str:
        return f"{self}, {usual.ratio_to(self)}"


@contextmanager
def timed() -> Iterator[Time]:
    taken, started = Time(), Time(time.perf_counter(), time.process_time())
    yield taken
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    taken.wall_s, taken.cpu_s = time.perf_counter() - started.wall_s, time.process_time() - started.cpu_s


def warm_up() -> None:
    """Or whichever side ran first would pay for setting up the matrix and convolution libraries."""
    for dtype in torch.float32, fastest_dtype(DEVICE):
        pixels = torch.ones(1, 8, 8, 8, device=DEVICE, dtype=dtype)
        (torch.conv2d(pixels, pixels, padding=4) @ pixels.new_ones(9, 9)).cpu()


def cosines(ours, stock) -> np.ndarray:
    """Row by row, of arrays or of lists of them."""
    left, right = (torch.tensor(np.vstack(rows), dtype=torch.float64) for rows in (ours, stock))
    return torch.cosine_similarity(left, right).numpy()


def in_batches(items, encode) -> list[np.ndarray]:
    """A row for each item."""
    with torch.no_grad():
        batches = (encode(items[start : start + BATCH]) for start in range(0, len(items), BATCH))
        return [row for batch in batches for row in batch.cpu().numpy()]


def stock_whisper_steps(model: str, waveforms: list[np.ndarray]) -> list[np.ndarray]:
    encoder = transformers.WhisperModel.from_pretrained(model, dtype=torch.float32).encoder.to(DEVICE)
    extractor = transformers.WhisperFeatureExtractor()

    def encode(batch):
        mel = extractor(batch, sampling_rate=16000, return_tensors="pt").input_features
        return encoder(mel.to(DEVICE)).last_hidden_state

    windows = in_batches(waveforms, encode)
    return [steps[: -(-len(waveform) // 320)] for steps, waveform in zip(windows, waveforms, strict=True)]


def can_download(name: str) -> bool:
    try:
        hub_file(name, _MODELS[name][0])
    except InputError:
        return False
    return True


def published_or_seeded(name: str, scratch: Path) -> str:
    """The model's name or, if it cannot be downloaded, a folder with seeded weights of the same shapes."""
    if can_download(name):
        return name
    print(f"{name} cannot be downloaded. Its weights are seeded: times hold, and agreement says little.")
    (folder := scratch / name).mkdir(parents=True)
    torch.manual_seed(0)
    _MODELS[name][1](folder)
    return str(folder)


def new_pose_model() -> SixDRepNet:
    return SixDRepNet(backbone_name="RepVGG-B1g2", backbone_file="", deploy=True, pretrained=False).eval()


def save_seeded_pose_model(path: Path) -> Path:
    torch.manual_seed(0)
    model = new_pose_model()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    torch.save(model.state_dict(), path)
    return path


def whisper_small_config() -> transformers.WhisperConfig:
    sizes = {"layers": 12, "attention_heads": 12, "ffn_dim": 3072}
    halves = {f"{half}_{key}": size for half in ("encoder", "decoder") for key, size in sizes.items()}
    return transformers.WhisperConfig(d_model=768, **halves)


def _seeded_whisper(folder: Path) -> None:
    transformers.WhisperModel(whisper_small_config()).save_pretrained(folder)


def _seeded_clip(folder: Path) -> None:
    config = open_clip.get_model_config("ViT-B-32-quickgelu")
    write_json(folder / "open_clip_config.json", {"model_cfg": config})
    save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")


def _seeded_roberta(folder: Path) -> None:
    config = transformers.RobertaConfig(max_position_embeddings=514, type_vocab_size=1)
    transformers.RobertaModel(config).save_pretrained(folder)
    words = {word: number for number, word in enumerate(["<s>", "<pad>", "</s>", "<unk>"])}
    tokenizer = Tokenizer(WordLevel(words | {str(number): number for number in range(4, 5000)}, "<unk>"))
    tokenizer.post_processor = RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.save(str(folder / "tokenizer.json"))


def _seeded_resnet(folder: Path) -> None:
    timm.models.save_for_hf(timm.create_model("resnet18"), folder, safe_serialization=True)


WHISPER, CLIP = "openai/whisper-small", "timm/vit_base_patch32_clip_224.openai"
ROBERTA, RESNET = "FacebookAI/roberta-base", "timm/resnet18.a1_in1k"
_MODELS = {
    WHISPER: ("model.safetensors", _seeded_whisper),
    CLIP: ("open_clip_model.safetensors", _seeded_clip),
    ROBERTA: ("model.safetensors", _seeded_roberta),
    RESNET: ("model.safetensors", _seeded_resnet),
}
