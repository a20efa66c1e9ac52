"""Data sparsifiers against torch.ao's."""

import json
import random
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.ao.pruning._experimental.data_sparsifier import DataNormSparsifier
from torch.ao.pruning._experimental.data_sparsifier.quantization_utils import (
    post_training_sparse_quantize,
)

BLOCKS = [(1, 1), (1, 4), (4, 1), (2, 2), (2, 3), (3, 5), (1, 16), (8, 8)]


@pytest.fixture
def ours(bin_dir, tmp_path):
    def run(cases):
        tensors = {str(i): data for i, (data, _) in enumerate(cases)}
        configs = {str(i): json.dumps(config) for i, (_, config) in enumerate(cases)}
        save_file(tensors, tmp_path / "in", configs)
        subprocess.run([bin_dir / "sparsify", tmp_path / "in", tmp_path / "out"], check=True)
        results = load_file(tmp_path / "out")
        return [results[name] for name in tensors]

    return run


def is_tie_free(data, config):
    scores = data.abs() if config["norm"] == "L1" else data * data
    block = config["sparse_block_shape"]
    means = torch.nn.functional.avg_pool2d(scores[None], block, ceil_mode=True)
    return all(len(values.unique()) == values.numel() for values in (scores, means))


def test_masks_equal_torch_aos(ours):
    choose = random.Random(0)
    torch.manual_seed(0)
    cases = []
    while len(cases) < 600:
        block = choose.choice(BLOCKS)
        area = block[0] * block[1]
        config = {
            "sparsity_level": choose.choice([0, 0.1, 0.25, 0.5, 0.9, 1, 2, choose.random()]),
            "sparse_block_shape": block,
            "zeros_per_block": choose.choice([area, choose.randint(0, area)]),
            "norm": choose.choice(["L1", "L2"]),
        }
        data = torch.randn(choose.randint(1, 24), choose.randint(2, 40))
        if is_tie_free(data, config):
            cases.append((data, config))
    for (data, config), mask in zip(cases, ours(cases), strict=True):
        sparsifier = DataNormSparsifier([("data", data)], **config)
        sparsifier.step()
        assert torch.equal(mask, sparsifier.get_mask("data").bool()), (data.shape, config)


@pytest.mark.filterwarnings("ignore:.*(deprecated|quantiz)")
@pytest.mark.parametrize("order", ["sparsify_first", "quantize_first"])
def test_kept_table_entries_equal_torch_aos_and_the_others_are_zero(ours, order):
    torch.manual_seed(0)
    data = torch.randn(200, 32)
    config = {"sparsity_level": 0.8, "sparse_block_shape": (1, 1)}
    (table,) = ours([(data, config | {"table": order})])

    model = torch.nn.Sequential(torch.nn.Embedding.from_pretrained(data.clone()))
    post_training_sparse_quantize(model, DataNormSparsifier, order == "sparsify_first", **config)
    theirs = model[0].weight().dequantize()
    kept = table != 0
    assert (~kept).sum() == 0.8 * data.numel()
    torch.testing.assert_close(table[kept], theirs[kept], rtol=0, atol=1e-5)
    assert theirs[~kept].abs().max() < 0.02
