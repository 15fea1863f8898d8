"""Model folders that have been trained or quantised."""

import itertools

import torch

from paceline.models import hf
from paceline.models.saving import save_model
from tests.support.models import DEVICE, configure, rewrite_config, rewrite_tensors, tensors_in

BLOCK = 64  # The MLP is 96 wide, so its last block is partial.
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
FP4_VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]


@torch.no_grad()
def train_and_save(initial, out, **model):
    """Moves every weight, saves the model into `out`, and returns it."""
    spec = configure(initial, model=model)[1]
    trained = hf.load_model(spec, torch.device("cpu"))
    torch.manual_seed(1)
    for parameter in trained.parameters():
        parameter += 0.02 * torch.randn_like(parameter)
    out.mkdir()
    save_model(out, spec, ((name, t.to(DEVICE)) for name, t in hf.named_weights(trained)))
    trained.set_attn_implementation("eager")
    return trained


def declare(folder, settings, part=None):
    rewrite_config(folder, lambda c: c.get(part, c).update(quantization_config=settings))


def to_fp8(folder):
    """Quantises the projections by blocks. Returns the tensors that the files then stand for."""
    meant = tensors_in(folder)

    def quantize(tensors):
        for name in [n for n in tensors if n.endswith("proj.weight") and tensors[n].ndim == 2]:
            rows, columns = (meant[name].split(BLOCK, axis) for axis in (0, 1))
            scales = torch.zeros(len(rows), len(columns))
            tensors[name] = tensors[name].to(torch.float8_e4m3fn)
            for row, column in itertools.product(range(len(rows)), range(len(columns))):
                at = tuple(slice(i * BLOCK, (i + 1) * BLOCK) for i in (row, column))
                scales[row, column] = meant[name][at].abs().max() / 448
                tensors[name][at] = (meant[name][at] / scales[row, column]).to(torch.float8_e4m3fn)
                meant[name][at] = tensors[name][at].float() * scales[row, column]
            tensors[f"{name}_scale_inv"] = scales

    rewrite_tensors(folder, quantize)
    return meant


def to_mxfp4(folder):
    """Replaces the experts by random 4-bit ones. Returns what the files then stand for."""
    meant = tensors_in(folder)

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
            exponents = torch.randint(118, 123, codes.shape[:-1])
            tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
            tensors[f"{name}_scales"] = exponents.byte()
            values = torch.tensor(FP4_VALUES)[codes] * 2.0 ** (exponents[..., None] - 127)
            meant[name] = values.flatten(2).mT

    rewrite_tensors(folder, quantize)
    return meant
