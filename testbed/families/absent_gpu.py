"""Lets vLLM's CUDA platform load, and build models, on a machine with no GPU."""

import contextlib
import importlib.abc
import importlib.machinery
import os
import sys
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import torch

_DEVICES = {"Hopper": ("NVIDIA H200", 9), "Blackwell": ("NVIDIA B200", 10)}
# The image has these, and vLLM chooses attention backends by whether they import.
_KERNEL_PACKAGES = (
    *("cutlass", "deep_gemm", "flashinfer", "flashinfer_cubin", "quack", "tilelang"),
    "tokenspeed_mla",
    *("vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch", "vllm._deepselect_C"),
    *("vllm._flashkda_C", "vllm._flashmla_C", "vllm._flashmla_extension_C"),
    *("vllm.cumem_allocator", "vllm.third_party.deep_gemm"),
    *("vllm.third_party.fmha_sm100", "vllm.third_party.tml_fa4"),
    *("vllm.vllm_flash_attn._vllm_fa2_C", "vllm.vllm_flash_attn._vllm_fa3_C"),
    "vllm.vllm_flash_attn.cute",
)


def _member(owner: object, name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Anything(name, (), {"is_stand_in": True})


class _Anything(type):
    """A name from a kernel package: a base class, a decorator, a type or a value."""

    __getattr__ = _member

    def __call__(cls, *args: Any, **options: Any) -> Any:
        if "is_stand_in" not in vars(cls):
            return super().__call__(*args, **options)
        decorates = len(args) == 1 and callable(args[0]) and not options
        return args[0] if decorates else _member(cls, "result")

    def __getitem__(cls, _: object) -> type:
        return cls

    def __iter__(cls) -> Iterator[None]:
        return iter(())


class _EmptyPackage(ModuleType):
    __version__ = "99.0.0"
    __getattr__ = _member


class _KernelImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if f"{name}.".startswith(tuple(f"{each}." for each in _KERNEL_PACKAGES)):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _EmptyPackage(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


class _Idle:
    """A stream or an event."""

    priority_range = staticmethod(lambda: (0, -1))

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, _: str) -> MagicMock:
        return MagicMock()


def _describe_device(name: str, major: int) -> None:
    properties = SimpleNamespace(
        name=name,
        major=major,
        minor=0,
        total_memory=141 << 30,
        L2_cache_size=50 << 20,
        multi_processor_count=132,
        max_threads_per_multi_processor=2048,
        shared_memory_per_block_optin=227 << 10,
        warp_size=32,
    )
    answers = {
        "get_device_properties": properties,
        "get_device_capability": (major, 0),
        "get_device_name": name,
        "current_device": 0,
        "current_stream": _Idle(),
        "is_current_stream_capturing": False,
        "set_stream": None,
        "synchronize": None,
    }
    for function, answer in answers.items():
        setattr(torch.cuda, function, lambda *_, answer=answer, **__: answer)
    torch.cuda.Stream = torch.cuda.Event = _Idle
    torch.accelerator.current_device_index = torch.cuda.current_device
    torch.accelerator.device_index = contextlib.nullcontext
    torch.accelerator.synchronize = torch.cuda.synchronize


@contextlib.contextmanager
def _operators(prefixes: tuple[str, ...]) -> Iterator[None]:
    """Those of vLLM's compiled operators whose names start so exist, and do nothing."""
    find = torch._ops._OpNamespace.__getattr__

    def operator(space: Any, name: str) -> Any:
        try:
            return find(space, name)
        except AttributeError:
            if not space.name.startswith("_") or name.startswith("__"):
                raise
            if "workspace_size" in name:
                return lambda *_, **__: 1024
            if not (name.startswith(prefixes) or "support" in name):
                raise
            return MagicMock()

    with patch.object(torch._ops._OpNamespace, "__getattr__", operator):
        yield


def _skip_fakes_of_absent_operators() -> None:
    register = torch.library.register_fake

    def register_fake(operator: Any, *args: Any, **options: Any) -> Any:
        if isinstance(operator, str) and operator.startswith("_"):
            return lambda function: function
        return register(operator, *args, **options)

    torch.library.register_fake = register_fake


_FOR_GOOD = contextlib.ExitStack()


def install(gpu: str) -> None:
    """Call this before anything imports vLLM. It cannot be undone."""
    os.environ |= {"VLLM_PLUGINS": "", "VLLM_HAS_FLASHINFER_CUBIN": "1"}
    # Nothing is launched, and the interpreter would change vLLM's choices.
    os.environ.pop("TRITON_INTERPRET", None)
    sys.modules["nixl_ep"] = None
    sys.meta_path.insert(0, _KernelImporter())
    _describe_device(*_DEVICES[gpu])
    _skip_fakes_of_absent_operators()
    _FOR_GOOD.enter_context(_operators(("get_",)))

    from vllm import platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    class Platform(NonNvmlCudaPlatform):
        device_count = classmethod(lambda _: 64)
        is_fully_connected = classmethod(lambda *_: True)
        is_pin_memory_available = classmethod(lambda _: False)
        set_device = classmethod(lambda *_: None)

    platforms._current_platform = Platform()
    from vllm.distributed import parallel_state

    parallel_state.in_the_same_node_as = lambda *_, **__: [False]
    _spare_the_workspaces()
    # Some models import this, and it names operators as it is imported.
    with _operators(("",)):
        import vllm.compilation.passes.pass_manager  # noqa: F401


def _spare_the_workspaces() -> None:
    """Layers set these up as they are built. None of them holds KV."""
    import torch.distributed._symmetric_memory as symmetric

    from vllm.model_executor.models import registry
    from vllm.v1.attention.backends import flashinfer
    from vllm.v1.attention.ops import shardq
    from vllm.v1.worker.workspace import init_workspace_manager

    init_workspace_manager(torch.device("meta"))
    symmetric.empty, symmetric.rendezvous = torch.empty, MagicMock()
    flashinfer._get_multi_ctas_kv_counter_buffer = MagicMock()
    shardq.ShardQWorkspace = MagicMock()
    # A subprocess would have none of the stand-ins above.
    registry._run_in_subprocess = lambda function: function()


# Some layers read a constant that they have computed, such as ALiBi's slopes.
_READS = torch.Tensor.cpu, torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.__int__


class _CudaIsMeta(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, function: Any, _: Any, args: Any = (), options: Any = None
    ) -> Any:
        def moved(value: Any) -> Any:
            names_device = isinstance(value, str | torch.device)
            return "meta" if names_device and str(value).startswith("cuda") else value

        if function is torch.device:
            return function(*args, **options or {})
        if function is torch.Tensor.cuda:
            return args[0]
        if function in _READS and args[0].is_meta:
            args = torch.ones_like(args[0], device="cpu"), *args[1:]
        options = {name: moved(value) for name, value in (options or {}).items()}
        options.pop("pin_memory", None)
        if isinstance(options.get("device"), int):
            options["device"] = "meta"
        return function(*map(moved, args), **options)


@contextlib.contextmanager
def building() -> Iterator[None]:
    """A context in which tensors have shapes but no memory."""
    with torch.device("meta"), _CudaIsMeta(), _operators(("",)):
        yield
