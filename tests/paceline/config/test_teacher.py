import pytest

from paceline.config import load_config
from paceline.errors import PacelineError

RUN, URL = {"model": {"name": "m"}, "data": {"train": "a.jsonl"}}, "http://127.0.0.1:1/v1"


@pytest.mark.parametrize("teacher", [URL, {"name": URL}, {"url": URL}])
def test_a_url_is_taken_wherever_it_is_written(teacher):
    found = load_config(RUN | {"teacher": teacher}).teacher
    assert (found.name, found.url) == (None, URL)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"teacher": "http://me:hunter2@127.0.0.1/v1"}, "no password"),
        ({"teacher": URL, "sampling": {"temperature": 0.7}}, "at temperature 1"),
        ({"teacher": {"weight": 2}, "reward": "math"}, "needs a name or a url"),
        ({"teacher": "t", "algorithm": {"dynamic_sampling": True}}, "needs a reward"),
    ],
)
def test_what_cannot_apply_is_refused(settings, cause):
    with pytest.raises(PacelineError, match=cause) as error:
        load_config(RUN | settings)
    assert "hunter2" not in str(error.value)
