"""Runs a teacher in this process, as Transformers' own model."""

import asyncio
import functools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from paceline.config.schema import ModelConfig
from paceline.config.teacher import TeacherConfig
from paceline.errors import PacelineError
from paceline.kernels.varlen_attention import AttentionMetadata
from paceline.models import hf, padded
from paceline.models.head import logits_of
from paceline.models.hub import check_model, model_folder
from paceline.models.packed.forward import hidden_states, pack
from paceline.models.probe import probe
from paceline.models.spec import ModelSpec
from paceline.teacher.base import PROBE_TEXT, Targets
from paceline.types import Floats, Ids

_BATCH_TOKENS = 8192
_CHUNK_LOGITS = 1 << 26  # 256 MiB in float32, beside a KV cache that takes most of the GPU.


def teacher_spec(settings: TeacherConfig, student: ModelSpec, with_weights: bool) -> ModelSpec:
    """Describes the teacher, or raises if it cannot read what the student samples."""
    dtype = str(student.dtype).removeprefix("torch.")
    model = ModelConfig.model_validate(
        settings.model_dump(include={"name", "revision"}) | {"dtype": dtype}
    )
    try:
        check_model(model)
        folder = model_folder(model, with_weights)
        spec = ModelSpec.of(folder, model, torch.device("cpu"), 1 << 30, prefers_text=True)
    except PacelineError as error:
        raise PacelineError(f"teacher.name: {str(error).removeprefix('model.name: ')}") from None
    if difference := _difference(spec, student):
        raise PacelineError(
            f"teacher.name: the tokenizer of {model.name} differs from the model's: {difference}"
        )
    if spec.max_length < student.max_length:
        raise PacelineError(
            f"teacher.name: {model.name} reads only {spec.max_length} tokens: "
            "set model.max_length to that or less"
        )
    return spec


def _difference(teacher: ModelSpec, student: ModelSpec) -> str | None:
    theirs, ours = teacher.tokenizer.get_vocab(), student.tokenizer.get_vocab()
    if unequal := theirs.items() ^ ours.items():
        token = min(unequal, key=lambda item: item[::-1])[0]
        return f"the id of {token!r} is {theirs.get(token)} there, and {ours.get(token)} here"
    first, second = (
        spec.tokenizer.encode(PROBE_TEXT, add_special_tokens=False) for spec in (teacher, student)
    )
    return None if first == second else "it splits the same text into other tokens"


class LocalTeacher:
    """Scores groups one at a time, on a thread of its own, while the engine decodes."""

    def __init__(self, settings: TeacherConfig, student: ModelSpec, device: torch.device) -> None:
        self._spec, self._device = teacher_spec(settings, student, with_weights=True), device
        self._model, self._path = hf.load_model(self._spec, device), probe(self._spec)
        if self._path.is_packed:
            pack(self._model)
        self._thread = ThreadPoolExecutor(1, "teacher")

    async def logprobs(self, sequences: list[Targets], temperature: float) -> list[Floats]:
        """They are of the distribution that the student's sampling settings make of its logits."""
        return await asyncio.wrap_future(self._thread.submit(self._score, sequences, temperature))

    def sleep(self) -> None:
        self._thread.submit(self._model.cpu).result()
        torch.cuda.empty_cache()

    @torch.no_grad()
    def _score(self, sequences: list[Targets], temperature: float) -> list[Floats]:
        self._model.to(self._device)
        lengths, found = [len(one.tokens) - 1 for one in sequences], {}
        is_packed = self._path.is_packed
        for batch in padded.batches(lengths, _BATCH_TOKENS, is_packed or self._path.pads):
            inputs = [sequences[index].tokens[:-1] for index in batch]
            rows = self._packed(inputs) if is_packed else self._padded(inputs)
            for index, row in zip(batch, rows, strict=True):
                found[index] = self._of_targets(row, sequences[index], temperature)
        return [found[index].cpu().numpy() for index in range(len(sequences))]

    def _packed(self, inputs: list[Ids]) -> Iterable[Tensor]:
        """Reads the tokens that all the sequences begin with, such as a group's prompt, once."""
        shortest = min(map(len, inputs))
        is_common = np.all([one[:shortest] == inputs[0][:shortest] for one in inputs], axis=0)
        shared = int(is_common.cumprod().sum())
        parts = [inputs[0][:shared], *(one[shared:] for one in inputs)]
        flat = np.concatenate(parts)
        prefix, *own = np.split(np.arange(len(flat)), np.cumsum([*map(len, parts[:-1])]))
        paths = [np.append(prefix, indices) for indices in own]
        batch = AttentionMetadata.of(paths, self._device)
        hidden = hidden_states(self._model, self._known(flat), batch.positions, batch)
        return (hidden[path] for path in paths)

    def _padded(self, inputs: list[Ids]) -> Iterable[Tensor]:
        with_head = not self._path.chunks_logits
        return padded.forward(self._model, [*map(self._known, inputs)], with_head)

    def _of_targets(self, row: Tensor, targets: Targets, temperature: float) -> Tensor:
        """`row` has the hidden states of a sequence, or its logits if the head cannot run apart."""
        head = functools.partial(logits_of, self._model) if self._path.chunks_logits else None
        size, parts = max(1, _CHUNK_LOGITS // self._spec.vocab_size), []
        for start in range(0, len(targets.positions), size):
            positions = targets.positions[start : start + size]
            before = row[torch.as_tensor(positions - 1, device=self._device)]
            logits = (head(before) if head else before).float() / temperature
            if kept := targets.kept[start : start + size]:
                rows = torch.as_tensor(np.repeat(np.arange(len(kept)), [*map(len, kept)]))
                is_dropped = torch.ones_like(logits, dtype=torch.bool)
                is_dropped[rows.to(self._device), self._known(np.concatenate(kept))] = False
                logits = logits.masked_fill(is_dropped, -torch.inf)
            labels = self._known(targets.tokens[positions])
            parts.append(logits.log_softmax(-1).gather(1, labels[:, None])[:, 0])
        return torch.cat(parts)

    def _known(self, ids: np.ndarray) -> Tensor:
        """Models pad one vocabulary to different sizes, so the last id stands for any past it."""
        return (
            torch.as_tensor(ids.astype(np.int64))
            .clamp(max=self._spec.vocab_size - 1)
            .to(self._device)
        )
