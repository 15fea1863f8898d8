"""An OpenEnv environment: find a number from 1 to 5. Nothing here knows of Paceline."""

import random
import re

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    text: str


class Hint(Observation):
    text: str


class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, **_):
        self.secret = random.Random(seed).randint(1, 5)
        return Hint(text="Guess my number, from 1 to 5.")

    def step(self, action, **_):
        if not (digit := re.search(r"\d", action.text)):
            return Hint(text="That is no number.", reward=-0.2)
        if int(digit[0]) == self.secret:
            return Hint(text="Right.", reward=1.0, done=True)
        return Hint(text="Higher." if int(digit[0]) < self.secret else "Lower.", reward=-0.1)

    @property
    def state(self):
        return State()


if __name__ == "__main__":
    app = create_fastapi_app(Game, Guess, Hint, max_concurrent_envs=64)
    uvicorn.run(app, host="127.0.0.1", port=8001, log_level="warning")
