"""Compiles, without a GPU, the kernels that a full-size step launches, with its own arguments."""

import torch
import triton
from helpers import CLASSES, random_record
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, create_function_from_signature

from longtail import ops
from longtail.config import load_config
from longtail.modeling.rcnn.model import LongTailRCNN, _as_sample
from longtail.structures.batch import collate

SHARED_MEMORY = 99 * 1024  # of sm_86 and sm_89, the least among recent GPUs


def compile_only(kernel, *args, grid, warmup, **launch):
    for sm in (80, 90):
        target = GPUTarget("cuda", sm, 32)
        backend = triton.compiler.make_backend(target)
        # As a real launch does, this specialises on the arguments' alignment.
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *source = kernel._pack_args(backend, launch, *bind(*args, **launch))
        binary = triton.compile(triton.compiler.ASTSource(kernel, *source), target, vars(options))
        assert binary.asm["cubin"] and binary.metadata.shared <= SHARED_MEMORY, binary.metadata
        print(kernel.__name__, f"sm_{sm}")


JITFunction.run = compile_only
batch = collate([_as_sample(random_record(800, 1216, 9))] * 2, 32).to("meta")
model = LongTailRCNN(load_config("lvis_v1/r50_cab"), CLASSES).to("meta")
read = ops.read_pyramid
for dtype in (torch.bfloat16, torch.float16, torch.float32):

    def read_in_dtype(pyramid, *args, dtype=dtype):
        found = read(pyramid._replace(pixels=pyramid.pixels.to(dtype)), *args)
        return [part.float() for part in found]

    ops.read_pyramid = read_in_dtype
    with ops.use_kernels(True):
        sum(model(batch).values()).backward()
