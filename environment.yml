# detectron2 has no PyPI release, and its extension is tied to one torch build: both come from
# conda-forge. `make env` asks for their CUDA builds where there is a GPU.
# The rest is in pyproject.toml.
name: longtail
channels:
  - conda-forge
dependencies:
  - python=3.12
  - detectron2=0.6
  - pytorch>=2.10
  - torchvision
  - numpy<2.4  # for Triton's interpreter, which tests the GPU kernels on a CPU
  - c-compiler  # Triton builds its launchers with one
  - pip
