"""Makes the tokenizer and the untrained model."""

import tokenizers
import torch
import transformers

from benchmarks.learning import workload

PAD, EOS, UNKNOWN = "<pad>", "<eos>", "<unk>"
VOCAB_SIZE = 128  # It is padded, as GPU kernels want a round number.


def make_tokenizer() -> transformers.PreTrainedTokenizerFast:
    """Returns a tokenizer with one token for each of the task's words."""
    words = [PAD, EOS, UNKNOWN, *workload.TASK.words()]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, UNKNOWN))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=PAD, eos_token=EOS, unk_token=UNKNOWN
    )


def make_model(tokenizer: transformers.PreTrainedTokenizerFast) -> transformers.PreTrainedModel:
    """Returns a Qwen3 with seeded random weights, in fp32."""
    config = transformers.Qwen3Config(
        vocab_size=VOCAB_SIZE,
        hidden_size=workload.WIDTH,
        intermediate_size=workload.MLP_WIDTH,
        num_hidden_layers=workload.LAYERS,
        num_attention_heads=workload.HEADS,
        num_key_value_heads=max(2, workload.HEADS // 2),
        head_dim=workload.WIDTH // workload.HEADS,
        max_position_embeddings=workload.MAX_LENGTH,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    with torch.device(workload.DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
