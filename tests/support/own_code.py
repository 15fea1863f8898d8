"""A model folder that comes with its own Python code."""

from tests.support.models import rewrite_config, save_tiny_model

CONFIGURATION = """
from transformers import LlamaConfig


class HalvedConfig(LlamaConfig):
    model_type = "halved"
"""
MODELING = """
from transformers import LlamaForCausalLM

from .configuration_halved import HalvedConfig
from .factors import FACTOR


class HalvedForCausalLM(LlamaForCausalLM):
    config_class = HalvedConfig

    def forward(self, input_ids=None, **options):
        output = super().forward(input_ids, **options)
        output.logits = output.logits * FACTOR
        return output
"""


def save_model_with_code(folder):
    """Saves the tiny Llama as an unknown architecture, which halves its logits."""
    save_tiny_model(folder, "llama")
    (folder / "configuration_halved.py").write_text(CONFIGURATION)
    (folder / "modeling_halved.py").write_text(MODELING)
    (folder / "factors.py").write_text("FACTOR = 0.5\n")
    classes = {
        "AutoConfig": "configuration_halved.HalvedConfig",
        "AutoModelForCausalLM": "modeling_halved.HalvedForCausalLM",
    }
    own = {"model_type": "halved", "architectures": ["HalvedForCausalLM"], "auto_map": classes}
    rewrite_config(folder, lambda config: config.update(own))
    return folder
