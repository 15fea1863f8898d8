"""Where a run's metrics go, besides its folder."""

from paceline.config.base import Section


class Insight(Section):
    pass
