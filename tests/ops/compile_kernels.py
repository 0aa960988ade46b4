"""Compiles, without a GPU, the kernels that a full-size step and inference launch.

Prints each launch's kernel, architecture and bytes of shared memory.
"""

import torch
import triton
from helpers import CLASSES, batch_of
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, create_function_from_signature

from longtail import ops
from longtail.config import load_config
from longtail.modeling import LongTailRCNN
from longtail.ops.kernels import pyramid as pyramid_kernels

ARCHITECTURES = (75, 80, 86, 90)
launches = []
JITFunction.run = lambda kernel, *args, grid, warmup, **options: launches.append(
    (kernel, args, options)
)


def shared_memory(sm, kernel, args, launch):
    target = GPUTarget("cuda", sm, 32)
    backend = triton.compiler.make_backend(target)
    # As a real launch does, this specialises on the arguments' alignment.
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *source = kernel._pack_args(backend, launch, *bind(*args, **launch))
    binary = triton.compile(triton.compiler.ASTSource(kernel, *source), target, vars(options))
    assert binary.asm["cubin"]
    return binary.metadata.shared


batch = batch_of((800, 1216, 9), (800, 1216, 9)).to("meta")
model = LongTailRCNN(load_config("lvis_v1/r50_cab"), CLASSES).to("meta")
reads = []
read_pyramid = ops.read_pyramid
ops.read_pyramid = lambda *arguments: reads.append(arguments) or read_pyramid(*arguments)
with ops.use_kernels(True):
    model.losses(batch)
    model.eval().detect(batch)
    others = [launch for launch in launches if launch[0].__name__ != "_roi_align"]
    pyramid, *regions = reads[0]
    for sm in ARCHITECTURES:
        launches[:] = others
        pyramid_kernels.capability = lambda _, sm=sm: divmod(sm, 10)
        for dtype in (torch.float16, torch.float32, *[torch.bfloat16] * (sm >= 80)):
            pixels = pyramid.pixels.detach().to(dtype).requires_grad_()
            pooled = read_pyramid(pyramid._replace(pixels=pixels), *regions)
            sum(part.sum() for part in pooled).backward()
        for launch in launches:
            print(launch[0].__name__, f"sm_{sm}", shared_memory(sm, *launch))
