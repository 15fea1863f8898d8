"""Scores a model on the held-out problems with Transformers, whichever side trained it."""

from pathlib import Path
from statistics import fmean

import torch
import transformers

from benchmarks.learning import workload
from benchmarks.learning.model import make_tokenizer
from benchmarks.learning.reward import right_answer


def autocast() -> torch.autocast:
    return torch.autocast(workload.DEVICE, torch.bfloat16, enabled=workload.ON_GPU)


@torch.no_grad()
def accuracy(model: transformers.PreTrainedModel, *, is_greedy: bool = False) -> float:
    """Returns the share of right completions, sampled at temperature 1 or greedy."""
    tokenizer, problems = (
        make_tokenizer(),
        workload.HELD_OUT * (1 if is_greedy else workload.EVAL_SAMPLES),
    )
    prompts = [problem.prompt for problem in problems]
    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    sampling = {"do_sample": False} if is_greedy else {"do_sample": True, "top_k": 0}
    torch.manual_seed(0)
    # cuDNN's attention would build a plan for each new length, so once for every token.
    kernels = torch.nn.attention.SDPBackend
    with autocast(), torch.nn.attention.sdpa_kernel([kernels.EFFICIENT_ATTENTION, kernels.MATH]):
        tokens = model.generate(
            inputs.input_ids.to(model.device),
            attention_mask=inputs.attention_mask.to(model.device),
            max_new_tokens=workload.MAX_NEW_TOKENS,
            **sampling,
        )
    completions = tokens[:, inputs.input_ids.shape[1] :].tolist()
    texts = tokenizer.batch_decode(completions, skip_special_tokens=True)
    return fmean(right_answer(texts, [problem.answer for problem in problems]))


def score_folder(folder: Path) -> dict[str, float]:
    """Returns a saved model's accuracy, sampled and greedy."""
    dtype = torch.bfloat16 if workload.ON_GPU else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    model.to(workload.DEVICE)
    scores = {"sampled": accuracy(model), "greedy": accuracy(model, is_greedy=True)}
    del model
    torch.cuda.empty_cache()
    return scores
