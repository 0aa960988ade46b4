"""The fast path: precision, compiled regions and CUDA graphs, applied from outside the model."""
