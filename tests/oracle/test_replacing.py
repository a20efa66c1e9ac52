"""No command loses a file, or takes one for what it is not."""

import json
import signal

import pytest
import torch
from safetensors.torch import save_file


@pytest.fixture
def files(cli, tmp_path):
    save_file({"fc.weight": torch.randn(64, 64)}, tmp_path / "model")
    save_file({"fc.weight": torch.randn(64, 64)}, tmp_path / "unrelated")
    save_file({"input": torch.randn(4, 64)}, tmp_path / "data")
    torch.jit.script(torch.nn.Linear(64, 64).eval()).save(tmp_path / "script")
    cli.json("smash", tmp_path / "model", "-o", tmp_path / "small")
    return tmp_path


COMMANDS = {
    "smash": lambda files: ["smash", files / "model"],
    "smash TorchScript": lambda files: ["smash", files / "script"],
    "export": lambda files: ["export", files / "small", "--to", "float"],
    "collect": lambda files: ["collect", files / "script", "--data", files / "data"],
}


@pytest.mark.parametrize("command", COMMANDS)
def test_only_an_earlier_output_is_replaced(cli, files, command):
    words, output = COMMANDS[command](files), files / "unrelated"
    before = output.read_bytes()
    assert "--force" in cli.error(*words, "-o", output)
    assert output.read_bytes() == before
    cli.json(*words, "-o", output, "--force")
    cli.json(*words, "-o", output)
    output.chmod(0o444)
    assert "read-only" in cli.error(*words, "-o", output)


@pytest.mark.parametrize("suffix", ["json", "csv", "html"])
def test_only_an_earlier_report_is_replaced(cli, files, suffix):
    words = ["smash", files / "model", "--dry-run", "--report"]
    for _ in range(2):
        cli.json(*words, files / f"report.{suffix}")
    (files / f"notes.{suffix}").write_text('{"mine": 1}')
    assert "--force" in cli.error(*words, files / f"notes.{suffix}")


def test_torchscript_from_smash_and_from_export_are_told_apart(cli, files):
    small, plain, again = (files / f"{name}.pt" for name in ("small", "plain", "again"))
    cli.json("smash", files / "script", "-o", small)
    for _ in range(2):
        cli.json("export", small, "--to", "float", "-o", plain)
    assert "--force" in cli.error("smash", files / "script", "-o", plain)
    cli.json("smash", plain, "-o", again)
    assert "--force" in cli.error("export", small, "--to", "float", "-o", again)


def test_an_original_that_carries_a_processor_is_no_earlier_output(cli, files):
    extra = {"torchsmash.json": json.dumps({"attachments": {"preprocessor_config.json": "{}"}})}
    torch.jit.load(files / "script").save(files / "original", _extra_files=extra)
    assert "--force" in cli.error("smash", files / "script", "-o", files / "original")


def test_a_link_is_written_through(cli, files):
    (files / "link").symlink_to("small")
    cli.json("smash", files / "model", "-o", files / "link", "-a", "rtn:bits=4")
    assert (files / "link").is_symlink()
    assert cli.json("inspect", files / "small")["format"] == "q4_0"


@pytest.mark.parametrize(("name", "scheme"), [("weight_scale_inv", "FP8"), ("qweight", "GPTQ")])
def test_a_quantized_checkpoint_is_refused_by_name(cli, tmp_path, name, scheme):
    tensors = {"a.weight": torch.randn(64, 64), f"b.{name}": torch.rand(32, 32)}
    save_file(tensors, tmp_path / "in")
    assert scheme in cli.error("smash", tmp_path / "in", "--dry-run")


def split(file):
    """A safetensors file's header and its data."""
    content = file.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


@pytest.mark.parametrize("dtype", ["F8_E8M0", "F4", "F8_E4M3FNUZ", "F8_E5M2FNUZ"])
def test_a_tensor_of_a_rare_type_is_copied(cli, tmp_path, dtype):
    raw = torch.arange(24, dtype=torch.uint8)
    save_file({"a.weight": torch.randn(64, 64), "rare": raw}, tmp_path / "in")
    header, data = split(tmp_path / "in")
    kind = {"dtype": dtype, "shape": [4, 12 if dtype == "F4" else 6]}
    header["rare"] |= kind
    text = json.dumps(header).encode().ljust(512)
    (tmp_path / "in").write_bytes(len(text).to_bytes(8, "little") + text + data)
    cli.json("smash", tmp_path / "in", "-o", tmp_path / "out")
    header, data = split(tmp_path / "out")
    assert header["rare"].items() >= kind.items()
    assert data[slice(*header["rare"]["data_offsets"])] == bytes(range(24))


def test_new_code_takes_nothing_from_a_resume_folder(cli, tmp_path, wait_for_layers):
    def write(activation):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(256, 256) for _ in range(40)]
        net = torch.nn.Sequential(*(part for layer in layers for part in (layer, activation())))
        torch.jit.trace(net.eval(), torch.ones(1, 256)).save(tmp_path / "in")

    save_file({"input": torch.randn(4, 64, 256)}, tmp_path / "data")
    output = tmp_path / "out"
    words = ["smash", tmp_path / "in", "-o", output, "--data", tmp_path / "data", "-a", "gptq"]
    for activation, resumes in ((torch.nn.ReLU, True), (torch.nn.Tanh, False)):
        write(torch.nn.ReLU)
        with cli.start(*words) as run:
            wait_for_layers(run, output)
            run.kill()
        write(activation)
        assert ("resumed" in json.dumps(cli.json(*words)["warnings"])) == resumes


def test_a_mapped_file_that_shrinks_ends_with_a_message(
    cli, tiny_model, random_text, tmp_path, wait_for_layers
):
    output = tmp_path / "out"
    words = ["smash", tiny_model("llama"), "-o", output, "--data", random_text, "--context", 64]
    with cli.start(*words) as run:
        wait_for_layers(run, output)
        run.send_signal(signal.SIGBUS)  # As the kernel does for a page past the file's end.
        assert "was shortened" in str(run.communicate()[1])
    assert run.returncode > 0
