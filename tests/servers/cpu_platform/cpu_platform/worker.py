import pytest
from vllm.v1.worker.cpu_worker import CPUWorker

from cpu_platform import delta, experts, linears

STAND_INS = pytest.MonkeyPatch()
"""A test that starts an engine in its own process undoes these."""


class Worker(CPUWorker):
    def load_model(self, **options):
        experts.install(STAND_INS)
        linears.install(STAND_INS)
        if self.model_config.is_hybrid:
            delta.install(STAND_INS)
        super().load_model(**options)
