"""Advances the recurrence of `paceline.kernels.scan` by one token for each sequence, in place."""

from torch import Tensor

from paceline.kernels.scan import ScanInputs


def scan_step(inputs: ScanInputs, states: Tensor, slots: Tensor) -> Tensor:
    """Updates the rows `slots` of `states`, which is [slots, heads, key size, value size]."""
    if not states.is_cuda:
        return in_torch(inputs, states, slots)
    from paceline.kernels.scan_step_triton import step  # A CPU may have no Triton.

    return step(inputs, states, slots)


def in_torch(inputs: ScanInputs, states: Tensor, slots: Tensor) -> Tensor:
    q, k, v = (t.float()[:, :, None] for t in inputs[:3])
    state = states.index_select(0, slots).mul_(inputs.log_decay.exp()[..., None, None])
    if inputs.beta is not None:
        v = (v - k @ state) * inputs.beta[..., None, None]
    states.index_copy_(0, slots, state.addcmul_(k.mT, v))
    return (q @ state)[:, :, 0].to(inputs.v.dtype)
