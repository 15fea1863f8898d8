"""Lists the kinds of environment."""

from paceline.config import Config
from paceline.envs.agent import AgentEnvironment
from paceline.envs.base import Environment
from paceline.envs.single_turn import SingleTurnEnvironment

ENVIRONMENTS: list[type[Environment]] = [AgentEnvironment, SingleTurnEnvironment]


def environment_of(config: Config) -> Environment:
    """Returns the environment whose code the config names. A teacher alone needs no code."""
    named = (env for env in (kind(config) for kind in ENVIRONMENTS) if env.name)
    return next(named, None) or SingleTurnEnvironment(config)
