PYTHON := .conda/bin/python
READY := .conda/.ready
MICROMAMBA := $(or $(shell command -v micromamba),.bootstrap/bin/micromamba)

.PHONY: demo test lint env

demo: $(READY)
	$(PYTHON) -m longtail.demo output/demo

test: $(READY)
	$(PYTHON) -m pytest

lint: $(READY)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

env: $(READY)

# lvis is only the tests' reference, and its own requirements would bring in desktop OpenCV.
# A CUDA torch brings its own Triton; a CPU one needs it only to test the kernels.
$(READY): environment.yml pyproject.toml | $(MICROMAMBA)
	$(MICROMAMBA) $(if $(wildcard .conda/conda-meta),install,create) --quiet --yes \
		--prefix "$(CURDIR)/.conda" --file environment.yml
	$(PYTHON) -m pip install --quiet --editable ".[dev]"
	$(PYTHON) -m pip install --quiet --no-deps lvis==0.5.3
	$(PYTHON) -c "import triton" 2>/dev/null || \
		$(PYTHON) -m pip install --quiet "triton==3.6.0; sys_platform == 'linux'"
	touch $@

.bootstrap/bin/micromamba:
	python3 -m venv .bootstrap/venv
	.bootstrap/venv/bin/python -m pip install --quiet py-rattler
	.bootstrap/venv/bin/python tools/install_micromamba.py .bootstrap
