# vLLM and SGLang each pin a torch of their own, so each gets its own environment.
.PHONY: test-vllm test-sglang

vllm_REQUIREMENTS := vllm==0.36.0
sglang_REQUIREMENTS := sglang==1.0.1 --excludes tests/servers/sglang-excludes.txt

# --no-config drops the workbook's constraints. The engine's packages then constrain ours,
# so the install fails rather than move one of them.
.venv-vllm/ready .venv-sglang/ready: .venv-%/ready: pyproject.toml servers.mk | $(UV)
	$(UV) venv --quiet --allow-existing --no-project --python '>=3.11,<3.14' .venv-$*
	$(UV) pip install --no-config --python .venv-$* $($*_REQUIREMENTS)
	$(UV) pip freeze --exclude-editable --python .venv-$* > .venv-$*/pins.txt
	$(UV) pip install --no-config --python .venv-$* --constraints .venv-$*/pins.txt --editable . pytest
	touch $@

test-vllm test-sglang: test-%: .venv-%/ready
	.venv-$*/bin/python -m pytest --confcutdir tests/servers tests/servers $(PYTEST_ARGS)
