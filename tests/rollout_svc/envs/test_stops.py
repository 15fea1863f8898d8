import hypothesis
import pytest
import tokenizers
import transformers
from hypothesis import strategies as st

from rollout_svc.envs.stops import StopFinder
from tests.support.scripted import byte_tokenizer


def spaced_tokenizer():
    """Drops a text's first space, as SentencePiece does."""
    pieces = ["▁", "▁a", "a", "b", "▁▁", "ab▁", "é", "</", "a>"]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, []))
    core.decoder = tokenizers.decoders.Metaspace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core), range(len(pieces))


def bytes_and_words():
    tokenizer = byte_tokenizer(words=["</", "a>b"])
    return tokenizer, sorted(set(tokenizer.encode("ab é世</a>b<end>")))


@pytest.mark.parametrize("make", [bytes_and_words, spaced_tokenizer])
def test_it_finds_the_first_token_at_which_the_whole_text_holds_a_stop(make):
    tokenizer, ids = make()
    stops = st.sampled_from(["</a>", "b ", " a", "é", "a世", "世", "<end>", "bb"])

    @hypothesis.settings(max_examples=150)
    @hypothesis.given(st.lists(st.sampled_from(ids), max_size=30), st.sets(stops, min_size=1))
    @hypothesis.example(tokenizer.encode("b世世"), {"世"})
    def check(tokens, wanted):
        texts = (tokenizer.decode(tokens[:end]) for end in range(len(tokens) + 1))
        ends = (end for end, text in enumerate(texts) if any(stop in text for stop in wanted))
        assert StopFinder(tokenizer, tuple(wanted))(tokens, 0) == next(ends, 0)

    check()
