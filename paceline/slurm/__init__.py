"""Jobs for Slurm: `layout` decides what runs where, and `scripts` writes that down."""
