"""Made-up records of a run, and readers for real ones."""

from html.parser import HTMLParser

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from paceline.run_folder import RunFolder


def decoded(lasting):
    """What an engine would time, if it ran these groups together and they needed no scoring."""
    for place, ((took, tokens), (since, had)) in enumerate(
        zip(lasting, [(0, 0), *lasting], strict=False)
    ):
        yield [tokens - had, (tokens - had) * (len(lasting) - place), took - since]


def steps(count, lasting, *, first=1, replicas=1, origin=0, decoding=None):
    """Each takes 20 s, the last 2 to learn. `lasting` has each group's seconds and tokens."""
    groups = list(zip(lasting, decoding or decoded(lasting), strict=True))
    for step in range(first, first + count):
        at = 20 * step
        group = {"replica": "a", "capacity": 16, "prompt_id": 0, "held_out": False, "began": at}
        group |= {"prompt_tokens": 1, "flat": False}
        yield {
            "step": step,
            "origin": origin,
            "replicas": replicas,
            "trainer": [["wait", at, at + 18], ["learn", at + 18, at + 20]],
            "gathered": at + 19.5,
            "groups": [
                group | {"ended": at + took, "lengths": [n], "decoding": work}
                for (took, n), work in groups
            ],
        }


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def scalars(root):
    """Returns what TensorBoard's reader shows, after its checksums and purges."""
    reader = EventAccumulator(str(RunFolder(root).tensorboard)).Reload()
    tags = reader.Tags()["scalars"]
    return [(point.step, tag, point.value) for tag in tags for point in reader.Scalars(tag)]
