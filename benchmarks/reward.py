"""Apart from `workload`, so that a reward process need not import torch."""


def parity(completion_ids, **columns):
    """Arbitrary, but it varies inside a group, so that no group could be skipped."""
    return [float(ids[0] % 2) for ids in completion_ids]
