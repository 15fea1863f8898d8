"""A reward process: a pickle in, a JSON line out. The reward runs on its main thread."""

import json
import os
import pickle
import signal
import traceback
from typing import Any

from paceline.config import Config
from paceline.errors import describe
from paceline.preflight import load_judge
from paceline.processes import die_with_parent
from paceline.rewards.agent import Agent
from paceline.rewards.function import Sampled


def main() -> None:
    """The first question is the config. It may hold secrets, so it is not on the command line."""
    die_with_parent()
    # Slurm signals every process, and a draining replica still needs its scores. Unlike SIG_IGN,
    # a handler is not inherited by the programs that a reward starts.
    signal.signal(signal.SIGTERM, lambda *_: None)
    # The pipes move aside, so that a reward may print, or read its input, without harm.
    questions, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def reply(**message: Any) -> None:
        print(json.dumps(message), file=replies, flush=True)

    try:
        reward = load_judge(Config.model_validate(pickle.load(questions)))
    except Exception as error:
        reply(error=describe(error))
        return
    reply(sha256=reward.sha256)
    while questions.peek():
        question = pickle.load(questions)
        try:
            if isinstance(reward, Agent):
                reply(result=[vars(ending) for ending in reward(**question)])
            else:
                reply(result=reward(Sampled(**question)))
        except Exception:
            reply(error=traceback.format_exc()[-8000:])


if __name__ == "__main__":
    main()
