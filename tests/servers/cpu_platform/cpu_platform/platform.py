from vllm.platforms.cpu import CpuPlatform


class InterpretedPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        import cpu_platform.kernels  # noqa: F401

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        return "cpu_platform.attention.Backend"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """Keep the compiler that a GPU gets, whose pass manager vLLM's CPU platform drops."""
        compilation = vllm_config.compilation_config
        kept = compilation.mode, compilation.ir_enable_torch_wrap
        super().check_and_update_config(vllm_config)
        compilation.mode, compilation.ir_enable_torch_wrap = kept
        compilation.post_init_cudagraph_sizes()
        vllm_config.parallel_config.worker_cls = "cpu_platform.worker.Worker"

        from vllm.model_executor.layers import utils

        utils.check_cpu_sgl_kernel = lambda *args: False  # AMX hosts would call compiled code
