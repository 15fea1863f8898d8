"""Gets one prompt's group from the fleet, through whatever goes wrong."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from paceline.config import Config
from paceline.config.environments import DEFAULT_ENVIRONMENT, environment_seed
from paceline.envs.base import Environment
from paceline.envs.registry import environment_of
from paceline.errors import PacelineError, describe
from paceline.images import Image, ImageError
from paceline.models.spec import ModelSpec
from paceline.net import rpc
from paceline.types import MAX_EPISODE_PIXELS, Completion, Group, Prompt
from paceline.v1 import rollout_pb2 as pb
from trainer_svc.fleet.colocation import GpuLock
from trainer_svc.fleet.fleet import Fleet, ReplicaHandle
from trainer_svc.metrics.timeline import Timeline
from trainer_svc.rollouts.reward_outage import RewardRetrier
from trainer_svc.rollouts.validation import CompletionValidator, check_images

log = logging.getLogger(__name__)


class PromptFailedError(PacelineError):
    """Every attempt at one prompt failed."""


@dataclass(frozen=True)
class _Task:
    """Holds what the client needs for one environment's prompts."""

    config: Config
    environment: Environment
    validator: CompletionValidator
    retrier: RewardRetrier

    @classmethod
    def of(cls, view: Config, spec: ModelSpec) -> "_Task":
        environment = environment_of(view)
        replayed = spec.dims if view.trainer.router_replay else None
        limits = spec.vocab_size, spec.max_length, environment.max_turns, replayed
        retrier = RewardRetrier(view.scoring.patience)
        return cls(view, environment, CompletionValidator(*limits), retrier)


class RolloutClient:
    """Samples a prompt on a replica, validates the answer, and retries elsewhere on a failure."""

    def __init__(
        self,
        config: Config,
        spec: ModelSpec,
        fleet: Fleet,
        incarnation: str,
        timeline: Timeline,
        newest_version: Callable[[], int],
        engine_lock: GpuLock = contextlib.nullcontext,
    ) -> None:
        self.timeline = timeline
        self._newest_version, self._engine_lock = newest_version, engine_lock
        self._config, self._spec, self._fleet, self._incarnation = config, spec, fleet, incarnation
        self._end_ids = spec.end_ids()
        self._tasks = {name: _Task.of(view, spec) for name, view in config.by_environment().items()}

    async def sample(self, prompt: Prompt, min_version: int, *, held_out: bool = False) -> Group:
        task, request = (
            self._tasks[prompt.environment],
            self._request(prompt, min_version, held_out),
        )
        if prompt.images and task.environment.uses_prompt:
            request.images.extend(await asyncio.to_thread(_decoded, prompt, held_out))
        group = await task.retrier.scored(lambda: self._attempt(request, prompt, held_out))
        if not group.completions:
            raise PromptFailedError(f"the agent never called the model for {prompt}")
        return group

    async def _attempt(self, request: pb.RolloutRequest, prompt: Prompt, held_out: bool) -> Group:
        """Returns the group of the first replica that answers soundly, whether it scored or not."""
        tried = list[ReplicaHandle]()
        while True:
            slot = self._fleet.slot(request.min_version, tried, held_out)
            async with self._engine_lock(), slot as replica:
                try:
                    began = time.monotonic()
                    group = await self._call_rollout(replica, request, prompt)
                    self.timeline.add_group(group, replica, began, held_out)
                    break
                except (*rpc.CALL_FAILURES, ValueError) as error:
                    tried.append(replica)
                    cause = f"{prompt} failed on {replica.name}: {describe(error)}"
            if len(tried) > self._config.rollout.max_retries:
                raise PromptFailedError(f"{cause}; that was attempt {len(tried)}, the last")
            # The loss of a replica is reported once, not for each of its prompts.
            log.log(logging.INFO if replica.is_gone else logging.WARNING, "Retrying: %s", cause)
        if group.reward_error_is_fatal:
            raise PacelineError(group.reward_error.rstrip())
        return group

    def _request(self, prompt: Prompt, min_version: int, held_out: bool) -> pb.RolloutRequest:
        task, name = self._tasks[prompt.environment], prompt.environment
        config, tokens, row = task.config, prompt.tokens, prompt.row
        if not task.environment.uses_prompt:  # It shows the model the row's images itself.
            tokens, row = tokens[:1], prompt.row_with_images or row
        samples = config.eval.samples if held_out else config.grpo.group_size
        sampling = config.eval.applied_to(config.sampling) if held_out else config.sampling
        entropy = environment_seed(config.run.seed, name), int(held_out), prompt.epoch, prompt.id
        return pb.RolloutRequest(
            prompt_tokens=tokens.tobytes(),
            seeds=np.random.SeedSequence(entropy).generate_state(samples, np.uint64).tolist(),
            max_new_tokens=min(sampling.max_new_tokens, self._spec.max_length - len(tokens)),
            temperature=sampling.temperature,
            stop_token_ids=sorted(self._end_ids.union(sampling.stop_token_ids)),
            row_json=json.dumps(row),
            incarnation=self._incarnation,
            min_version=min_version,
            top_k=sampling.effective_top_k,
            top_p=sampling.top_p,
            environment="" if name == DEFAULT_ENVIRONMENT else name,
            stop=sampling.stop,
            greedy=not sampling.temperature,
        )

    async def _call_rollout(
        self, replica: ReplicaHandle, request: pb.RolloutRequest, prompt: Prompt
    ) -> Group:
        # Waiting for the connection gives a dead replica time to be evicted, and not tried again.
        call = replica.stub.Rollout(request, wait_for_ready=True)
        images, room = list[Image](), len(request.seeds) * MAX_EPISODE_PIXELS
        try:
            while True:
                async with rpc.deadline(self._config.rollout.stall_timeout, "progress"):
                    response = await rpc.read(call)
                if response.HasField("group"):
                    break
                if response.HasField("image"):
                    image = response.image
                    images.append(Image.raw(image.height, image.width, image.rgb))
                    room -= image.height * image.width
                    if room < 0 or not image.height * image.width:
                        raise PacelineError("a group's images are too large, or one is empty")
        finally:
            call.cancel()
        completions = [Completion.from_proto(c, images) for c in response.group.completions]
        task = self._tasks[prompt.environment]
        least = len(request.seeds) if task.environment.completes_every_seed else 0
        if not least <= len(completions) <= len(request.seeds):
            raise PacelineError(f"{len(completions)} completions for {len(request.seeds)} seeds")
        for completion in completions:
            task.validator.check(completion, request, self._newest_version())
            if any(turn.images for turn in completion.turns):
                check_images(completion.prompts(prompt), self._spec.vision)
        work = response.group.decoding
        decoding = work.steps, work.tokens, work.microseconds / 1e6
        error, is_fatal = response.group.reward_error, response.group.reward_error_is_fatal
        return Group(prompt, completions, error, decoding, reward_error_is_fatal=is_fatal)


def _decoded(prompt: Prompt, held_out: bool) -> list[pb.Image]:
    """Decodes the prompt's images. The pixels are cached only if the learner needs them."""
    try:
        return [
            pb.Image(height=i.height, width=i.width, rgb=i.decode() if held_out else i.rgb)
            for i in prompt.images
        ]
    except ImageError as error:
        raise PromptFailedError(f"{prompt}: {error}") from None
