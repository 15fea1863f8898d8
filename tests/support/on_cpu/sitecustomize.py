"""With this folder on PYTHONPATH, real Megatron-Core and real vLLM run without a GPU."""

import megatron_on_cpu

megatron_on_cpu.patch_on_import()
