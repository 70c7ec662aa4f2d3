# Each target does its own set-up. In a container that has its own torch, add TORCH=system.
TORCH ?= locked
PYTHON3 ?= python3
UV ?= .uv/bin/uv
WORKERS ?= 2

ifeq ($(TORCH),locked)
VENV := .venv
else ifeq ($(TORCH),system)
VENV := .venv-system
else
$(error TORCH must be locked or system, not $(TORCH))
endif
PYTHON := $(VENV)/bin/python

# Without bytecode, every notebook and test worker would compile torch and transformers again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: report test pytest mypy nbval lab peers notebooks model-types figure setup

# The live CPU work is mostly the interpreter's, and idle OpenMP threads only spin beside it.
report: setup
	OMP_NUM_THREADS=$${OMP_NUM_THREADS:-1} $(PYTHON) -m fusedlib report $(ARGS)

# mypy and then nbval run beside pytest, on a core that its waits for servers leave idle.
test: setup
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(MAKE) --no-print-directory -j2 pytest mypy nbval

pytest: setup
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n $(WORKERS) --dist loadfile --no-loadscope-reorder

mypy: setup
	$(PYTHON) -m mypy

# The notebooks' stored outputs come from the interpreter, so nbval sees no GPU.
nbval: setup
	OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES= HIP_VISIBLE_DEVICES= \
		$(PYTHON) -m pytest -q -p no:cacheprovider --nbval notebooks

lab: setup
	$(PYTHON) -m fusedlib lab -- $$([ "$$(id -u)" = 0 ] && echo --allow-root) $(ARGS)

peers: setup
	$(UV) pip install --python $(PYTHON) --target .peers --no-deps -r fusedlib/peers/requirements.txt

notebooks: setup
	OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES= HIP_VISIBLE_DEVICES= $(PYTHON) -m fusedlib.report.refresh

model-types: setup
	OMP_NUM_THREADS=1 $(PYTHON) tests/models/write_types.py

figure: setup
	$(PYTHON) tools/picture.py docs/speed.png

setup: $(VENV)/.ready

.uv/bin/uv:
	$(PYTHON3) -m venv .uv
	.uv/bin/pip install --quiet uv

.venv/.ready: pyproject.toml uv.lock | $(UV)
	$(UV) sync --frozen --all-extras --inexact
	touch $@

# The locked packages but torch and Triton go into a folder of ours, which then reads the
# container's packages last. Nothing is written to the container's.
.venv-system/.ready: pyproject.toml uv.lock | $(UV)
	$(PYTHON3) -c "import torch; assert torch.__version__ >= '2.11', 'fusedlib needs torch 2.11 or later'"
	$(UV) venv --clear --python "$$($(PYTHON3) -c 'import sys; print(sys.executable)')" .venv-system
	$(UV) export --quiet --frozen --all-extras --no-hashes --prune torch --prune triton -o .venv-system/locked.txt
	$(UV) pip install --python $(PYTHON) --no-deps -r .venv-system/locked.txt
	$(PYTHON3) -c "import sys; [print(f'import site; site.addsitedir({p!r})') for p in sys.path if p.endswith('-packages')]" \
		> "$$($(PYTHON) -c 'import site; print(site.getsitepackages()[0])')/system.pth"
	touch $@

-include servers.mk
