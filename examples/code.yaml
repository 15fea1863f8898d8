# Small programs, tested in a sandbox, on a CPU. Needs bubblewrap.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: code/train.jsonl, system_prompt: Reply with a block of Python and nothing else.}
reward: {name: code, args: {partial: true, timeout: 5}}
grpo: {steps: 3, prompts_per_step: 2, group_size: 4}
sampling: {max_new_tokens: 40}
trainer: {lr: 2.0e-5}
