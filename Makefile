PYTHON := .conda/bin/python
READY := .conda/.ready
MICROMAMBA := $(or $(shell command -v micromamba),.bootstrap/bin/micromamba)

# GPU=1 gets the CUDA builds on a machine with no GPU, such as a cluster's login node.
HAS_GPU := $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),1,0)
GPU ?= $(HAS_GPU)
ifeq ($(GPU),1)
BUILDS := "pytorch=*=cuda*"
ifeq ($(HAS_GPU),0)
export CONDA_OVERRIDE_CUDA ?= 12.9
endif
endif

.PHONY: demo test lint env

demo: $(READY)
	PATH="$(CURDIR)/.conda/bin:$$PATH" $(PYTHON) -m longtail.demo output/demo

test: $(READY)
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest --numprocesses 2 --dist loadgroup

lint: $(READY)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

env: $(READY)

# lvis is only the tests' reference, and its own requirements would bring in desktop OpenCV.
# A CUDA torch brings its own Triton; a CPU one needs it only to test the kernels.
$(READY): environment.yml pyproject.toml | $(MICROMAMBA)
	$(MICROMAMBA) $(if $(wildcard .conda/conda-meta),install,create) --quiet --yes \
		--prefix "$(CURDIR)/.conda" --file environment.yml $(BUILDS)
	$(PYTHON) -m pip install --quiet --editable ".[dev]"
	$(PYTHON) -m pip install --quiet --no-deps lvis==0.5.3
	$(PYTHON) -c "import triton" 2>/dev/null || \
		$(PYTHON) -m pip install --quiet "triton==3.6.0; sys_platform == 'linux'"
	touch $@

.bootstrap/bin/micromamba:
	python3 -m venv .bootstrap/venv
	.bootstrap/venv/bin/python -m pip install --quiet py-rattler
	.bootstrap/venv/bin/python tools/install_micromamba.py .bootstrap
