from vllm.v1.worker.cpu_worker import CPUWorker

from cpu_platform import experts, linears


class Worker(CPUWorker):
    def load_model(self, **options):
        experts.install()
        linears.install()
        super().load_model(**options)
