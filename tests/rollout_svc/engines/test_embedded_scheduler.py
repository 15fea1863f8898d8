"""The embedded engine's scheduler, against a cache that holds tokens in place of keys."""

import hypothesis
import hypothesis.strategies as st

from rollout_svc.engines.base import Request
from rollout_svc.engines.embedded.pages import PageAllocator
from rollout_svc.engines.embedded.scheduler import Scheduler
from rollout_svc.engines.sampling_params import SamplingParams

PAGE, LONGEST = 4, 24
REQUESTS = st.tuples(
    st.lists(st.integers(0, 1), min_size=1, max_size=12), st.integers(1, 5), st.integers(1, 12)
)
EVENTS = st.lists(st.one_of(REQUESTS, st.sampled_from(["step", "refit", "cancel"])), max_size=40)


class Simulation:
    def __init__(self, spare_pages, max_running, budget):
        self.pages = PageAllocator(LONGEST // PAGE + 1 + spare_pages, PAGE)
        self.scheduler, self.budget = Scheduler(self.pages, max_running), budget
        self.cache, self.version = {}, 0

    def slot(self, sequence, position):
        return sequence.pages[position // PAGE], position % PAGE

    def step(self):
        for chunk in self.scheduler.schedule_prefill(self.budget):
            first = chunk.sequences[0]
            for position in range(chunk.start, chunk.stop):
                self.cache[self.slot(first, position)] = chunk.tokens[: position + 1], self.version
            for other in chunk.sequences[1:] if chunk.is_last else ():
                for position in range(chunk.stop - chunk.stop % PAGE, chunk.stop):
                    self.cache[self.slot(other, position)] = self.cache[self.slot(first, position)]
        while not self.scheduler.reserve(1):
            self.scheduler.preempt()
        for sequence in self.scheduler.schedule_decode(1):
            tokens, sample = sequence.tokens, sequence.sample
            self.cache[self.slot(sequence, len(tokens) - 1)] = tokens, self.version
            seen = [self.cache[self.slot(sequence, position)] for position in range(len(tokens))]
            assert [prefix for prefix, _ in seen] == [tokens[: n + 1] for n in range(len(tokens))]
            assert sample.tokens or {version for _, version in seen} == {self.version}
            if len(sample.tokens) + 1 == sample.request.params.max_tokens:
                self.scheduler.finish(sequence, [sample.seed % 2])
            sample.tokens.append(sample.seed % 2)


@hypothesis.settings(max_examples=300)
@hypothesis.given(EVENTS, st.integers(0, 8), st.integers(1, 6), st.integers(1, 16))
def test_every_sample_sees_its_own_tokens_and_ends_and_no_page_leaks(events, spare, slots, budget):
    simulation, requests = Simulation(spare, slots, budget), []
    for event in events:
        if event == "step":
            simulation.step()
        elif event == "refit":
            simulation.version += 1
            simulation.scheduler.forget_prefixes()
        elif event == "cancel":
            if requests:
                simulation.scheduler.cancel(requests.pop(0).samples)
        else:
            prompt, samples, length = event
            requests.append(Request(prompt, list(range(samples)), SamplingParams(length)))
            simulation.scheduler.add(requests[-1])
    for _ in range(len(requests) * 5 * 2 * LONGEST):
        simulation.step()
    assert all(len(s.tokens) == r.params.max_tokens for r in requests for s in r.samples)
    assert simulation.pages.num_free == simulation.pages.num_pages - 1
