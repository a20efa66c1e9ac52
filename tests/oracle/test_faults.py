"""Runs that are killed, or run out of disk."""

import random
import resource
import signal
import subprocess
import time

import pytest
import torch


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model(dtype=torch.bfloat16, num_hidden_layers=6)


@pytest.fixture(scope="module")
def command(model, random_text):
    return ["smash", model, "--data", random_text, "--max-tokens", 4096, "-o"]


@pytest.fixture(scope="module")
def unbroken(cli, command, tmp_path_factory):
    """The file of a run that nothing disturbs, and that run's seconds."""
    output = tmp_path_factory.mktemp("unbroken") / "out"
    start = time.monotonic()
    cli.json(*command, output)
    assert list(output.parent.iterdir()) == [output]
    return output.read_bytes(), time.monotonic() - start


def test_kills_lose_nothing(cli, model, command, unbroken, tmp_path):
    expected, seconds = unbroken
    inputs = {path: path.read_bytes() for path in model.iterdir()}
    output = tmp_path / "out"
    moments = random.Random(0)
    for _ in range(20):
        output.write_bytes(b"precious")
        with cli.start(*command, output, "--force") as run:
            try:
                run.wait(moments.uniform(0, seconds))
            except subprocess.TimeoutExpired:
                run.kill()
        assert output.read_bytes() in (b"precious", expected)
    assert {path: path.read_bytes() for path in model.iterdir()} == inputs
    cli.json(*command, output, "--force")
    assert output.read_bytes() == expected
    assert not (tmp_path / "out.resume").exists()


def test_a_killed_run_resumes(cli, command, unbroken, wait_for_layers, tmp_path):
    with cli.start(*command, tmp_path / "out") as run:
        wait_for_layers(run, tmp_path / "out")
        run.kill()
    finished = len(list((tmp_path / "out.resume").glob("*-layer")))
    report = cli.json(*command, tmp_path / "out")
    assert any(f"resumed: {finished} weights" in warning for warning in report["warnings"])
    assert (tmp_path / "out").read_bytes() == unbroken[0]


def test_a_full_disk_keeps_the_finished_layers(cli, command, unbroken, tmp_path):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    refused = cli.run(*command, tmp_path / "out", preexec_fn=limit_files)
    assert refused.returncode == 3 and "cannot write" in refused.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["out.resume"]
    report = cli.json(*command, tmp_path / "out")
    assert any("resumed: 43 weights" in warning for warning in report["warnings"])
    assert (tmp_path / "out").read_bytes() == unbroken[0]


def test_the_resume_folder_can_be_moved_or_left_out(cli, command, unbroken, tmp_path):
    output = tmp_path / "out"
    (tmp_path / "out.resume").write_text("in the way")
    assert "out.resume" in cli.run(*command, output).stderr
    for folder in (tmp_path / "elsewhere", "none"):
        cli.json(*command, output, "--resume-folder", folder)
        assert output.read_bytes() == unbroken[0]
        assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "out.resume"]
    assert "cannot be the output" in cli.error(*command, output, "--resume-folder", output)
    (tmp_path / "link").symlink_to(tmp_path)
    for name in ("new", "new/", "link/new"):
        refusal = cli.error(*command, tmp_path / "new", "--resume-folder", f"{tmp_path}/{name}")
        assert "cannot be the output" in refusal


def test_a_missed_budget_leaves_no_trials(cli, command, wait_for_layers, tmp_path):
    search = ["-a", "gptq", "-a", "mixed_precision:bits=2/3", "--max-drop", "kl_divergence=1e-12"]
    with cli.start(*command, tmp_path / "out", *search, "--max-size", "150kB") as run:
        wait_for_layers(run, tmp_path / "out")
        _, errors = run.communicate(timeout=600)
    assert run.returncode == 1, errors
    assert list(tmp_path.iterdir()) == []
