"""Decides which sequences prefill, decode or are pre-empted. It holds no tensor."""

from collections import deque
from dataclasses import dataclass, field

from rollout_svc.engines.base import Request, Sample
from rollout_svc.engines.embedded.pages import PageAllocator


@dataclass(eq=False)
class Sequence:
    """A sample's stay in the engine, from its admission until it finishes or is pre-empted."""

    sample: Sample
    slot: int
    """Its row in the state that the device keeps."""
    pages: list[int]
    num_computed: int
    """The tokens whose keys are cached, or will be once the steps in flight have run."""
    is_cacheable: bool
    """Whether its keys depend on its tokens and the present weights alone."""
    prompt_experts: bytes = b""
    """The experts of its prefill, until they are reported with its first token."""

    @property
    def tokens(self) -> list[int]:
        return self.sample.request.prompt + self.sample.tokens

    @property
    def max_computed(self) -> int:
        """The count at which it ends at the latest, as its last token is never an input."""
        request = self.sample.request
        assert request.params.max_tokens
        return len(request.prompt) + request.params.max_tokens - 1


@dataclass(frozen=True)
class Chunk:
    """A part of the tokens that sequences have in common, to be prefilled once for them all."""

    sequences: list[Sequence]
    tokens: list[int]
    """All their tokens but the last, which is the input of their first decode step."""
    start: int
    stop: int

    @property
    def request(self) -> Request:
        return self.sequences[0].sample.request

    @property
    def is_last(self) -> bool:
        return self.stop == len(self.tokens)


@dataclass
class Scheduler:
    """Admits samples in order, and pre-empts the youngest when the KV cache is full."""

    pages: PageAllocator
    max_running: int
    caches_prefixes: bool = True
    running: dict[Sample, Sequence] = field(default_factory=dict)
    """The sequences that decode, oldest first."""
    new_pages: dict[tuple[int, int], int] = field(default_factory=dict)
    """The page at each slot and index of the block tables, until the device has been told."""

    def __post_init__(self) -> None:
        self._waiting: deque[list[Sample]] = deque()  # The samples of an item have equal tokens.
        self._prefilling: list[Sequence] = []
        self._free_slots = list(reversed(range(self.max_running)))

    def add(self, request: Request) -> None:
        self._waiting.append(list(request.samples))

    def cancel(self, samples: list[Sample]) -> None:
        dropped = set(samples)
        if any(sequence.sample in dropped for sequence in self._prefilling):
            self._preempt_prefill()
        if any(sample not in self.running for sample in samples):
            left = ([s for s in item if s not in dropped] for item in self._waiting)
            self._waiting = deque(filter(None, left))
        for sample in samples:
            if sample in self.running:
                self._release(self.running.pop(sample))

    def finish(self, sequence: Sequence, new_tokens: list[int]) -> None:
        """Releases a sequence. A lone sample's pages stay cached, as a next turn may extend it."""
        if sequence.is_cacheable and len(sequence.sample.request.samples) == 1:
            self.pages.cache_prefix((sequence.tokens + new_tokens)[:-1], sequence.pages)
        self._release(self.running.pop(sequence.sample))

    def forget_prefixes(self) -> None:
        """Makes sure that no sample begins with keys from before a refit."""
        self._preempt_prefill()
        for sample in [sample for sample in reversed(self.running) if not sample.tokens]:
            self._requeue(sample)
        self.pages.forget_prefixes()
        for sequence in self.running.values():
            sequence.is_cacheable = False

    def schedule_prefill(self, budget: int) -> list[Chunk]:
        """Returns chunks of about `budget` tokens. After its last chunk, a sequence is running."""
        chunks = []
        while budget > 0 and (self._prefilling or self._admit()):
            sequences, first = self._prefilling, self._prefilling[0]
            tokens, start = first.tokens[:-1], first.num_computed
            # The vision tower takes an image whole, so such a prompt is never cut.
            stop = len(tokens) if first.sample.request.images else min(len(tokens), start + budget)
            chunks.append(Chunk(sequences, tokens, start, stop))
            budget -= stop - start
            for sequence in sequences:
                sequence.num_computed = stop
            if first.is_cacheable:
                self.pages.cache_prefix(tokens[:stop], first.pages)
            if stop == len(tokens):
                self.running |= {sequence.sample: sequence for sequence in sequences}
                self._prefilling = []
        return chunks

    def reserve(self, num_steps: int) -> bool:
        """Gives each running sequence the pages for more steps. Returns False if they run out."""
        for sequence in self.running.values():
            needed = min(sequence.num_computed + num_steps, sequence.max_computed)
            while len(sequence.pages) * self.pages.page_size < needed:
                if not self.pages.num_free:
                    return False
                self.new_pages[sequence.slot, len(sequence.pages)] = page = self.pages.allocate()
                sequence.pages.append(page)
        return True

    def schedule_decode(self, num_steps: int) -> list[Sequence]:
        """Returns the sequences that may need more steps, and counts those steps as computed."""
        sequences = [s for s in self.running.values() if s.num_computed < s.max_computed]
        for sequence in sequences:
            sequence.num_computed += num_steps
        return sequences

    def preempt(self) -> None:
        """Queues the youngest sequence again, to be recomputed. No step may be in flight."""
        if self._prefilling:
            self._preempt_prefill()
        else:
            self._requeue(next(reversed(self.running)))

    def _admit(self) -> bool:
        """Gives slots and pages to the next samples: to all, or to as many as fit if none runs."""
        if not self._waiting or (self.running and len(self._waiting[0]) > len(self._free_slots)):
            return False
        samples, pages = self._waiting[0], self.pages
        request = samples[0].request
        tokens = (request.prompt + samples[0].tokens)[:-1]
        num_shared = len(tokens) // pages.page_size
        # A spare page for each running sequence keeps a newcomer from being pre-empted at once.
        room = min(len(self._free_slots), pages.num_free - num_shared - len(self.running))
        if room < (len(samples) if self.running else 1):
            return False
        samples, rest = samples[:room], samples[room:]
        self._waiting.popleft()
        if rest:
            self._waiting.appendleft(rest)

        is_cacheable = self.caches_prefixes and not request.images
        found = pages.find_prefix(tokens) if is_cacheable else []
        shared = pages.share(found) + [pages.allocate() for _ in range(num_shared - len(found))]
        for sample in samples:
            slot, own = self._free_slots.pop(), [*pages.share(shared), pages.allocate()]
            self.new_pages |= {(slot, index): page for index, page in enumerate(own)}
            num_computed = len(found) * pages.page_size
            self._prefilling.append(Sequence(sample, slot, own, num_computed, is_cacheable))
        pages.release(shared)
        return True

    def _requeue(self, sample: Sample) -> None:
        self._release(self.running.pop(sample))
        self._waiting.appendleft([sample])

    def _preempt_prefill(self) -> None:
        if self._prefilling:
            self._waiting.appendleft([sequence.sample for sequence in self._prefilling])
        while self._prefilling:
            self._release(self._prefilling.pop())

    def _release(self, sequence: Sequence) -> None:
        self.pages.release(sequence.pages)
        self._free_slots.append(sequence.slot)
