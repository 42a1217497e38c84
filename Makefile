PYTHON ?= python3
NOX := .nox/runner/bin/nox

.PHONY: quickstart gpu test test-all

quickstart: .venv/installed
	.venv/bin/arm-plugin train digits/swin-arm
	.venv/bin/arm-plugin test digits/swin-arm work_dirs/swin-arm/best.safetensors

test: $(NOX)
	$(NOX) $(ARGS)

# Also the exhaustive tests, everything on the oldest stack, and timm's own tests.
test-all: $(NOX)
	ARM_PLUGIN_TEST_ALL=1 $(NOX) $(ARGS)

# On a machine with an NVIDIA GPU. PYTHON must have a CUDA build of torch.
gpu:
	$(PYTHON) -m pip install -e . pytest hypothesis scipy
	$(PYTHON) -m pip install --no-deps antialiased-cnns
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(PYTHON) -m pytest -m "" tests/gpu
	$(PYTHON) tools/benchmark.py --batch 64 --sizes 224 800x1333
	$(PYTHON) tools/benchmark.py --batch 64 --sizes 224 800x1333 --amp
	$(PYTHON) tools/benchmark.py --batch 64 --amp --compile

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -e ".[audit,train]"
	touch $@

$(NOX):
	$(PYTHON) -m venv .nox/runner
	.nox/runner/bin/python -m pip install "nox[rattler]"
