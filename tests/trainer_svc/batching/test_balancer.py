import numpy as np
import pytest

from paceline.models.dims import ModelDims
from tests.support.groups import completion, group
from trainer_svc.batching.balancer import Balancer, pair_cost, spread
from trainer_svc.batching.packing import Packer

QWEN = {"num_hidden_layers": 28, "hidden_size": 1536, "intermediate_size": 8960}
QWEN |= {"num_attention_heads": 12, "num_key_value_heads": 2, "vocab_size": 151_936}
PAIR_COST = pair_cost(ModelDims.of(QWEN | {"tie_word_embeddings": True}))


def packed(budget, lengths_by_group):
    """Each completion's advantage is its reward, and no two are equal."""
    packer, found, rewards = Packer(budget), [], iter(range(10**6))
    for lengths in lengths_by_group:
        one = group([1] * 200, [completion([5] * n, next(rewards)) for n in lengths])
        found += packer.add(one.prompt, [(c, c.reward) for c in one.completions])
    return [*found, *packer.flush()]


def advantages(micro_batches):
    assert all(one.advantages == [c.reward for c in one.completions] for one in micro_batches)
    return sorted(advantage for one in micro_batches for advantage in one.advantages)


def test_of_equal_tokens_one_long_sequence_costs_more_than_many_short_ones():
    (long,), (short,) = packed(40_000, [[32_000]]), packed(40_000, [[1000] * 32])
    assert long.pairs() == pytest.approx(sum(range(long.size)), rel=1e-3)
    assert short.pairs() == pytest.approx(32 * sum(range(200, 1200)), rel=1e-2)
    balancer = Balancer(2, PAIR_COST)
    assert balancer.cost(long) / balancer.cost(short) == pytest.approx(1.82, abs=0.02)
    assert balancer.add([long, short]) == []
    assert [one.size for one in balancer.add([long])] == [long.size] * 2


@pytest.mark.parametrize(
    ("ranks", "before", "after"), [(1, 1, 1), (4, 0.66, 0.87), (16, 0.39, 0.65)]
)
def test_ranks_wait_less_for_each_other_and_every_completion_is_kept(ranks, before, after):
    rng, balancer = np.random.default_rng(0), Balancer(ranks, PAIR_COST)
    lengths = 2000 * rng.lognormal(0, 0.6, (48, 1)) * rng.lognormal(0, 0.6, (48, 8))
    arriving = packed(8192, lengths.astype(int).clip(1, 32_768))

    def busy(order):
        costs = [balancer.cost(one) for one in order]
        rounds = (max(costs[n : n + ranks]) for n in range(0, len(costs), ranks))
        return round(sum(map(balancer.cost, arriving)) / ranks / sum(rounds), 6)

    early = balancer.add(arriving)
    balanced = early + balancer.flush()
    assert len(early) % ranks == 0 and len(early) > len(arriving) / 2
    assert advantages(balanced) == advantages(arriving)
    assert all(one.size <= 8192 or len(one.completions) == 1 for one in balanced)
    assert busy(arriving) <= before and busy(balanced) >= after


def test_a_short_last_round_is_spread_over_all_ranks():
    balancer = Balancer(4, PAIR_COST)
    assert balancer.add(packed(8192, [[101] * 4] * 4)) == []
    assert [one.size for one in balancer.flush()] == [600] * 4


def test_a_prompt_that_comes_twice_keeps_each_advantage_with_its_completion():
    first, second, third, large = packed(250, [[40, 40], [40], [900]])
    joined, _ = spread([first, third, second, large], 2)
    assert joined.advantages == [one.reward for one in joined.completions] == [0, 1, 2]
