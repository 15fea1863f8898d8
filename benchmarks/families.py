"""What a token costs in each family, to sample and to train, beside a Llama of the same size."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks import harness
from paceline.config import Config
from paceline.models.probe import probe
from paceline.models.spec import ModelSpec
from paceline.torch_utils.devices import default_device, synchronize
from paceline.types import Completion, Prompt
from rollout_svc.engines.base import EngineConfig, Request
from rollout_svc.engines.embedded.engine import embedded_engine
from rollout_svc.engines.sampling_params import SamplingParams
from trainer_svc.batching.packing import Packer
from trainer_svc.learners.hf.learner import TransformersLearner

DEVICE = default_device()
VOCABULARY, GROUP = 2048, 8
LENGTHS = [(24 + 8 * number, 64 - 6 * number) for number in range(8)]
"""The length of each prompt, and of its completions."""


def configs(hidden: int) -> dict[str, dict[str, Any]]:
    """Returns each family's settings, with four layers that have its usual kinds."""
    size = hidden // 4
    windows = {"sliding_window": 32, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
    experts = {"num_experts_per_tok": 2, "moe_intermediate_size": hidden // 2}
    routed = experts | {"n_routed_experts": 8, "n_group": 1, "topk_group": 1}
    latent = {"kv_lora_rank": size, "q_lora_rank": size, "num_key_value_heads": 4}
    latent |= {"qk_nope_head_dim": size, "qk_rope_head_dim": size // 2, "v_head_dim": size}
    delta_net = {"linear_key_head_dim": size, "linear_value_head_dim": size}
    delta_net |= {"linear_num_key_heads": 4, "linear_num_value_heads": 4, "head_dim": size}
    mamba = {"mamba_num_heads": 8, "mamba_head_dim": size, "ssm_state_size": size, "n_groups": 2}
    return {
        "gemma2": windows | {"head_dim": size},
        "gemma3_text": windows | {"head_dim": size},
        "gemma4_text": windows
        | {"head_dim": size, "global_head_dim": 2 * size, "hidden_size_per_layer_input": 0},
        "olmo3": windows,
        "gpt_oss": windows | {"num_local_experts": 8, "num_experts_per_tok": 2, "head_dim": size},
        "glm4_moe": routed | {"head_dim": size},
        "deepseek_v3": routed | latent | {"first_k_dense_replace": 1},
        "lfm2": {"layer_types": ["conv"] * 3 + ["full_attention"]},
        "qwen3_5_text": delta_net,
        "nemotron_h": routed
        | mamba
        | {"layers_block_type": ["mamba", "moe", "mamba", "attention"], "head_dim": size}
        | {"moe_shared_expert_intermediate_size": hidden},
        "falcon_h1": {"mamba_d_ssm": hidden, "mamba_n_heads": 4, "mamba_d_state": size},
        "bloom": {},
        "jamba": {"attn_layer_period": 4, "attn_layer_offset": 1, "num_experts": 4},
    }


def random_model(kind: str, hidden: int, **settings: Any) -> Any:
    shape = {"vocab_size": VOCABULARY, "hidden_size": hidden, "intermediate_size": 3 * hidden}
    shape |= {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
    shape |= {"tie_word_embeddings": True, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **shape | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def llama_like(model: Any, hidden: int) -> Any:
    """Returns a Llama whose MLPs give it as many parameters as `model`, experts included."""
    missing = model.num_parameters() - random_model("llama", hidden).num_parameters()
    return random_model("llama", hidden, intermediate_size=3 * hidden + missing // (12 * hidden))


def now() -> float:
    """Returns the wall clock on a GPU. A CPU's own clock leaves out other programs' load."""
    synchronize(DEVICE)
    return time.perf_counter() if DEVICE.type == "cuda" else time.process_time()


def costs(model: Any) -> tuple[float, float, bool]:
    """Returns the seconds for a completion token to be sampled and trained, and if it is packed."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        config = Config(model={"name": folder}, data={"train": "unused"}, reward="math")
        dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
        spec = ModelSpec(Path(folder), model.config, None, dtype, 256)
        learner = TransformersLearner(config, spec, DEVICE)
        engine = embedded_engine(EngineConfig(config.rollout, spec, DEVICE, shares_gpu=True))
        engine.update_weights(learner.weights())
        sampling, training = np.min([step(engine, learner, config) for _ in range(2)], 0)
    tokens = GROUP * sum(length for _, length in LENGTHS)
    return sampling / tokens, training / tokens, probe(spec).is_packed


def step(engine: Any, learner: TransformersLearner, config: Config) -> tuple[float, float]:
    rng, began = np.random.default_rng(0), now()
    prompts = [(rng.integers(3, VOCABULARY, size).tolist(), length) for size, length in LENGTHS]
    requests = [Request(ids, [*range(GROUP)], SamplingParams(length)) for ids, length in prompts]
    for request in requests:
        engine.add(request)
    while not all(request.is_finished for request in requests):
        engine.step().extend_samples()
    sampled, packer, micro_batches = now(), Packer(config.trainer.micro_batch_tokens), []
    for request in requests:
        arrays = [(np.int32(one.tokens), np.float32(one.logprobs)) for one in request.samples]
        scored = [(Completion(ids, logprobs, 0 * ids, "", 0, ""), 1.0) for ids, logprobs in arrays]
        micro_batches += packer.add(Prompt(0, 0, np.int32(request.prompt), {}), scored)
    learner.accumulate([*micro_batches, *packer.flush()])
    return sampled - began, now() - sampled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=256, help="the models' width")
    parser.add_argument("--only", action="append", choices=configs(0))
    options = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    print(f"On a {harness.hardware()}, as multiples of a Llama's cost:")
    for kind in options.only or configs(0):
        model = random_model(kind, options.hidden, **configs(options.hidden)[kind])
        sampling, training, is_packed = costs(model)
        peer_sampling, peer_training, _ = costs(llama_like(model, options.hidden))
        both = (sampling + training) / (peer_sampling + peer_training)
        print(
            f"{kind:13} sampling {sampling / peer_sampling:.1f}, training "
            f"{training / peer_training:.1f}, both {both:.1f}{'' if is_packed else ' (slow path)'}",
            flush=True,
        )


if __name__ == "__main__":
    main()
