"""Writes sbatch scripts."""
