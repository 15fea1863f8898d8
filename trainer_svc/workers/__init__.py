"""Drives the learners of all ranks as one."""
