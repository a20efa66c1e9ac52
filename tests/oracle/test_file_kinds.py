"""The other kinds of file that go by the name of .pt: each is read, or named."""

import pytest
import torch
from model_files import Tied
from safetensors.torch import load_file, save_file
from torch import nn

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(deprecated|nested|Tracer|not supported in)"),
    pytest.mark.usefixtures("seeded_without_gradients"),
]


def test_other_files_are_named(cli, tmp_path):
    path, model = tmp_path / "m.pt", nn.Linear(64, 64)

    def refusal():
        return cli.error("smash", path, "-o", tmp_path / "out")

    torch.save(model, path)
    assert "torch.nn.modules.linear.Linear" in refusal() and "torch.export" in refusal()
    torch.save({"epoch": 3, "model": model.state_dict()}, path)
    assert '"epoch" is not a tensor' in refusal()
    torch.save(model.state_dict(), path, _use_new_zipfile_serialization=False)
    assert "before PyTorch 1.6" in refusal()
    torch.export.save(torch.export.export(model, (torch.ones(1, 64),)), tmp_path / "m.pt2")
    (tmp_path / "m.pt2").replace(path)
    assert "is a .pt2 program" in cli.error("generate", path, "--prompt", "a")
    torch.jit.script(nn.ReLU()).save(path)
    assert "nothing to compress" in refusal()
    assert "needs --data" in cli.error("eval", path)
    path.write_bytes(path.read_bytes()[:-50])
    assert "truncated" in refusal()
    path.write_bytes(b"")
    assert "is empty" in refusal()
    assert not (tmp_path / "out").exists()


def test_safetensors_are_read_under_any_name(cli, tmp_path):
    save_file(nn.Linear(64, 64).state_dict(), tmp_path / "m.pt")
    assert cli.json("smash", tmp_path / "m.pt", "-o", tmp_path / "out")["format"] == "q8_0"


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_state_dict_is_a_checkpoint(cli, tmp_path, protocol):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), Tied().bfloat16())
    state = model.to(memory_format=torch.channels_last).state_dict(keep_vars=protocol == 4)
    torch.save(state, tmp_path / "in.pt", pickle_protocol=protocol)
    arguments = ["-a", "magnitude:sparsity=0"]
    report = cli.json("smash", tmp_path / "in.pt", "-o", tmp_path / "out", *arguments)
    cli.json("export", tmp_path / "out", "-o", tmp_path / "float", "--to", "float")
    assert [weight["tied"] for weight in report["weights"] if weight["tied"]] == [["2.head.weight"]]
    del state["2.head.weight"]
    exported = load_file(tmp_path / "float")
    torch.testing.assert_close(exported, dict(state), rtol=0, atol=0, check_dtype=False)
