"""Runs torch's operators on CUDA tensors with the CPU's kernels, in stream order."""

import functools
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from fake_gpu.launching import CPU, cuda, hosted, launch, override, stream

# These launch nothing.
_KEPT = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream"),
    *("as_strided", "unfold", "view", "view_as_complex", "view_as_real"),
    *("_reshape_alias", "_pin_memory", "is_pinned"),
}
_TAKE_CPU_INDICES = ("aten::index", "aten::index_put_", "aten::_index_put_impl_")
_META = torch.device("meta")


class _Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Form":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def new(self, device: torch.device) -> torch.Tensor:
        shape, strides, dtype = self
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)


# For each result: the argument that it is, if any, and its form.
_Results = tuple[list[tuple[int | None, _Form | None]], pytree.TreeSpec]


def _call(op: OpOverload, flat: list[Any], spec: pytree.TreeSpec) -> Any:
    args, kwargs = spec.unflatten(flat)
    return op(*args, **kwargs)


def _describe(returned: Any, arguments: list[Any]) -> _Results:
    places = {id(each): i for i, each in enumerate(arguments)}
    flat, spec = pytree.tree_flatten(returned)
    return [
        (None, None) if each is None else (places.get(id(each)), _Form.of(each))
        for each in flat
    ], spec


@functools.lru_cache(maxsize=None, typed=True)
def _foresee(op: OpOverload, spec: pytree.TreeSpec, *forms: Any) -> _Results | None:
    """What a call will return, or None if that depends on the values."""
    flat = [each.new(_META) if isinstance(each, _Form) else each for each in forms]
    flat = [_META if isinstance(each, torch.device) else each for each in flat]
    try:
        return _describe(_call(op, flat, spec), flat)
    except Exception:
        return None


def _allocate(results: _Results, flat: list[Any], device: torch.device) -> list[Any]:
    tensors = []
    for place, form in results[0]:
        if form is None or place is None:
            tensors.append(form and form.new(device))
        elif flat[place].shape == form.shape:
            tensors.append(flat[place])
        else:
            tensors.append(flat[place].resize_(form.shape))
    return tensors


def _fill(targets: list[Any], returned: Any) -> None:
    for target, value in zip(targets, pytree.tree_leaves(returned), strict=True):
        if target is not None and target.data_ptr() != value.data_ptr():
            target.copy_(value)


def _with_tensors(op: OpOverload, args: tuple[Any, ...]) -> list[Any]:
    """The dispatcher hands over a number that was made a tensor as a number again."""
    if torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        return list(args)
    like = next((each for each in args if isinstance(each, torch.Tensor)), 0)
    return [
        torch.tensor(value, dtype=torch.result_type(like, value), device=CPU)
        if isinstance(value, int | float) and str(formal.type) == "Tensor"
        else value
        for value, formal in zip(args, op._schema.arguments)
    ]


def _device(op: OpOverload, flat: list[Any]) -> torch.device:
    tensors = [each for each in flat if isinstance(each, torch.Tensor)]
    found = {each.device for each in tensors if each.is_cuda or each.dim()}
    if op._schema.name in _TAKE_CPU_INDICES:
        found.discard(CPU)
    if len(found) > 1:
        raise RuntimeError(f"{op}: Expected all tensors to be on one device: {found}")
    return found.pop() if found else torch.device("cuda", torch.cuda.current_device())


def _dispatch(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    flat, spec = pytree.tree_flatten((_with_tensors(op, args), kwargs))
    device = _device(op, flat)
    forms = [_Form.of(x) if isinstance(x, torch.Tensor) else hosted(x) for x in flat]
    if (results := _foresee(op, spec, *forms)) is None:
        return _at_once(op, flat, spec, device)
    tensors = _allocate(results, flat, device)
    # A launch takes its CPU arguments by value.
    arguments = [
        each.clone() if isinstance(each, torch.Tensor) and each.is_cpu else hosted(each)
        for each in flat
    ]
    targets = hosted(tensors)
    launch(lambda: _fill(targets, _call(op, arguments, spec)), device)
    return results[1].unflatten(tensors)


def _at_once(
    op: OpOverload, flat: list[Any], spec: pytree.TreeSpec, device: torch.device
) -> Any:
    cuda.cudaStreamSynchronize(stream(device))
    # An empty `out` is resized, which a tensor over another's bytes cannot be.
    arguments = [
        torch.empty_like(each, device=CPU)
        if isinstance(each, torch.Tensor) and not each.numel()
        else hosted(each)
        for each in flat
    ]
    returned = _call(op, arguments, spec)
    if not any(isinstance(each, torch.Tensor) for each in pytree.tree_leaves(returned)):
        return returned
    results = _describe(returned, arguments)
    tensors = _allocate(results, flat, device)
    _fill(hosted(tensors), returned)
    return results[1].unflatten(tensors)


def _copy(to: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(source, torch.Tensor):
        return to.fill_(source)
    device = (to if to.is_cuda else source).device
    host = next((each for each in (to, source) if each.is_cpu), None)
    is_async = host is None or (non_blocking and host.is_pinned())
    if non_blocking and not is_async and host is source:
        source, is_async = source.clone(), True
    launch(functools.partial(torch.Tensor.copy_, hosted(to), hosted(source)), device)
    if not is_async:
        cuda.cudaStreamSynchronize(stream(device))
    return to


def install() -> None:
    override("aten::copy_", _copy)
    for name in torch._C._dispatch_get_all_op_names():
        space, _, operator = name.partition("::")
        base, _, overload = operator.partition(".")
        is_cuda = torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")
        if space == "aten" and is_cuda and base not in _KEPT and operator != "copy_":
            op = getattr(getattr(torch.ops.aten, base), overload or "default")
            override(name, functools.partial(_dispatch, op))
