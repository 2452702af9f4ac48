"""A GPU that is not there. Its tensors are the CPU's, with a tag on their storage, and mixing the two kinds raises."""

from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import bitsandbytes  # noqa: F401 (at its import, it looks for a real GPU)
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.utils import is_torch_cuda_available

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
EITHER = None  # of what an operator makes from nothing, as in a backward formula: the real one would follow its inputs
BYTES = 2**31
aten = torch.ops.aten


def place_of(tensor):
    return getattr(tensor.untyped_storage(), "place", CPU)


def put(result, place):
    for tensor in tensors_in(result):
        tensor.untyped_storage().place = place
    return result


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and not leaf.is_meta]


class Operators(TorchDispatchMode):
    """Passes tags from inputs to outputs, also in the backward pass."""

    on_gpu = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            inputs = tensors_in((args, kwargs))
            if operator.overloadpacket is aten.set_:  # as torch.load does it
                return operator(*args, **kwargs)
            if operator.overloadpacket is aten.copy_:
                inputs = inputs[:1]
            if operator.overloadpacket in (aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_):
                indices = set(map(id, args[1]))  # which may stay on the CPU
                inputs = [each for each in inputs if id(each) not in indices or place_of(each) == GPU]
            places = set(map(place_of, inputs))
            if GPU in places:
                self.on_gpu += 1
                if any(place_of(each) == CPU and each.dim() for each in inputs):
                    raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
            if operator is aten.bmm.dtype:  # only a GPU has it
                operator, args = aten.bmm.default, [each.float() for each in args[:2]]
            result = operator(*args, **kwargs)
            known = {id(each.untyped_storage()) for each in tensors_in((args, kwargs)) if place_of(each) is not EITHER}
            new = [each for each in tensors_in(result) if id(each.untyped_storage()) not in known]
            put(new, GPU if GPU in places else CPU if CPU in places else EITHER)
            return result


class Functions(TorchFunctionMode):
    """Answers for the device in Python: it makes tensors there, moves them, and says where they are."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            value = function(*args)
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False}
            asked = function.__self__.__name__ if hasattr(function.__self__, "__name__") else ""
            return answers[asked] if asked in answers and place_of(args[0]) == GPU else value
        if function in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            with self:  # for the Python code that a backward pass calls
                return torch.overrides.redispatch_function(function, types, args, kwargs)
        if function in (Tensor.numpy, Tensor.__array__) and place_of(args[0]) == GPU:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if function in (Tensor.to, Tensor.cpu, Tensor.cuda) and not args[0].is_meta:
            return self._move(function, *args, **kwargs)
        if function is torch.device or function is torch._C._nn._parse_to:
            return function(*args, **kwargs)
        wanted = None if kwargs.get("device") is None else torch.device(kwargs["device"])
        if wanted is not None and wanted.type == "cuda":
            kwargs["device"], wanted = CPU, GPU
        result = function(*args, **kwargs)
        if wanted in (CPU, GPU):
            inputs = {id(each.untyped_storage()) for each in tensors_in(args)}
            moves = isinstance(result, Tensor) and id(result.untyped_storage()) in inputs and place_of(result) != wanted
            return put(result.clone() if moves else result, wanted)
        if made := [each for each in tensors_in(result) if place_of(each) is EITHER]:
            put(made, GPU if GPU in map(place_of, tensors_in((args, kwargs))) else CPU)
        elif name == "new_tensor":
            put(result, place_of(args[0]))
        return result

    def _move(self, function, tensor, *args, copy=False, **kwargs):
        if function is not Tensor.to:
            device, dtype = (CPU if function is Tensor.cpu else GPU), None
        elif args and isinstance(args[0], Tensor):
            device, dtype = place_of(args[0]), args[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        place = place_of(tensor) if device is None else GPU if device.type == "cuda" else CPU
        return put(tensor.to(dtype or tensor.dtype, copy=copy or place != place_of(tensor)), place)


@contextmanager
def pretend_gpu():
    """Inside, torch has one GPU. Yields the mode whose `on_gpu` counts the operators that ran there."""
    properties = SimpleNamespace(total_memory=BYTES, name="pretend", major=9, minor=0)
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "mem_get_info": (BYTES, BYTES),
        "get_device_name": properties.name,
        "get_device_properties": properties,
        "get_device_capability": (7, 0),  # Lightning has advice for a later one
        "get_rng_state": torch.zeros(1, dtype=torch.uint8),
        "get_rng_state_all": [],
        "current_stream": SimpleNamespace(synchronize=lambda: None, wait_stream=lambda other: None),
        "stream": nullcontext(),
        **dict.fromkeys(("set_device", "empty_cache", "synchronize", "set_rng_state", "set_rng_state_all")),
    }
    assert not is_torch_cuda_available()  # which it remembers, also for later tests
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(patch.object(torch.cuda, name, lambda *_, answer=answer, **__: answer))
        stack.enter_context(patch.object(torch.accelerator, "current_accelerator", lambda **_: None))  # of a CUDA build
        stack.enter_context(patch.dict("os.environ", HF_DEACTIVATE_ASYNC_LOAD="1"))  # a mode holds for one thread
        # It would compare devices, and reads some of them inside an operator, where the CPU answers.
        stack.enter_context(
            patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=lambda x: {"shape": x.shape})
        )
        operators = stack.enter_context(Operators())
        stack.enter_context(Functions())
        yield operators
