"""Compile every kernel as real models launch it, for each GPU named, without that GPU.

A process of its own, because Triton reads TRITON_INTERPRET as it defines the kernels.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from arm_plugin.ops.gpu import filtering, gather, phase

launches = {}


def record(kernel, programs, *arguments, **constants):
    signature = {}
    for name, value in zip(kernel.arg_names, arguments, strict=False):
        # As at a launch, None and the integer 1 become constants.
        if value is None or (isinstance(value, int) and value == 1):
            constants[name] = value
        else:
            signature[name] = mangle_type(value)
    signature |= dict.fromkeys(constants, "constexpr")
    signature = {name: signature[name] for name in kernel.arg_names}
    launches[kernel.__name__, str(signature), str(constants)] = (kernel, signature, constants)


def launch_all():
    for module in (filtering, gather, phase):
        module.launch = record
    for dtype, border, criterion, shape in [
        (torch.float32, "circular", "l2", (2, 3, 224, 224)),
        (torch.float16, "replicate", "min_l1", (2, 96, 200, 334)),
        (torch.bfloat16, "zeros", "linf", (2, 256, 14, 14)),
        (torch.bfloat16, "circular", "l2", (1, 1, 1, 1)),
    ]:
        x = torch.empty(shape, dtype=dtype, memory_format=torch.channels_last, requires_grad=True)
        offset = phase.select_phase(x, 2, criterion, learned=len(x) == 1)
        gather.gather(x, offset, [-1, -1], list(shape[2:]), len(x), border).sum().backward()
        weights = x.new_empty(shape[0], *shape[2:], 9)
        filtering.filter_per_position(x.movedim(1, 3), weights, 3, border).sum().backward()


if __name__ == "__main__":
    launch_all()
    for capability in map(int, sys.argv[1:]):
        for kernel, signature, constants in launches.values():
            source = ASTSource(kernel, signature, constants)
            compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
            assert compiled.asm["cubin"] and f"sm_{capability}" in compiled.asm["ptx"]
            print(f"sm_{capability}", kernel.__name__, next(iter(signature.values())))
