"""What `paceline slurm` asks the cluster for."""

from paceline.config.base import Section


class Slurm(Section):
    pass
