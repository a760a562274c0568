"""A CUDA device on the CPU: tensors claim to be on it, and raise where CUDA would.

Triton kernels run under the interpreter. The device also counts kernel launches, and notes where
the host would have waited for it. A graph's capture changes no tensor that was there before, and
its replay repeats the launches on the same memory.
"""

import contextlib
import functools
import os
import traceback
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from rl_testing._triton import round_as_a_gpu

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
# Their results' values or sizes go to the host.
WAITING = {"_local_scalar_dense", "nonzero", "_unique2", "masked_select", "equal", "bincount"}
INDEXING = {"index", "index_put_", "index_put", "_index_put_impl_"}
NOT_IN_GLOO = {"send", "recv_", "alltoall_", "allgather_into_tensor_coalesced_"}
NO_KERNEL = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "lift_fresh"}


class DeviceFault(Exception):
    pass


@contextlib.contextmanager
def as_it_is():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def tensors_in(*values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def is_on_device(x):
    with torch._C.DisableTorchFunction():
        # A sparse tensor has no storage to mark. The only one is the head's stand-in gradient.
        return x.is_sparse or getattr(x.untyped_storage(), "is_simulated", False)


def mark(result):
    with torch._C.DisableTorchFunction():
        for x in tensors_in(result):
            if not x.is_sparse:
                x.untyped_storage().is_simulated = True
    return result


def names_cuda(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


class Device:
    def __init__(self):
        self.launches, self.waits_in_layers, self.layers_entered = 0, [], 0
        self.launches_in_layers = 0
        # Where the Python call in progress makes new tensors. Autograd's own are on the device.
        self.makes_on_device = True
        self.is_shared = False  # by several ranks, which then use gloo in place of NCCL
        self.host_groups = set()  # the names of those that were asked for as gloo's
        self.capturing = None
        self.graphs = []

    def wait(self, what="synchronize"):
        if self.capturing is not None:
            raise DeviceFault(f"{what} would wait for the device while a graph is captured")
        if self.layers_entered:
            ours = [frame for frame in traceback.extract_stack() if "/src/rl_" in frame.filename]
            self.waits_in_layers.append(f"{what} at {ours[-1].filename}:{ours[-1].lineno}")

    def count_launch(self):
        self.launches += 1
        self.launches_in_layers += self.layers_entered > 0

    def enter_layer(self, _=None):
        self.layers_entered += 1

    def leave_layer(self, _=None):
        self.layers_entered -= 1

    def watch(self, layer):
        def before(_, args, kwargs):
            self.enter_layer()
            if kwargs["hidden_states"].requires_grad:
                kwargs["hidden_states"].register_hook(self.leave_layer)

        def after(_, args, output):
            self.leave_layer()
            if output[0].requires_grad:
                output[0].register_hook(self.enter_layer)

        layer.register_forward_pre_hook(before, with_kwargs=True)
        layer.register_forward_hook(after)


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`. A launch is a name, its arguments and a function."""

    def __init__(self):
        self.launches = []
        self.replays = 0
        self.made = {}  # the storages that it allocated, by address

    def replay(self):
        self.replays += 1
        with as_it_is():
            for _, _, launch in self.launches:
                launch()

    def describe(self):
        """Its launches, with the addresses of its own storages as their numbers."""
        numbers = {address: number for number, address in enumerate(self.made)}

        def place(x):
            if not isinstance(x, Tensor):
                return repr(x)
            address = x.untyped_storage().data_ptr()
            return numbers.get(address, address), x.storage_offset(), x.shape, x.stride(), x.dtype

        with as_it_is():
            return [(name, list(map(place, tree_leaves(args)))) for name, args, _ in self.launches]

    def capture(self, func, args, kwargs):
        """Note an operator, and return results of the right shapes."""
        if func.namespace == "c10d":  # all ranks are capturing, on memory that the graph made

            def exchange():
                tree_leaves(func(*args, **kwargs))[-1].wait()  # its work comes last, or alone

            self.launches.append((str(func), tensors_in(args), exchange))
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            self.launches.append((str(func), (args, kwargs), lambda: func(*args, **kwargs)))
            return kwargs.get("out", args[0])
        result = func(*args, **kwargs)
        given = {x.untyped_storage().data_ptr() for x in tensors_in(args, kwargs)}
        new = [x for x in tensors_in(result) if x.untyped_storage().data_ptr() not in given]
        for x in new:
            self.made[x.untyped_storage().data_ptr()] = x.untyped_storage()
            x.zero_()  # nothing has run, and 0 is safe as an index

        def launch():
            for target, values in zip(new, tensors_in(func(*args, **kwargs)), strict=True):
                target.copy_(values)

        if new and func.__name__.split(".")[0] not in NO_KERNEL:
            self.launches.append((str(func), (args, kwargs, new), launch))
        return result


class Operators(TorchDispatchMode):
    """Sees every operator, those of the backward pass too."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._run(func, func.__name__.split(".")[0], args, kwargs or {})

    def _run(self, func, name, args, kwargs):
        given = tensors_in(args, kwargs)
        placed = [is_on_device(x) for x in given]
        on_host = [x for x, there in zip(given, placed, strict=True) if not there and x.dim()]
        if func.namespace == "c10d" and self.device.is_shared:
            if any(placed) and name in NOT_IN_GLOO:
                raise DeviceFault(f"gloo cannot take a CUDA tensor in {name}")
        elif func.namespace == "c10d":
            group = next(x for x in args if isinstance(x, torch.ScriptObject))
            is_gloo = dist.ProcessGroup.unbox(group).group_name in self.device.host_groups
            if on_host and name != "barrier" and not is_gloo:
                raise DeviceFault(f"NCCL cannot take a host tensor in {name}")
        elif any(placed) and on_host:
            if name != "copy_" and not (name in INDEXING and placed[0]):
                raise DeviceFault(f"{name} got tensors on both the CPU and CUDA")
            self.device.wait(f"a copy for {name}")
        if any(placed):
            masks = name in INDEXING and any(x.dtype == torch.bool for x in tensors_in(args[1]))
            if name in WAITING or masks:
                self.device.wait(name)
            if not func.is_view and name not in NO_KERNEL:
                self.device.count_launch()
        is_there = any(placed) or (not given and self.device.makes_on_device)
        if self.device.capturing is not None and is_there and not func.is_view:
            result = self.device.capturing.capture(func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        is_new = not func.is_view and not func._schema.is_mutable
        return mark(result) if is_new and is_there else result


class Calls(TorchFunctionMode):
    """Sees every call from Python, and so whatever names or asks for a device."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__":
            there = func.__self__.__name__ in ("device", "is_cuda", "is_cpu") and is_on_device(
                args[0]
            )
            answers = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            return answers[func.__self__.__name__] if there else func(*args)
        given = tensors_in(args, kwargs)
        there = any(map(is_on_device, given))
        if name in ("to", "cuda", "cpu"):
            return self._moved(name, *args, **kwargs)
        if there and name in ("numpy", "__array__"):
            raise DeviceFault("a CUDA tensor cannot become a NumPy array")
        if there and name == "tolist":
            self.device.wait(name)
        if there and name == "type" and len(args) == 1 and not kwargs:
            return func(*args).replace("torch.", "torch.cuda.")
        if name in ("isend", "irecv"):
            # Newer torch sends these here. What they call must still see the device.
            with self, mock.patch.object(c10d, "has_torch_function", return_value=False):
                return func(*args, **kwargs)
        if name == "pin_memory":
            return args[0]
        if kwargs.pop("out_dtype", None):  # which only CUDA has
            args = [x.float() for x in args]
        if kwargs.get("device") is not None:
            return self._made_on(func, args, kwargs, there)
        return self._call(there, func, args, kwargs)

    def _call(self, there, func, args, kwargs):
        with mock.patch.object(self.device, "makes_on_device", there):
            result = func(*args, **kwargs)
        return mark(result) if there and func.__name__ == "new_tensor" else result

    def _made_on(self, func, args, kwargs, is_from_device):
        wanted = names_cuda(kwargs["device"])
        kwargs = kwargs | {"device": CPU} if wanted else kwargs
        if func.__name__ in ("tensor", "as_tensor") or (
            wanted != is_from_device and tensors_in(args)
        ):
            result = self._call(is_from_device, func, args, kwargs)
            return self._moved("cuda" if wanted else "cpu", result)
        return self._call(wanted, func, args, kwargs)

    def _moved(self, name, x, *args, **kwargs):
        there = wanted = is_on_device(x)
        dtype = x.dtype
        for value in (*args, *kwargs.values()):
            if isinstance(value, Tensor):
                wanted, dtype = is_on_device(value), value.dtype
            elif isinstance(value, torch.dtype):
                dtype = value
            elif isinstance(value, str | torch.device) or type(value) is int:
                wanted = names_cuda(value)
        wanted = wanted if name == "to" else name == "cuda"
        if wanted == there:
            return x.to(dtype, copy=kwargs.get("copy", False))
        # A graph would go on copying from host memory that is no longer the tensor's.
        if not kwargs.get("non_blocking") or self.device.capturing is not None:
            self.device.wait("a copy")
        copy = x.to(dtype, copy=True)
        copy.untyped_storage().is_simulated = wanted
        return copy


def interpret_triton():
    """For the rest of this process. Megatron has imported Triton's own helpers as compiled ones."""
    os.environ["TRITON_INTERPRET"] = "1"
    round_as_a_gpu()
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    interpreted = functools.cache(InterpretedFunction)
    JITFunction.__call__ = lambda self, *args, **kwargs: interpreted(self.fn)(*args, **kwargs)


@contextlib.contextmanager
def simulated_cuda():
    interpret_triton()
    from megatron.core.tensor_parallel import random
    from triton.runtime.interpreter import GridExecutor

    device, interpret = Device(), GridExecutor.__call__
    calls, run_backward = Calls(device), torch.autograd._engine_run_backward

    def launch(executor, *args, **kwargs):
        if not all(map(is_on_device, tensors_in(args, kwargs))):
            raise DeviceFault(f"the kernel {executor.fn.__name__} got a host tensor")
        start(executor.fn.__name__, interpret, executor, *args, grid=executor.grid, **kwargs)

    def start(name, function, first, *args, grid=(), **kwargs):
        device.count_launch()
        call = functools.partial(function, first, *args, **kwargs)
        if device.capturing is not None:
            device.capturing.launches.append((name, (grid, args, kwargs), call))
            return None
        with as_it_is():
            return call()

    @contextlib.contextmanager
    def capture(graph, **_):
        device.graphs.append(graph)
        with mock.patch.object(device, "capturing", graph):
            yield

    def backward(*args, **kwargs):  # a mode is off during a call that it handles
        is_on = calls in torch.overrides._get_current_function_mode_stack()
        with (
            contextlib.nullcontext() if is_on else calls,
            mock.patch.object(device, "makes_on_device", True),
        ):
            return run_backward(*args, **kwargs)

    def reduce_scatter(share, whole, real=dist.reduce_scatter_tensor, **options):
        """gloo makes it of a copy and an all-reduce, which NCCL does not."""
        if not (is_on_device(share) and is_on_device(whole)):
            raise DeviceFault("NCCL cannot take a host tensor in reduce_scatter")
        work = start("reduce_scatter", real, share, whole, **options)
        return work and mock.Mock(wait=as_it_is()(work.wait))

    def new_groups(ranks, timeout=None, backend=None, real=dist.new_subgroups_by_enumeration):
        mine, every = real(ranks, timeout, backend)
        if backend == "gloo":
            device.host_groups.add(mine.group_name)
        return mine, every

    def backends(group=None, real=dist.get_backend_config):
        is_gloo = device.is_shared or getattr(group, "group_name", None) in device.host_groups
        return real(group) if is_gloo else "cuda:nccl"

    def no_state(*_, **__):
        return torch.zeros(0, dtype=torch.uint8)

    def nothing(*_, **__):
        return contextlib.nullcontext()

    stream = mock.Mock(synchronize=device.wait, device=CUDA)
    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: 8,
        "current_device": lambda: 0,
        "get_device_capability": lambda *_: (9, 0),
        "get_device_properties": lambda *_: mock.Mock(multi_processor_count=132),
        "is_current_stream_capturing": lambda: device.capturing is not None,
        "Event": lambda: mock.Mock(synchronize=lambda: device.wait("an earlier event")),
        "CUDAGraph": Graph,
        "graph": capture,
        "graph_pool_handle": object,
        "mem_get_info": lambda *_: (16 << 20, 80 << 30),
        "empty_cache": nothing,
        "synchronize": stream.synchronize,
        "get_rng_state": no_state,
        **dict.fromkeys(["Stream", "current_stream"], lambda *_, **__: stream),
        **dict.fromkeys(["device", "device_of", "stream", "manual_seed", "set_rng_state"], nothing),
    }
    objects = {name: as_it_is()(getattr(dist, name)) for name in dir(dist) if "_object" in name}
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.multiple(dist, reduce_scatter_tensor=reduce_scatter, **objects),
        mock.patch.object(dist, "new_subgroups_by_enumeration", new_groups),
        mock.patch.object(dist, "get_backend_config", backends),
        mock.patch.multiple(random, _get_cuda_rng_state=no_state, _set_cuda_rng_state=nothing),
        mock.patch.object(Tensor, "record_stream", nothing),
        mock.patch.object(GridExecutor, "__call__", launch),
        mock.patch.object(torch.autograd, "_engine_run_backward", backward),
        Operators(device),
        calls,
    ):
        yield device
