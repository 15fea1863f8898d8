"""Places a run's processes on GPUs and starts them, on one machine or under Slurm."""
