PYTHON ?= python3
NOX := .nox/runner/bin/nox

.PHONY: quickstart test

quickstart: .venv/installed
	.venv/bin/arm-plugin train digits/swin-arm
	.venv/bin/arm-plugin test digits/swin-arm work_dirs/swin-arm/best.safetensors

test: $(NOX)
	$(NOX) $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -e ".[train]"
	touch $@

$(NOX):
	$(PYTHON) -m venv .nox/runner
	.nox/runner/bin/python -m pip install "nox[rattler]"
