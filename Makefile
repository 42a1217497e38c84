PYTHON ?= python3
NOX := .nox/runner/bin/nox
STEP := -R

.PHONY: quickstart gpu test test-timm test-openmmlab

quickstart: .venv/installed
	.venv/bin/arm-plugin train digits/swin-arm
	.venv/bin/arm-plugin test digits/swin-arm work_dirs/swin-arm/best.safetensors

# The tests are small, so two lanes of one thread are faster than one lane of two.
test: $(NOX)
ifdef ARGS
	$(NOX) $(ARGS)
else
	$(NOX) -s lint
	$(MAKE) -j2 test-timm test-openmmlab STEP=--install-only
	OMP_NUM_THREADS=1 $(MAKE) -j2 test-timm test-openmmlab
endif

test-timm:
	$(NOX) $(STEP) -s tests

test-openmmlab:
	$(NOX) $(STEP) -s classic current

# On a machine with an NVIDIA GPU. PYTHON must have a CUDA build of torch.
gpu:
	$(PYTHON) -m pip install -e . pytest hypothesis scipy
	$(PYTHON) -m pip install --no-deps antialiased-cnns
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(PYTHON) -m pytest tests/gpu
	$(PYTHON) tools/benchmark.py --batch 64 --sizes 224 800x1333
	$(PYTHON) tools/benchmark.py --batch 64 --sizes 224 800x1333 --amp
	$(PYTHON) tools/benchmark.py --batch 64 --amp --compile

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -e ".[audit,train]"
	touch $@

$(NOX):
	$(PYTHON) -m venv .nox/runner
	.nox/runner/bin/python -m pip install "nox[rattler]" filelock
