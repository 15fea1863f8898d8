"""TRL's GRPOTrainer on a CPU, with the settings of a Paceline config. `quickstart` runs this."""

import json
import sys
from pathlib import Path

import datasets
import transformers
import trl

from examples.addition.reward import right_and_brief
from paceline.config import load_config
from paceline.processes import die_with_parent
from paceline.run_folder import RunFolder, read_jsonl


class Meter(transformers.TrainerCallback):
    """Writes a row a step, as Paceline does."""

    def __init__(self, folder):
        self.folder, self.tokens = folder, 0

    def reward(self, completions, completion_ids, answer, **columns):
        self.tokens = sum(map(len, completion_ids))
        return right_and_brief(
            [chat[-1]["content"] for chat in completions], completion_ids, answer
        )

    def on_step_end(self, args, state, control, **_):
        with self.folder.metrics.open("a") as file:
            row = {"step": state.global_step, "tokens/completion": self.tokens}
            print(json.dumps(row), file=file)


def main(config):
    grpo, trainer, folder = config.grpo, config.trainer, RunFolder(config.run.dir)
    folder.create()
    settings = trl.GRPOConfig(
        output_dir=str(folder.root),
        seed=config.run.seed,
        max_steps=grpo.steps,
        shuffle_dataset=config.data.shuffle,
        num_generations=grpo.group_size,
        per_device_train_batch_size=grpo.prompts_per_step * grpo.group_size,
        max_completion_length=config.sampling.max_new_tokens,
        temperature=config.sampling.temperature,
        # As in Paceline: fused AdamW at a constant rate, fp32, and no recomputation.
        optim="adamw_torch_fused",
        learning_rate=trainer.lr,
        lr_scheduler_type="constant",
        weight_decay=trainer.weight_decay,
        max_grad_norm=trainer.max_grad_norm,
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=True,
        save_steps=config.run.checkpoint_every,
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = [
        row | {"prompt": [{"role": "user", "content": row["prompt"]}]}
        for row in read_jsonl(Path(config.data.train))
    ]
    meter = Meter(folder)
    trl.GRPOTrainer(
        model=config.model.name,
        args=settings,
        train_dataset=datasets.Dataset.from_list(rows),
        reward_funcs=meter.reward,
        callbacks=[meter],
    ).train()


if __name__ == "__main__":
    die_with_parent()
    main(load_config(Path(sys.argv[1]), sys.argv[2:]))
