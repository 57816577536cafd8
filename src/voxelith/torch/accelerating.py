"""Accelerates a PyTorch module, and explains what ran where.

An accelerated module is a twin of the original. It shares the original's `__dict__`, and is of a subclass whose
`forward` goes through `torch.compile` with Voxelith's back end.
"""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import torch
from torch._dynamo.eval_frame import OptimizedModule
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from voxelith.arguments import ALGORITHMS, one_of
from voxelith.errors import ArgumentError
from voxelith.runtime.options import parse_precision
from voxelith.torch.compiling import backend
from voxelith.torch.coverage import IN_CAPTURED_GRAPH, OBSERVER, Coverage, LeftOut

_Module = TypeVar("_Module", bound=torch.nn.Module)
_CONVOLUTION = re.compile(r"conv(olution|(_transpose)?\dd)\.")
_MOST_TRACES = 256  # for one function. Past its default limit of 8, Dynamo would leave the rest to PyTorch.


def accelerate(module: _Module, *, algorithm: str = "auto", precision: str = "exact") -> _Module:
    """Return a twin of the module that runs in Voxelith wherever it can. The original still runs in PyTorch.

    The two share all attributes: parameters, buffers, children, hooks and the mode. So the result has the same
    `state_dict`, and is an instance of the same class. `algorithm="direct"` rules out Winograd's convolution.
    With `precision="half"`, calls without gradients store the tensors between layers in 16 bits.
    """
    if not isinstance(module, torch.nn.Module):
        raise ArgumentError(f"accelerate takes a torch.nn.Module, not {type(module).__name__}.")
    if isinstance(module, torch.jit.ScriptModule):
        raise ArgumentError("accelerate needs the module's Python class: build that, and load the script's state_dict.")
    if isinstance(module, OptimizedModule | torch.nn.parallel.DistributedDataParallel):
        raise ArgumentError(f"accelerate takes the module itself, and not the {type(module).__name__} around it.")
    plain: Any = getattr(type(module), "_plain", module)
    options = one_of("accelerate", "algorithm", algorithm, ALGORITHMS), parse_precision("accelerate", precision)
    forward = _accelerated_forward(plain, *options)

    def replace_forward(_: object, new: Callable[..., Any]) -> None:
        nonlocal forward
        forward = new

    members = {
        "_plain": plain,
        "forward": property(lambda _: forward, replace_forward),  # A property hides any `forward` in `__dict__`.
        # The class serves this one module. Another, such as a slice of a Sequential, gets its own.
        "__new__": lambda _, *args, **kwargs: _again(type(plain)(*args, **kwargs), *options),
        "__reduce_ex__": lambda *_: (_again, (plain, *options)),
        "__module__": type(plain).__module__,
    }
    twin: _Module = object.__new__(type(type(plain).__name__, (type(plain),), members))
    object.__setattr__(twin, "__dict__", vars(plain))
    return twin


def explain(module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Coverage:
    """Call an accelerated or compiled module, and report what ran in Voxelith, and what stayed in PyTorch and why."""
    token = OBSERVER.set(coverage := Coverage())
    try:
        module(*args, **kwargs)
    finally:
        OBSERVER.reset(token)
    return coverage


def _again(module: _Module, algorithm: str, precision: str = "exact") -> _Module:
    """Accelerate a module that was unpickled or newly built. Pickles refer to this function by its name."""
    return accelerate(module, algorithm=algorithm, precision=precision)


def _accelerated_forward(module: torch.nn.Module, algorithm: str, precision: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return module.forward(*args, **kwargs)

    limits: dict[str, Any] = {"recompile_limit": _MOST_TRACES, "isolate_recompiles": True}
    compiled = torch.compile(call, backend=backend, options={"algorithm": algorithm, "precision": precision}, **limits)

    @wraps(module.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch._C._is_tracing():  # An exporter wants PyTorch's own operators.
            return module.forward(*args, **kwargs)
        wrapped = list(filter(_is_wrapped, tree_leaves((args, kwargs))))
        if wrapped:
            args, kwargs = tree_map_only(_is_wrapped, lambda x: x.as_subclass(torch.Tensor), (args, kwargs))
        # What Dynamo fails on runs in PyTorch, which also has the better message if the fault is the model's.
        with _FallbackWatch(), torch._dynamo.config.patch(suppress_errors=True, skip_nnmodule_hook_guards=False):  # type: ignore[no-untyped-call]
            results = compiled(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda y: _rewrapped(wrapped, y), results) if wrapped else results

    return forward


def _is_wrapped(x: Any) -> bool:
    """Tell whether x is a tensor subclass that only attaches metadata, as MONAI's MetaTensor does."""
    is_subclass = isinstance(x, torch.Tensor) and type(x) not in (torch.Tensor, torch.nn.Parameter)
    return is_subclass and type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _rewrapped(inputs: list[torch.Tensor], y: torch.Tensor) -> torch.Tensor:
    """Return y as the inputs' subclass, with the metadata that any other function of them would pass on."""
    kind = type(inputs[0])
    return kind.__torch_function__(lambda *_: y, (kind,), tuple(x for x in inputs if type(x) is kind), {})  # type: ignore[no-untyped-call]


class _FallbackWatch(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Reports convolutions that run outside the graphs that Dynamo captured, and so never reach the back end."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not IN_CAPTURED_GRAPH.get() and _CONVOLUTION.match(function.__name__) and not is_fake(args[0]):
            left = LeftOut(
                "convolution", "", "Dynamo could not trace the code around it. TORCH_LOGS=graph_breaks shows why"
            )
            if observer := OBSERVER.get():
                observer.left.append(left)
            left._warn()
        return function(*args, **(kwargs or {}))
