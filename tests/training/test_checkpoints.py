"""Stopping, resuming, and what can go wrong with a run's folder in between."""

import json
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from jax_ane import cli, models
from jax_ane.models.formats import storage
from jax_ane.training import checkpoints, run_folder

FLAGS = "--steps 10 --eval-tokens 64 --eval-every 4"
CHECKPOINT = "checkpoint.safetensors"
EXACT = ("step", "loss", "grad_norm", "lr", "skipped", "initial_eval_loss", "eval_loss", "sample")


@pytest.fixture(scope="module")
def interrupted(train, tmp_path_factory):
    """A run of ten updates that got Ctrl-C during the fifth."""
    folder, append = tmp_path_factory.mktemp("interrupted") / "run", run_folder.Writer.append

    def append_and_interrupt(writer, record):
        if record["step"] == 5:
            signal.raise_signal(signal.SIGINT)
        append(writer, record)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run_folder.Writer, "append", append_and_interrupt)
        assert cli.main(train(f"{FLAGS} --out {folder}")) == 130
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return folder


@pytest.fixture
def run(interrupted):
    return Path(shutil.copytree(interrupted, "run"))


@pytest.fixture
def assert_same_runs(metrics):
    def check(first, second):
        assert Path(first, CHECKPOINT).read_bytes() == Path(second, CHECKPOINT).read_bytes()
        checks = [[path.read_text() for path in Path(run).glob("checks-*")] for run in (first, second)]
        assert checks[0] == checks[1] and len(checks[0]) == any(metrics(first, "dispatches"))
        for name in EXACT:
            assert metrics(first, name) == metrics(second, name)

    return check


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_ctrl_c_saves_and_the_run_resumes_exactly(run, train, metrics, assert_same_runs, capsys):
    assert safetensors.numpy.load_file(run / CHECKPOINT)["step"] == 5
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "loss": 1}\n{"step": 7, "lo')  # as a later kill would leave it
    assert cli.main(["train", "--resume", "--out", "run"]) == 0
    assert cli.main(train(f"{FLAGS} --out whole")) == 0
    assert_same_runs("run", "whole")
    assert metrics("run", "step") == list(range(1, 11)) and len(metrics("run", "eval_loss")) == 3

    finished = contents(run)
    assert cli.main(["train", "--resume", "--out", "run"]) == 0
    assert "10 updates already" in capsys.readouterr().out and contents(run) == finished


@pytest.mark.slow
def test_ten_updates_equal_five_and_five_in_a_new_process(train, program, assert_same_runs):
    flags = f"{FLAGS} --accum 2 --lora 2 --compact-vocab --sample-tokens 4"
    assert cli.main(train(f"{flags} --out whole")) == 0
    assert cli.main(train(f"{flags} --out halves --stop-after 5")) == 0
    subprocess.run([*program, *train(f"{flags} --out halves --resume")], check=True)
    assert_same_runs("halves", "whole")


@pytest.mark.slow
def test_the_checkpoint_is_whole_at_every_moment_and_after_a_kill(train, program, assert_same_runs):
    flags = "--plain --steps 400 --save-every 1"
    with subprocess.Popen([*program, *train(f"{flags} --out killed")]) as process:
        try:
            while not Path("killed", CHECKPOINT).exists():
                assert process.poll() is None
                time.sleep(0.01)
            # What a frozen process has written is what a kill at that moment would leave.
            for pause in np.random.default_rng(0).uniform(0, 0.004, 30):
                process.send_signal(signal.SIGCONT)
                time.sleep(pause)
                process.send_signal(signal.SIGSTOP)
                models.load("killed")
        finally:
            process.kill()
    assert cli.main(["train", "--resume", "--out", "killed", "--save-every", "0"]) == 0
    assert cli.main(train(f"{flags} --out whole --save-every 0")) == 0
    assert_same_runs("killed", "whole")
    assert not list(Path("killed").glob(".*"))


def test_a_full_disk_leaves_the_last_checkpoint_whole(run):
    before, layout = contents(run), storage.read_layout(run)
    checkpoint = checkpoints.read(run, layout)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    keeper = checkpoints.Keeper(run, layout, None, saved_step=5, keep=1)
    with pytest.raises(OSError, match=rf"{CHECKPOINT}.*is unchanged"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before[CHECKPOINT]) // 2, limits[1]))
        try:
            keeper.save(checkpoint._replace(position=0))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(run) == before


def test_divergence_stops_the_run_and_keeps_the_checkpoint(run, metrics, capsys):
    before = contents(run)[CHECKPOINT]
    assert (
        cli.main(["train", "--resume", "--out", "run", "--plain", "--lr", "1e30", "--batch", "1", "--steps", "99"]) == 1
    )
    err = capsys.readouterr().err
    assert "Skipped update" in err and "lower --lr" in err
    assert metrics(run, "skipped")[-6:] == [0, 1, 2, 3, 4, 5] and metrics(run, "grad_norm")[-1] is None
    assert contents(run)[CHECKPOINT] == before


def test_a_run_is_neither_overwritten_nor_resumed_as_another(run, train, refusal, small_model):
    before, resume = contents(run), ["train", "--resume", "--out", run]
    Path("other.txt").write_text("other words " * 99)
    assert "Continue it with --resume" in refusal(train("--out run"))
    assert "already holds a run or a model" in refusal(train(f"--out {small_model}"))
    assert "--seq-len cannot change" in refusal([*resume, "--seq-len", "8"])
    assert "--lora cannot change" in refusal([*resume, "--lora", "8"])
    assert "--model cannot change" in refusal([*resume, "--model", "tiny"])
    assert "not those that the run started with" in refusal([*resume, "--data", "other.txt"])
    assert "no run to resume" in refusal(["train", "--resume", "--out", "nowhere"])
    with run_folder.Writer(run):
        assert "Another process" in refusal(resume)
    assert contents(run) == before


def with_entries(**change):
    return lambda old: json.dumps(json.loads(old) | change).encode()


def with_config(**change):
    return lambda old: with_entries(config=json.loads(old)["config"] | change)(old)


def with_setting(**change):
    return lambda old: with_entries(settings=json.loads(old)["settings"] | change)(old)


def flipped(old, at, bit=0):
    return old[:at] + bytes([old[at] ^ 1 << bit]) + old[at + 1 :]


def test_no_changed_bit_gives_other_arrays():
    path, arrays = Path("arrays"), {"a": np.float32([[1, 2]]), "b": np.float32([[3, 4]]), "step": np.int32(5)}
    storage.write_arrays(path, arrays)
    whole = path.read_bytes()
    for at in range(len(whole)):
        path.write_bytes(flipped(whole, at, at % 8))
        with pytest.raises(ValueError, match="Cannot read arrays"):
            storage.read_arrays(path, arrays)


def with_header(edit):
    def damage(old):
        end = 8 + int.from_bytes(old[:8], "little")
        header = json.loads(old[8:end])
        edit(header)
        encoded = json.dumps(header).encode()
        return len(encoded).to_bytes(8, "little") + encoded + old[end:]

    return damage


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("run.json", lambda old: old[:-9], ["run.json"]),
        ("run.json", with_entries(version=99), ["run.json", "format version is 99"]),
        ("run.json", with_entries(version=None), ["run.json", "format version must be"]),
        ("run.json", with_entries(data=7), ["run.json", "Expected `str | array`, got `int`", "$.data"]),
        ("run.json", with_entries(settings=[]), ["run.json", "$.settings"]),
        ("run.json", with_setting(steps=2.5), ["run.json", "$.settings.steps"]),
        ("run.json", with_setting(plain="no"), ["run.json", "$.settings.plain"]),
        ("run.json", with_setting(weights="fried"), ["run.json", "'fried'"]),
        ("run.json", with_setting(lr=-1), ["run.json", "$.settings.lr"]),
        ("run.json", with_entries(settings={}), ["run.json", "steps"]),
        ("model.json", lambda old: b"{}", ["model.json", "no 'version' entry"]),
        ("model.json", with_entries(version=99), ["model.json", "format version is 99"]),
        ("model.json", with_entries(lora_rank=None), ["model.json", "$.lora_rank"]),
        ("model.json", with_entries(kept_ids=[1.0]), ["model.json", "$.kept_ids[0]"]),
        ("model.json", with_config(dim="32"), ["model.json", "$.config.dim"]),
        ("model.json", with_entries(kept_ids=[2, 1]), ["model.json", "rising order"]),
        ("model.json", with_config(experts=4), ["model.json", "unknown entry, 'experts'"]),
        ("model.json", with_config(n_layers=10**12), ["model.json", "layers"]),
        ("model.json", with_config(hidden_dim=65), [CHECKPOINT, "has shape"]),
        (CHECKPOINT, lambda old: old[:-9], [CHECKPOINT]),
        (CHECKPOINT, lambda old: (2**42).to_bytes(8, "little") + old[8:], [CHECKPOINT, "too large"]),
        (CHECKPOINT, with_header(lambda h: h["params.embedding"].update(shape=[2**20] * 2)), [CHECKPOINT]),
        (CHECKPOINT, with_header(lambda h: h["__metadata__"].update(version="99")), [CHECKPOINT, "version is 99"]),
        (CHECKPOINT, with_header(lambda h: h["params.embedding"].update(dtype="I32")), [CHECKPOINT, "damaged"]),
        (CHECKPOINT, with_header(lambda h: h.update(other=h.pop("checksums"))), [CHECKPOINT, "damaged"]),
        (CHECKPOINT, lambda old: flipped(old, len(old) // 2), [CHECKPOINT, "damaged", "opt_state"]),
        (CHECKPOINT, None, [f"has no {CHECKPOINT}"]),
        ("model.json", None, ["model.json"]),
    ],
)
def test_a_damaged_or_missing_file_is_named_and_nothing_is_written(run, refusal, name, damage, words):
    if damage is None:
        (run / name).unlink()
    else:
        (run / name).write_bytes(damage((run / name).read_bytes()))
    before = contents(run)
    for flags in [["--resume", "--out", run]] + [["--model", run]] * (name != "run.json"):
        message = refusal(["train", *flags])
        assert all(word in message for word in words)
    assert contents(run) == before and not Path("runs").exists()
