"""The ways in which the user's code fails to score a group."""

from paceline.errors import PacelineError


class RewardError(PacelineError):
    """The reward raised, crashed or ran out of time on one group."""


class FatalRewardError(RewardError):
    """The run's settings make the reward fail, so it would fail on every group."""
