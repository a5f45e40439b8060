PYTHON ?= python3
STAGE ?= CPU
WORKERS ?= logical
BIN := .venv/bin
# Each command that a test starts would compile its modules anew.
unexport PYTHONDONTWRITEBYTECODE
SOURCES := $(shell find kernels -type f)
# Reinstalling is how an editable install learns of new modules and new kernels.
PACKAGE := pyproject.toml CMakeLists.txt $(SOURCES) $(shell find src -name __init__.py)
INSTALL := PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet --disable-pip-version-check
EDITABLE := $(INSTALL) --no-build-isolation --config-settings build-dir=build/dev --editable

.PHONY: demo test gpu-report test-gpu lint format package sanitize soak bench clean

demo: .venv/.package
	$(BIN)/python examples/demo.py

test: .venv/.test
	PATH="$(CURDIR)/$(BIN):$$PATH" $(WRAPPER) $(BIN)/pytest --stage $(STAGE) -n $(WORKERS) --maxprocesses 4 --dist worksteal --max-worker-restart 0

# The pinned PyTorch of the test extra may be a CPU build, so these prefer the active environment.
HAS_TORCH = $(shell $(PYTHON) -c "from importlib.util import find_spec; print(find_spec('torch') or '')")
REPORT = $(if $(HAS_TORCH),$(PYTHON),$(or $(wildcard $(BIN)/python),$(PYTHON))) -m gpu_report

gpu-report:
	@$(REPORT) $(FLAGS)

test-gpu:
	@$(REPORT) tests comparison --seconds 7200 $(FLAGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports --no-logo
	$(BIN)/clang-format --dry-run --Werror $(SOURCES)

format: .venv/.dev
	$(BIN)/ruff check --quiet --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(SOURCES)

sanitize: .venv/.test
	tests/sanitize.sh

package: .venv/.dev
	.ci/package.sh

soak: .venv/.package
	$(BIN)/python benchmarks/serving.py soak

bench: .venv/.test
	$(BIN)/python benchmarks/real_sizes.py --write $(if $(HYBRID),--hybrid $(HYBRID))
	$(BIN)/python benchmarks/compare.py --write
	$(BIN)/python benchmarks/targets.py --write

clean:
	rm -rf .venv build

.venv/.tools:
	$(PYTHON) -m venv .venv
	$(INSTALL) "scikit-build-core>=0.11" "nanobind>=2.4" cmake ninja pyyaml
	@touch $@

.venv/.package: .venv/.tools $(PACKAGE)
	@echo "Building echoic. The kernels take a few minutes the first time."
	@$(EDITABLE) .
	@$(BIN)/python -m nanobind.stubgen -q -m echoic.backends.cpu._native -O src/echoic/backends/cpu
	@touch $@

.venv/.test .venv/.dev .venv/.flashinfer: .venv/.%: .venv/.package
	@echo "Installing the $* extra."
	@$(EDITABLE) ".[$*]"
	@touch $@
