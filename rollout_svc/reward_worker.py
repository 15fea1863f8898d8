"""A reward process: one JSON line in, one out. The reward runs on its main thread."""

import json
import os
import traceback
from typing import Any

from paceline.config import schema
from paceline.errors import describe
from paceline.processes import die_with_parent
from paceline.rewards.function import Sampled
from paceline.rewards.weighted import WeightedReward


def main() -> None:
    """The first line lists the rewards. Their arguments may be secret, so not the command line."""
    die_with_parent()
    # The pipes move aside, so that a reward may print, or read its input, without harm.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def reply(**message: Any) -> None:
        print(json.dumps(message), file=replies, flush=True)

    try:
        reward = WeightedReward([schema.Reward(**one) for one in json.loads(next(requests))])
    except Exception as error:
        reply(error=describe(error))
        return
    reply(sha256=reward.sha256)
    for line in requests:
        try:
            reply(scores=reward(Sampled(**json.loads(line))))
        except Exception:
            reply(error=traceback.format_exc()[-8000:])


if __name__ == "__main__":
    main()
