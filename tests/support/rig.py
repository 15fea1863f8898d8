"""An engine behind a real `EngineRunner`, and Transformers as its reference."""

import concurrent.futures
import functools

import torch

from paceline.models.hf import named_weights
from paceline.models.lora.targets import adapter_layout
from paceline.types import Version
from rollout_svc.engines.base import EngineConfig, Request
from rollout_svc.engines.runner import EngineRunner
from rollout_svc.engines.sampling_params import SamplingParams
from tests.support.models import DEVICE, EOS, configure, plain_logprobs, random_model
from tests.support.project import wait_until

PROMPT = [1, *range(10, 45), EOS, *range(45, 10, -1)]  # Over two of vLLM's blocks, with a pad id.


def at_an_even_token(tokens, start):
    """Stands in for a stop string, from the third token on."""
    return next((n + 1 for n in range(max(start, 2), len(tokens)) if tokens[n] % 2 == 0), 0)


def used_kv_pages(engine):
    pages = engine.scheduler.pages
    return pages.num_pages - 1 - pages.num_free


class Rig:
    def __init__(
        self,
        folder,
        kind,
        engine,
        reports_experts=False,
        make=random_model,
        bf16=False,
        images=None,
        lora=None,
        deterministic=False,
        **rollout,
    ):
        # vLLM's GPU kernels take no fp32, nor does its FP8.
        needs_bf16 = (DEVICE.type == "cuda" and engine == "vllm") or "quantization" in rollout
        self.is_exact = not (bf16 or needs_bf16)
        model = {"dtype": "float32" if self.is_exact else "bfloat16", "images": images}
        config, self.spec = configure(
            folder,
            model=model,
            rollout={"engine": engine, "max_running": 16} | rollout,
            lora=lora or {},
        )
        self.layout = adapter_layout(self.spec, config.lora)
        options = {"adapters": self.layout, "deterministic": deterministic}
        self.runner = EngineRunner(
            EngineConfig(config.rollout, self.spec, DEVICE, True, reports_experts, **options)
        )
        self.engine, self.version = self.runner.started.result(400), -1
        # Made once: vLLM's steps draw from torch's generator, so a second copy could differ.
        self.model = functools.cache(lambda seed: make(kind, seed).to(self.spec.dtype).float())

    def weights(self, seed):
        tensors = named_weights(self.model(seed))
        return [(name, t.detach().to(DEVICE, self.spec.dtype)) for name, t in tensors]

    def swap(self, seed):
        self.version += 1
        self.runner.swap(self.weights(seed), Version("run", self.version))
        return self.version

    def submit(
        self,
        prompt=PROMPT,
        seeds=(1, 2, 3),
        length=12,
        temperature=0.7,
        stop=(),
        returns_top_k_ids=False,
        images=(),
        find_stop=None,
        **top,
    ):
        params = SamplingParams(length, temperature, **top)
        request = Request(prompt, list(seeds), params, frozenset(stop), returns_top_k_ids, images)
        return request, self.runner.submit(
            request, Version("run", self.version), find_stop=find_stop
        )

    def sample(self, *args, **options):
        return self.submit(*args, **options)[1].result(200)

    def pause(self, request, tokens):
        """Holds the engine's thread once `request` has that many tokens. Returns its release."""
        held, released, step = (
            concurrent.futures.Future(),
            concurrent.futures.Future(),
            self.engine.step,
        )

        def gated():
            if len(request.samples[0].tokens) >= tokens and not held.done():
                held.set_result(None)
                released.result(60)
            return step()

        self.engine.step = gated
        held.result(200)
        del self.engine.step
        return lambda: released.set_result(None)

    def swap_in_flight(self, request, seed):
        release = self.pause(request, 3)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            swapping = pool.submit(self.swap, seed)
            wait_until(lambda: not self.runner._commands.empty(), "the swap to be queued")
            release()
            return swapping.result(200)

    @torch.no_grad()
    def gaps(self, sample, seed):
        request = sample.request
        expected = plain_logprobs(
            self.model(seed), request.prompt, sample.tokens, request.params.temperature
        )
        return (expected - torch.tensor(sample.logprobs)).abs()

    def agrees(self, gaps):
        return gaps.max() < (2e-4 if self.is_exact else 0.15)
