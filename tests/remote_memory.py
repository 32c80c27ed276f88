"""Makes "cpu:1" a device of its own, which refuses what its backend does not declare."""

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cpu:1")
READS = {"cpu", "item", "tolist", "numpy", "__bool__", "__float__", "__int__"}
# Their result's size depends on the values.
WAITS = {"bincount", "nonzero", "unique", "masked_select"}


def is_remote(value):
    return isinstance(value, torch.Tensor) and hasattr(value.untyped_storage(), "is_remote")


class RemoteMemory(TorchFunctionMode):
    """Marks the storage of whatever is sent there, or computed from something that is."""

    def __init__(self, backend):
        super().__init__()
        self.backend = backend

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        given = tree_leaves((args, kwargs))
        uses = any(map(is_remote, given))
        places = [value for value in given if isinstance(value, torch.device)]
        if func == torch.Tensor.device.__get__ and uses:
            return DEVICE
        if func is F.binary_cross_entropy and torch.is_autocast_enabled("cpu"):
            raise RuntimeError("binary_cross_entropy and BCELoss are unsafe to autocast")
        if kwargs.get("non_blocking") and not self.backend.non_blocking:
            raise RuntimeError("a copy was queued")
        masked = name == "__getitem__" and any(getattr(v, "dtype", 0) == torch.bool for v in given)
        leaves = uses and (name == "cpu" or (name == "to" and places and DEVICE not in places))
        if leaves or (uses and (masked or name in READS | WAITS)):
            self.backend.reads.append(name)
        result = func(*args, **kwargs)
        if leaves:
            return result.clone()
        if name == "to" and DEVICE in places and result is args[0] and not uses:
            result = result.clone()
        if (uses or DEVICE in places) and name != "__get__":
            self.mark(result)
        return result

    def mark(self, result):
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                if tensor.dtype == torch.float64 and "fp64" not in self.backend.precisions:
                    raise TypeError("this device has no float64")
                tensor.untyped_storage().is_remote = True
