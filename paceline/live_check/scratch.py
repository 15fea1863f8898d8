"""Sets up the check's own run, in a folder beside the user's. Imports torch only for the model."""

import json
import random
import shutil
from pathlib import Path
from typing import Any

from paceline.config import Config
from paceline.config.yaml_io import dump_yaml
from paceline.errors import PacelineError, first_line
from paceline.live_check.report import Report
from paceline.models.dims import ModelDims
from paceline.run_folder import RunFolder

_LAYOUT = {
    "trainer": {"lr", "warmup_steps", "decay", "min_lr", "weight_decay", "prometheus"},
    "rollout": {"kv_cache_gib", "max_batch_tokens"},
    "refit": set[str](),
    "lora": {"start"},
}
"""The sections that are taken from the user's config, each without the keys that it names."""
_PROMPTS, _LENGTH = 1000, 128


class Scratch:
    """Names the check's files. They are on the run folder's disk, which every node sees."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.config = root / "config.yaml"
        self.model = root / "model"
        self.run = RunFolder(root / "run")
        self.logs = self.run.log("trainer").parent
        self.ended = root / "ended"
        """The launcher writes here how the run ended."""

    def prepare(self, real: Config, on_gpus: bool) -> None:
        from paceline.live_check.stand_in import write_stand_in

        self.run.create()
        try:
            dims = write_stand_in(real, self.model, on_gpus)
        except Exception as error:
            self.tidy(keeps_logs=False)
            cause = Report().masked(first_line(error))
            raise PacelineError(f"cannot write a small model to {self.model}: {cause}") from None
        prompts, rng = self.root / "prompts.jsonl", random.Random(0)
        rows = ({"prompt": str(rng.getrandbits(rng.randint(24, 160)))} for _ in range(_PROMPTS))
        prompts.write_text("".join(json.dumps(row) + "\n" for row in rows))
        self.config.write_text(dump_yaml(self._settings(real, dims, prompts)), "utf-8")

    def tidy(self, keeps_logs: bool) -> None:
        for folder in [self.model, self.run.checkpoints] if keeps_logs else [self.root]:
            shutil.rmtree(folder, ignore_errors=True)

    def _settings(self, real: Config, dims: ModelDims, prompts: Path) -> dict[str, Any]:
        own = {
            name: getattr(real, name).model_dump(mode="json", exclude=left_out, exclude_unset=True)
            for name, left_out in _LAYOUT.items()
        }
        model = real.model.model_dump(include={"dtype", "trust_remote_code"})
        # Steps this large change the logprobs so much that a replica on old weights stands out.
        lr = 0.02 if real.lora.rank else 0.5 / dims.hidden
        return own | {
            "model": model | {"name": str(self.model), "max_length": _LENGTH, "images": False},
            "data": {"train": str(prompts)},
            "reward": f"{__name__}:noise",
            # Without lag, each step compares the learner and the fleet on the same version.
            "grpo": {
                "steps": 1_000_000,
                "prompts_per_step": max(4, 2 * real.rollout.replicas),
                "group_size": 4,
                "max_lag": 0,
            },
            "algorithm": {"kl": 0.1},  # Its metric says how far the weights have moved.
            "sampling": {"max_new_tokens": 16},
            "trainer": own["trainer"] | {"lr": lr, "micro_batch_tokens": 2 * _LENGTH},
            "rollout": own["rollout"] | {"max_restarts": 1},
            "run": {"dir": str(self.run.root), "checkpoint_every": 0},
            "insight": {"tensorboard": False},
        }


def noise(completion_ids: list[list[int]], **_: object) -> list[float]:
    """Rewards at random, so that every group has a gradient and the policy never settles."""
    return [random.Random(str(ids)).random() for ids in completion_ids]
