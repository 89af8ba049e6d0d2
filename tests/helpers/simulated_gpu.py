"""A stand-in for a GPU, so that the CUDA branches run on any machine.

Its tensors report `cuda:0`, so PyTorch applies CUDA's own autocast rules to them. They refuse what a GPU refuses:
mixing with CPU tensors, and conversion to NumPy. The arithmetic is done on the CPU. It cannot show faults in CUDA's
kernels, nor speed or memory use, and its backward pass gives stand-in gradients.
"""

import threading
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
TAKES_CPU_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
CROSSES_DEVICES = {aten.copy_, aten._pack_padded_sequence}
PRODUCTS = {aten.linear, aten.addmm, aten.mm, aten.bmm, aten.baddbmm, aten.convolution}


@dataclass
class Gpu:
    fault: str = ""  # once set, every operation fails with it, as after a lasting CUDA error
    operations: int = 0


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=CUDA, **layout)
        tensor.inner = inner
        return tensor

    def __repr__(self):
        return f"GpuTensor({self.inner!r})"

    def tolist(self):
        return self.inner.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return compute(func, args, kwargs or {})


def compute(func, args, kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    has_gpu_input = any(isinstance(each, GpuTensor) for each in tensors)
    target = kwargs.get("device")
    gives_gpu_output = torch.device(target).type == "cuda" if target else has_gpu_input
    if not (has_gpu_input or gives_gpu_output):
        return func(*args, **kwargs)
    if has_gpu_input and func.overloadpacket not in CROSSES_DEVICES:
        indices = args[1] if func.overloadpacket in TAKES_CPU_INDICES and isinstance(args[0], GpuTensor) else ()
        if any(not isinstance(t, GpuTensor) and t.ndim and all(t is not i for i in indices) for t in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({func})")

    inner_args, inner_kwargs = tree_map_only(GpuTensor, lambda each: each.inner, (args, kwargs))
    if target:
        inner_kwargs = inner_kwargs | {"device": CPU}
    if func.overloadpacket in (aten._softmax, aten._log_softmax) and args[2]:  # half in and float out
        inner_args = inner_args[0].float(), args[1], False
    types = {each.dtype for each in tensors}
    with torch.autocast("cpu", enabled=False):
        if func.overloadpacket in PRODUCTS and types in ({torch.float16}, {torch.bfloat16}):
            # Tensor cores add up in float32 too, and a CPU takes far longer over half precision.
            result = func(*tree_map_only(torch.Tensor, torch.Tensor.float, inner_args), **inner_kwargs).to(*types)
        else:
            result = func(*inner_args, **inner_kwargs)
    if func.overloadpacket is aten.copy_:
        return args[0]
    if func.overloadpacket is aten._pack_padded_sequence:
        return GpuTensor(result[0]), result[1]  # the batch sizes stay on the CPU
    if not gives_gpu_output:
        return result
    # A view is an inference tensor only if its base is one.
    with torch.inference_mode(args[0].is_inference() if func.is_view else torch.is_inference_mode_enabled()):
        result = tree_map_only(torch.Tensor, GpuTensor, result)
    return return_and_correct_aliasing(func, args, kwargs, result)


class Operations(TorchDispatchMode):
    """Also catches the operations that have no GPU tensor among their inputs, such as `ones(device="cuda")`."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if types or "cuda" in str(kwargs.get("device")):
            self.gpu.operations += 1
            if self.gpu.fault:
                raise torch.AcceleratorError(self.gpu.fault)
        if torch.is_inference_mode_enabled() and func.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
            with self:  # `to` and the like arrive whole in this mode
                return func.decompose(*args, **kwargs)
        return compute(func, args, kwargs)


class Constructors(TorchFunctionMode):
    """The calls that would allocate GPU or pinned memory without passing through `Operations`."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and "cuda" in str(kwargs.get("device")):
            return func(*args, **kwargs | {"device": None}).to(CUDA)
        if func is torch.Tensor.new_tensor and args[0].is_cuda:
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(CUDA)
        if func in (torch.lstm, torch.gru) and args[0].is_cuda:  # their cells have kernels for CUDA alone
            assert all(t.is_cuda for t in tree_leaves(args[2:]) if isinstance(t, torch.Tensor))
            on_cpu = tree_map_only(GpuTensor, lambda t: t.float().cpu(), args)
            return tree_map_only(torch.Tensor, lambda t: t.to(CUDA), func(*on_cpu))
        if func is torch.Tensor.backward and args[0].is_cuda:
            return give_stand_in_gradients(args[0])
        if func is torch.Tensor.pin_memory:
            return args[0].clone()
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and args[0].is_cuda:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            is_array = lambda each: hasattr(each, "__len__") and not isinstance(each, torch.Tensor)  # noqa: E731
            index = tuple(
                torch.tensor(each, dtype=None if len(each) else int) if is_array(each) else each for each in index
            )
            values = [v if isinstance(v, torch.Tensor) else torch.tensor(v).to(args[0]) for v in args[2:]]
            return func(args[0], index, *values)
        return func(*args, **kwargs)


def give_stand_in_gradients(loss):
    """Autograd's engine asks the driver for its streams, so each weight that the loss depends on gets ones."""
    nodes, seen = [loss.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) and node not in seen:
            seen.add(node)
            nodes += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                node.variable.grad = torch.ones_like(node.variable)


def refuse_hub_kernels(*_, **__):
    raise AssertionError("On a GPU, transformers would download kernels and run them. Load with use_kernels=False.")


@contextmanager
def simulated_gpu(capability=(8, 0)):
    if torch.cuda.is_available():
        pytest.skip("there is a real GPU: run `egocache doctor`")
    gpu, run = Gpu(), threading.Thread.run
    answers = {
        "_lazy_init": None,
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": capability,
        "get_device_name": "Simulated GPU",
        "is_bf16_supported": capability >= (8, 0),
        "is_current_stream_capturing": False,
        "mem_get_info": (1 << 33, 1 << 33),
        "synchronize": None,
        "empty_cache": None,
    }

    def run_with_gpu(thread):  # modes belong to one thread
        with Constructors(), Operations(gpu):
            run(thread)

    torch._C._ensureCUDADeviceGuardSet()
    with torch.backends.cudnn.flags(enabled=False), pytest.MonkeyPatch.context() as patch:
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        # `Module.to` then makes new parameters, where it would put a GPU's data into a CPU's tensor.
        patch.setattr(torch, "_has_compatible_shallow_copy_type", lambda *pair: not any(t.is_cuda for t in pair))
        patch.setattr("transformers.modeling_utils.kernelize", refuse_hub_kernels, raising=False)
        patch.setattr(torch._C, "_set_cudnn_enabled", lambda _: None)
        patch.setattr(threading.Thread, "run", run_with_gpu)
        with Constructors(), Operations(gpu):
            yield gpu
