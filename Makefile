PYTHON ?= python3
NOX := .nox/runner/bin/nox

.PHONY: quickstart test test-timm test-openmmlab

quickstart: .venv/installed
	.venv/bin/arm-plugin train digits/swin-arm
	.venv/bin/arm-plugin test digits/swin-arm work_dirs/swin-arm/best.safetensors

# The tests are small, so two lanes of one thread are faster than one lane of two.
test: $(NOX)
ifdef ARGS
	$(NOX) $(ARGS)
else
	$(NOX) -s lint
	$(NOX) --install-only -s tests classic current
	OMP_NUM_THREADS=1 $(MAKE) -j2 test-timm test-openmmlab
endif

test-timm:
	$(NOX) -R -s tests

test-openmmlab:
	$(NOX) -R -s classic current

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -e ".[audit,train]"
	touch $@

$(NOX):
	$(PYTHON) -m venv .nox/runner
	.nox/runner/bin/python -m pip install "nox[rattler]"
