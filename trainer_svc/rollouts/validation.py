"""Validates a replica's completions before they may reach the loss."""

import json
from dataclasses import dataclass

import numpy as np

from paceline.errors import PacelineError
from paceline.models.dims import ModelDims
from paceline.models.vision import Vision
from paceline.types import Completion, Prompt
from paceline.v1 import rollout_pb2 as pb

MIN_LOGPROB = -80.0  # Nothing so unlikely is ever drawn, and its ratio could overflow float32.
MAX_LOGPROB = 1e-3  # Room for rounding.
MAX_TIES = 256  # An engine may also keep ids that tie with the last of the top k.


@dataclass(frozen=True)
class CompletionValidator:
    """Refuses a completion that a sound replica could not have produced."""

    vocab_size: int
    max_length: int
    max_turns: int  # 0 if the environment has no turns.
    replayed: ModelDims | None = None  # Set under router replay.

    def check(self, completion: Completion, request: pb.RolloutRequest, newest: int) -> None:
        """Raises if the completion is unsound. `newest` is the last published version."""
        tokens, logprobs, versions = completion.tokens, completion.logprobs, completion.versions
        max_tokens = request.max_new_tokens * max(1, len(completion.turns))
        if not 0 < len(tokens) == len(logprobs) == len(versions) <= max_tokens:
            raise PacelineError("a completion's lengths are wrong")
        if completion.turns or self.max_turns:
            self._check_turns(completion)
        if not self._are_known(tokens):
            raise PacelineError("a token is outside the vocabulary")
        scores = [completion.reward or 0, *completion.scores.values()]
        if not np.isfinite(logprobs).all() or not np.isfinite(scores).all():
            raise PacelineError("a logprob or a reward is not finite")
        if logprobs.min() < MIN_LOGPROB or logprobs.max() > MAX_LOGPROB:
            raise PacelineError(f"a logprob is positive, or below {MIN_LOGPROB:g}")
        if versions.min() < request.min_version:
            raise PacelineError(f"a token is older than version {request.min_version}")
        if versions.max() > newest or (np.diff(versions) < 0).any():
            raise PacelineError(f"a completion's versions fall, or pass the newest, {newest}")
        if completion.finish_reason not in ("stop", "length"):
            raise PacelineError("a completion has no known finish reason")
        taught = completion.teacher_logprobs
        is_sound = np.isfinite(taught).all() and taught.max(initial=0) <= MAX_LOGPROB
        if len(taught) not in (0, len(tokens)) or not is_sound:
            raise PacelineError("the teacher's logprobs do not match the tokens, or are unsound")
        if completion.messages_json and not _is_list_of_objects(completion.messages_json):
            raise PacelineError("an episode's messages are not a JSON list of objects")
        self._check_kept(completion, request.top_k)
        self._check_experts(completion.experts, len(request.prompt_tokens) // 4 + len(tokens) - 1)

    def _check_experts(self, experts: bytes, tokens_read: int) -> None:
        dims = self.replayed
        if len(experts) != (tokens_read * dims.replayed_bytes if dims else 0):
            raise PacelineError("the experts do not match the tokens")
        if dims:
            ids = np.frombuffer(experts, f"<u{dims.expert_id_bytes}")
            table = np.sort(ids.reshape(-1, dims.num_experts_per_tok))
            if int(table.max()) >= dims.experts or not np.diff(table).all():
                raise PacelineError("a token has an unknown expert, or one twice")

    def _check_kept(self, completion: Completion, top_k: int) -> None:
        tokens, counts, kept = completion.tokens, completion.kept_counts, completion.kept_ids
        if len(counts) != (len(tokens) if top_k else 0) or counts.sum() != len(kept):
            raise PacelineError("the kept ids do not match the tokens")
        if not top_k:
            return
        if counts.min() < 1 or counts.max() > top_k + MAX_TIES or not self._are_known(kept):
            raise PacelineError("a token's kept ids are too few, too many or unknown")
        positions = np.arange(len(tokens), dtype=np.int64).repeat(counts)
        if not np.diff(np.sort(positions * self.vocab_size + kept)).all():
            raise PacelineError("an id was kept twice for one token")
        if np.count_nonzero(kept == tokens.repeat(counts)) != len(tokens):
            raise PacelineError("a token is not among the ids that were kept for it")

    def _check_turns(self, completion: Completion) -> None:
        turns, length = completion.turns, 0
        if not self.max_turns or sum(turn.length for turn in turns) != len(completion.tokens):
            raise PacelineError("an episode's turns do not match its tokens")
        if len(turns) > self.max_turns:
            raise PacelineError(f"an episode has over {self.max_turns} turns")
        for turn in turns:
            length = (length if turn.extends else 0) + len(turn.context)
            if not (length and turn.length and self._are_known(turn.context)) or turns[0].extends:
                raise PacelineError("a turn is malformed")
            if (length := length + turn.length) > self.max_length:
                raise PacelineError("a turn is longer than the model takes")

    def _are_known(self, ids: np.ndarray) -> bool:
        return ids.min(initial=0) >= 0 and ids.max(initial=0) < self.vocab_size


def _is_list_of_objects(text: str) -> bool:
    try:
        items = json.loads(text)
    except (ValueError, RecursionError):
        return False
    return isinstance(items, list) and all(isinstance(item, dict) for item in items)


def check_images(prompts: list[Prompt], vision: Vision | None) -> None:
    """Raises unless the images of an episode's sequences match their tokens."""
    if not vision:
        raise PacelineError("an episode has images, and the model takes none")
    for prompt in prompts:
        # A sampled image token between the images is text, so all but the images is blanked out.
        tokens = np.full(len(prompt.tokens), -1)
        for start, stop in vision.spans(prompt.tokens, prompt.images):
            tokens[start:stop] = prompt.tokens[start:stop]
        vision.check(tokens, prompt.images)
