"""The fastest runtime that a user could assemble on a CPU: each stock model, converted to OpenVINO.

Install it with `pip install --no-deps openvino`, which leaves out its telemetry. It picks bfloat16 where the CPU has
that. Without it, or on a GPU, the peer's rows are skipped.
"""

import warnings
from collections.abc import Callable
from importlib.util import find_spec

import open_clip
import torch
import transformers
from simulation.measuring import CLIP, DEVICE, Time, new_pose_model, timed

HAS_PEER = DEVICE.type == "cpu" and find_spec("openvino") is not None


class Stock(torch.nn.Module):
    """A library's model, as a function from one tensor to one tensor."""

    def __init__(self, model: torch.nn.Module, call: Callable = lambda model, inputs: model(inputs)) -> None:
        super().__init__()
        self.model, self.call = model.eval().to(DEVICE), call

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.call(self.model, inputs)


def stock_clip(model: str) -> Stock:
    name, tag = ("ViT-B-32-quickgelu", "openai") if model == CLIP else (f"local-dir:{model}", None)
    return Stock(open_clip.create_model(name, pretrained=tag).visual)


def stock_whisper(model: str) -> Stock:
    encoder = transformers.WhisperModel.from_pretrained(model, dtype=torch.float32).encoder
    return Stock(encoder, lambda encoder, mel: encoder(mel).last_hidden_state)


def stock_pose(weights) -> Stock:
    model = new_pose_model()
    model.load_state_dict(torch.load(weights))
    return Stock(model)


def openvino_time(stock: Stock, batches: list[torch.Tensor]) -> Time:
    """For inputs that are already normalised, on as many threads as torch has. Converting and compiling are free."""
    import openvino

    shapes = zip(*(batch.shape for batch in batches), strict=True)
    shape = [sizes[0] if len(set(sizes)) == 1 else -1 for sizes in shapes]  # fixed sizes are faster
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        traced = torch.jit.trace(stock, batches[0][:2], check_trace=False)
        model = openvino.convert_model(traced, input=[(shape, batches[0].dtype)])
    run = openvino.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": torch.get_num_threads()})
    run(batches[0].numpy())
    with timed() as taken:
        for batch in batches:
            run(batch.numpy())
    return taken
