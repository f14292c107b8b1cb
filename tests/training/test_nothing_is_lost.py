"""The best weights, the last good checkpoint, and a folder that is killed, mixed up or misused."""

import errno
import fcntl
import json
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from jax_ane import cli, models
from jax_ane.models import files
from jax_ane.training import divergence, run_folder, stepper

CHECKPOINT = "checkpoint.safetensors"
PLAIN = "--plain --eval-tokens 64"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def weights(folder):
    return {name: data for name, data in contents(folder).items() if name.endswith(".safetensors")}


def advice(text):
    """The arguments of the command that a message ends with."""
    return shlex.split(text.strip().rpartition("jax-ane ")[2])


@pytest.fixture(scope="module")
def learned(train, tmp_path_factory):
    """A run that has made 20 good updates of 40."""
    folder = tmp_path_factory.mktemp("learned") / "run"
    assert cli.main(train(f"{PLAIN} --steps 40 --stop-after 20 --eval-every 10 --out {folder}")) == 0
    return folder


@pytest.fixture
def run(learned):
    return Path(shutil.copytree(learned, "run"))


@pytest.mark.parametrize(
    "flags",
    [
        "--lr 30 --stop-after 21",  # The update's own loss is fine. Only the weights that it leaves are not.
        pytest.param("--lr 30 --save-every 1 --steps 24", marks=pytest.mark.slow),
        pytest.param("--lr 1e30 --steps 23", marks=pytest.mark.slow),  # too few skipped updates to stop for them
        pytest.param("--lr 30 --weight-decay 0 --steps 999 --save-every 25", marks=pytest.mark.slow),
    ],
)
def test_a_blow_up_spares_the_checkpoint_and_the_best_and_its_advice_works(run, metrics, capsys, flags):
    before = weights(run)
    assert cli.main(f"train --resume --out run {flags}".split()) == 1
    error = capsys.readouterr().err.splitlines()[-1]
    assert "diverged" in error and "after update 20, kept in run/best" in error
    assert weights(run).items() >= before.items() and metrics(run, "step")[-1] <= 75
    assert ("run/diverged" in error) == (run / "diverged").exists() >= ("1e30" not in flags)

    assert cli.main([*advice(error), "--stop-after", "24"]) == 0
    assert metrics(run, "loss")[-1] < metrics(run, "loss")[0] - 1


def test_a_checkpoint_that_was_never_scored_is_the_best_if_another_rate_does_worse(run, capsys):
    shutil.rmtree(run / "best")
    assert cli.main(["train", "--resume", "--out", "run", "--lr", "30", "--steps", "21"]) == 1
    assert "after update 20, kept in run/best" in capsys.readouterr().err
    jax.tree.map(np.testing.assert_array_equal, models.load("run/best")[1], models.load("run")[1])


@pytest.mark.slow
def test_ctrl_c_does_not_save_weights_that_have_blown_up(run, monkeypatch):
    before, append = weights(run), run_folder.Writer.append
    monkeypatch.setattr(run_folder.Writer, "append", lambda *args: (append(*args), signal.raise_signal(signal.SIGINT)))
    assert cli.main(["train", "--resume", "--out", "run", "--lr", "30"]) == 1
    assert weights(run).items() >= before.items()


@pytest.mark.slow
def test_a_blow_up_before_the_first_save_can_go_back_to_the_start(train, metrics, capsys):
    assert cli.main(train("--plain --steps 6 --lr 100 --out=-run")) == 1
    assert not Path("-run", CHECKPOINT).exists()
    assert cli.main([*advice(capsys.readouterr().err), "--stop-after", "3"]) == 0
    assert cli.main(advice(capsys.readouterr().out)) == 0
    assert metrics("-run", "step") == [1, 2, 3, 4, 5, 6] and max(metrics("-run", "loss")) < 6


def verdict(losses, rise):
    """The verdict after updates with these losses, on weights that score `rise(loss)` higher on each batch."""
    guard = divergence.Guard()
    for loss in losses:
        guard.add(loss, loss)
    return guard.is_sound(lambda loss: loss + rise(loss))


def test_the_guard_tells_a_blow_up_from_noise():
    rng = np.random.default_rng(0)
    for _ in range(200):  # Short examples, whose losses differ far more than a blow-up must raise them.
        assert verdict(rng.exponential(3, rng.integers(1, 60)), lambda _: rng.normal(-0.1, 0.5))
    for good in (1, 4, 9, 30):
        for bad in ([], [4.5], [4.5] * 20, [3, 4, 5, 9, 30, 80]):
            assert not verdict([2.0] * good + bad, lambda loss: 4.5 - loss)
    assert not verdict([*np.linspace(5, 2, 50), *[2.0] * 10], lambda loss: 3.4 - loss)
    assert not verdict([2.0], lambda _: np.nan) and not verdict([], lambda _: 0)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["--compact-vocab", "--lora 4 --lr 0.03"])
def test_a_run_that_overfits_keeps_its_best_as_a_model_for_every_command(train, book, metrics, capsys, mode):
    Path("few.txt").write_bytes(book.read_bytes()[:120])
    Path("held.txt").write_bytes(book.read_bytes()[5000:5065])
    flags = f"{PLAIN} --data few.txt --eval-data held.txt --steps 120 --eval-every 10 --save-every 40 --keep 3 {mode}"
    assert cli.main(train(f"{flags} --out run")) == 0
    losses = metrics("run", "eval_loss")
    assert min(losses) < losses[-1] - 0.05
    assert f"{min(losses):.4f}, after update {10 * np.argmin(losses) + 10}, kept in run/best" in capsys.readouterr().out
    assert sorted(path.name for path in Path("run").glob("step-*")) == ["step-40", "step-80"]

    assert cli.main(train(f"{flags} --out stopped --stop-after {10 * np.argmin(losses) + 10}")) == 0
    assert cli.main(["export", "--model", "run/best", "--out", "exported"]) == 0
    assert cli.main(train("--plain --model run/best --lora 1 --steps 1 --lr 1e-9 --out second")) == 0
    assert cli.main(["generate", "--model", "run/step-40", "--max-tokens", "2", "--plain"]) == 0
    if "lora" in mode:
        with pytest.raises(ValueError, match="same run"):
            models.load("run", "run/best")
        assert cli.main(["export", "--model", "run/best", "--format", "peft", "--out", "adapter"]) == 0
        assert json.loads(Path("adapter/adapter_config.json").read_text())["base_model_name_or_path"].endswith("model")
    expected = models.load("stopped")[1]
    shutil.move("run", "moved")
    for source in ("moved/best", "exported", "second"):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), models.load(source)[1], expected)


@pytest.mark.slow
def test_a_kill_at_any_step_of_any_write_resumes_to_the_same_bits(train, monkeypatch, capsys):
    command = train(f"{PLAIN} --lora 2 --steps 3 --save-every 1 --eval-every 1 --keep 2")
    moments, make_update, updates = {}, stepper.Update, []
    # Every run here has the same update, which would be traced anew for each.
    monkeypatch.setattr(stepper, "Update", lambda *args: updates.append(make_update(*args)) or updates[0])

    def watched(change):
        def copy_and_change(*args, **kwargs):  # The copy is what a kill just before this change would leave.
            visible = {name: data for name, data in contents("whole").items() if "partial" not in name}
            key = tuple(sorted((name, data) for name, data in visible.items() if name != "metrics.jsonl"))
            if visible and key not in moments:
                moments[key] = shutil.copytree("whole", f"killed-{len(moments)}")
            return change(*args, **kwargs)

        return copy_and_change

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink", "fsync"):
            patch.setattr(os, name, watched(getattr(os, name)))
        assert cli.main([*command, "--out", "whole"]) == 0
    assert set(weights("whole")) == {f"{name}{CHECKPOINT}" for name in ("", "best/", "step-2/")} | {
        "base/model.safetensors"
    }
    assert len(moments) >= 14

    for folder in moments.values():
        if Path(folder, "run.json").exists():
            assert cli.main(["train", "--resume", "--out", folder]) == 0
        else:
            assert cli.main(["train", "--resume", "--out", folder]) == 1 and "again" in capsys.readouterr().err
            assert cli.main([*command, "--out", folder]) == 0
        assert weights(folder) == weights("whole") and not list(Path(folder).rglob(".*"))


@pytest.fixture(scope="module")
def twins(train, small_model, tmp_path_factory):
    """LoRA runs of the same shapes. Beside the first, one differs in its learning rate and one in its base."""
    root = tmp_path_factory.mktemp("twins")
    config, params = models.load(small_model)
    models.save(root / "model", config, jax.tree.map(lambda w: 0.9 * w, params), models.byte_tokenizer())
    for name, flags in {"run": "", "rate": "--lr 0.02", "base": f"--model {root}/model"}.items():
        common = f"{PLAIN} --lora 2 --steps 3 --stop-after 1 --eval-every 1"
        assert cli.main(train(f"{common} {flags} --out {root / name}")) == 0
    return root


@pytest.mark.slow
@pytest.mark.parametrize("other", ["rate", "base"])
@pytest.mark.parametrize("names", [CHECKPOINT, "model.json", "base base.json", "run.json", "best"])
def test_files_of_another_run_are_refused(twins, capsys, other, names):
    shutil.copytree(twins / "run", "run")
    for name in names.split():
        copy = shutil.copytree if (twins / other / name).is_dir() else shutil.copyfile
        shutil.rmtree(f"run/{name}", ignore_errors=True)
        copy(twins / other / name, f"run/{name}")
    before = contents("run")
    assert cli.main(["train", "--resume", "--out", "run"]) == 1
    assert "another run" in capsys.readouterr().err and contents("run") == before
    if names != "run.json":
        with pytest.raises(ValueError, match="another run"):
            models.load("run/best" if names == "best" else "run")


@pytest.mark.parametrize("name", ["adapter_config.json", "best", "step-7", "base", "vocab.json"])
def test_a_folder_with_something_that_a_run_would_overwrite_or_be_hidden_by_is_refused(train, refusal, name):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    assert name in refusal(train("--out out")) and contents("out") == {name: b"mine"}


def test_a_run_that_never_saved_is_started_again_and_other_files_stay(train, monkeypatch):
    mine = {".partial/notes.txt": b"mine", "notes.txt": b"mine"}
    Path("run/.partial").mkdir(parents=True)
    for name, data in mine.items():
        Path("run", name).write_bytes(data)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(run_folder.Writer, "begin", lambda *_: sys.exit())
        cli.main(train("--plain --lora 2 --out run"))
    assert cli.main(train("--model run/base --out run")) == 1
    assert cli.main(train(f"{PLAIN} --steps 40 --stop-after 1 --out run")) == 0
    assert contents("run").items() >= mine.items() and not Path("run/base").exists()
    models.load("run")


@pytest.mark.parametrize("is_supported", [True, False])
def test_on_macos_a_file_and_its_folder_are_flushed_past_the_drives_cache(monkeypatch, is_supported):
    flushed = {"full": [], "plain": []}

    def full_sync(descriptor, command):
        if not is_supported:
            raise OSError(errno.ENOTSUP, "Operation not supported")
        flushed["full"].append((command, os.fstat(descriptor).st_ino))

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed["plain"].append((51, os.fstat(descriptor).st_ino)))
    with files.creating(Path("file")) as partial:
        partial.write_text("text")
    expected = [(51, Path(name).stat().st_ino) for name in ("file", ".")]
    assert flushed == ({"full": expected, "plain": []} if is_supported else {"full": [], "plain": expected})
