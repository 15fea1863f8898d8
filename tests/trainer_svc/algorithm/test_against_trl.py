"""The presets that TRL has, against TRL's own advantages and loss on the same batch."""

import pytest
import torch

from tests.support.steps import LONGEST, TEMPERATURE, distance, gradient, sampled, step, updates_for

pytestmark = pytest.mark.slow

CASES = {
    "grpo": ({"preset": "grpo"}, 1, {"loss_type": "grpo"}),
    "dr_grpo": ({"preset": "dr_grpo"}, 1, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "dapo": ({"preset": "dapo"}, 1, {"loss_type": "dapo", "epsilon_high": 0.28}),
    "gspo": (
        {"preset": "gspo", "correction": "ratio"},
        0.001,
        {
            "loss_type": "grpo",
            "importance_sampling_level": "sequence",
            "epsilon": 3e-4,
            "epsilon_high": 4e-4,
        },
    ),
    "cispo": ({"preset": "cispo"}, 1.5, {"loss_type": "cispo", "epsilon_high": 5.0}),
    "rloo": ({"preset": "rloo"}, 0, {}),
}


def trl_loss(name, folder, work, groups, options):
    """TRL scores and weighs the batch. Only its sampling is replaced."""
    import datasets
    import trl
    from trl.rewards import get_soft_overlong_punishment

    pairs = [(one.prompt.tokens.tolist(), c) for one in groups for c in one.completions]
    rewards = [lambda **_: [c.reward for _, c in pairs]]
    rewards += [get_soft_overlong_punishment(LONGEST, LONGEST // 5)] * (name == "dapo")
    is_rloo = name == "rloo"
    arguments = (trl.RLOOConfig if is_rloo else trl.GRPOConfig)(
        output_dir=str(work),
        per_device_train_batch_size=len(pairs),
        num_generations=4,
        max_completion_length=LONGEST,
        temperature=TEMPERATURE,
        beta=0.0,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        **options,
    )
    rows = [{"prompt": "a"} for _ in pairs]
    trainer = (trl.RLOOTrainer if is_rloo else trl.GRPOTrainer)(
        str(folder), rewards, arguments, datasets.Dataset.from_list(rows)
    )
    trainer._tokenize_prompts = lambda _: ([prompt for prompt, _ in pairs], None, {})
    ids = [c.tokens.tolist() for _, c in pairs]
    trainer._generate_single_turn = lambda *_, **__: ids if is_rloo else (ids, None, None)
    trainer.model.train()
    trainer.model.get_input_embeddings().padding_idx = None
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer._generate_and_score_completions(rows)
    if not is_rloo:
        old = [torch.tensor(c.logprobs) for _, c in pairs]
        batch["old_per_token_logps"] = torch.nn.utils.rnn.pad_sequence(old, batch_first=True)
    loss = trainer._compute_loss(trainer.model, batch)
    return loss.item(), gradient(trainer.model, loss)


@pytest.mark.parametrize("name", CASES)
async def test_a_preset_matches_trl(models, tmp_path, name):
    algorithm, noise, options = CASES[name]
    loss, found = await step(updates_for(models(), algorithm=algorithm), sampled(noise))
    expected_loss, expected = trl_loss(name, models(), tmp_path, sampled(noise), options)
    # TRL adds 1e-4 to the deviation, where Paceline adds 1e-6.
    assert distance(found, expected) < 1e-3
    if name != "rloo":  # TRL's has a ratio where the paper has a logprob: only gradients agree.
        assert loss == pytest.approx(expected_loss, rel=1e-3, abs=1e-5)
