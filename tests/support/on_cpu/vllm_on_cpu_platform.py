"""Apart from `vllm_on_cpu`, as vLLM loads that while `vllm.platforms` is still being imported."""

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum
from vllm_on_cpu import install_kernels, route_as_on_a_gpu
from vllm_on_cpu_recurrent import install_mamba

IS_NEW = hasattr(CpuPlatform, "uses_standalone_cpu_model_runner")


class Platform(CpuPlatform):
    import_kernels = staticmethod(install_kernels)

    @classmethod
    def check_and_update_config(cls, config):
        executor = config.parallel_config.distributed_executor_backend
        super().check_and_update_config(config)
        # vLLM would move the model to a process of its own, only to pin threads.
        config.parallel_config.distributed_executor_backend = executor
        config.compilation_config.custom_ops = ["none"]
        config.compilation_config.mode = 0  # No compiler.
        install_kernels()
        if config.model_config and not IS_NEW:
            if config.model_config.is_moe:
                route_as_on_a_gpu()
            if config.model_config.is_hybrid:
                install_mamba()

    @classmethod
    def pre_register_and_update(cls, parser=None):
        from vllm.model_executor.models import registry

        # vLLM would import itself once more, in a new process, to look at the model's class.
        registry._run_in_subprocess = lambda function: function()

    if IS_NEW:
        # On x86, vLLM 0.35 wants a Triton for the CPU.
        get_cpu_architecture = staticmethod(lambda: CpuArchEnum.OTHER)
