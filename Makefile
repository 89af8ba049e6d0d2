PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs bench

demo: $(VENV)/.installed
	$(BIN)/egocache demo

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-dev
	$(BIN)/typer egocache.cli utils docs --name egocache --title Commands --output docs/commands.md
	$(BIN)/mkdocs build --strict

# The other benchmarks measure scores or memory, and the docs give their commands.
# OpenVINO is their fastest peer. It is installed without its dependencies, one of which sends telemetry.
bench: $(VENV)/.installed-dev
	-$(BIN)/pip install --no-deps openvino
	for name in extraction whisper_thinning transcript_wer backbones training commands ingest_ego4d cache_scale view_scale report_scale; do \
		$(BIN)/python benchmarks/$$name.py || exit; \
	done
	$(BIN)/python benchmarks/detection.py speed

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable .
	touch $@

# sixdrepnet is the reference for our 6DRepNet. It asks for OpenCV's GUI build, and runs on the headless one.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --editable '.[dev]'
	$(BIN)/pip install --no-deps sixdrepnet==0.1.6
	touch $@
