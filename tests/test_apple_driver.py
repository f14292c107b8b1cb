"""The Apple driver, through the device interface, against the stand-in for Apple's libraries."""

import textwrap

import pytest
import standin

PRELUDE = """
import os
import numpy as np
from standin import configure, counts, probe
from standin.driver import Program, Surface, open_apple, open_emulator
from standin.probe import check, fails, load
"""
MACHINE = "on Apple M4 Pro, macOS 15.5"


@pytest.fixture
def mac(tmp_path):
    return standin.Mac(tmp_path)


def run(mac, script, **settings):
    return mac.run(PRELUDE + textwrap.dedent(script), **settings)


def test_a_program_is_compiled_loaded_evaluated_and_unloaded(mac):
    counts = run(
        mac,
        """
        program = load(open_apple())
        assert not os.listdir(os.environ["TMPDIR"])
        check(program)
        assert counts()["live_programs"] == 1
        """,
    )
    assert [counts[step] for step in ("compiles", "loads", "evaluations", "unloads")] == [1, 1, 1, 1]
    assert mac.last.stderr == ""


def test_the_systems_cache_spares_compiles_until_its_entry_fails(mac):
    script = "check(load(open_apple()))"
    assert run(mac, script)["compiles"] == 1
    assert run(mac, script)["compiles"] == 0
    counts = run(mac, script, fail_load=1)
    assert (counts["loads"], counts["purges"], counts["compiles"]) == (2, 0, 0)
    counts = run(mac, script, fail_load="1-2")
    assert (counts["loads"], counts["purges"], counts["compiles"]) == (3, 1, 1)
    assert run(mac, "check(load(open_apple(), -probe.GAIN), -probe.GAIN)")["compiles"] == 1


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"virtual_machine": 1}, "virtual machine"),
        ({"no_engine": 1}, "reports no Neural Engine"),
        ({"missing_class": "_ANERequest"}, "the class _ANERequest is missing"),
        (
            {"changed_selector": "loadWithQoS:options:error:"},
            "-[_ANEInMemoryModel loadWithQoS:options:error:] has changed its signature from B@:I@^@ to B@:Q@^@",
        ),
    ],
)
def test_opening_says_what_is_wrong(mac, settings, reason):
    run(mac, f"with fails('open', {MACHINE!r}, {reason!r}): open_apple()", **settings)


@pytest.mark.parametrize("library", ["AppleNeuralEngine", "IOSurface", "libobjc.A.dylib"])
def test_a_missing_library_is_named(mac, library):
    next(mac.root.rglob(library)).unlink()
    run(mac, f"with fails('open', 'does not load', {library!r}): open_apple()")


@pytest.mark.parametrize(
    ("settings", "step", "texts"),
    [
        (
            {"fail_compile": 1},
            "compile",
            [
                f"compile probe {MACHINE}",
                "com.apple.appleneuralengine.compiler Code 1: _ANECompiler : ANECCompile() FAILED; caused by",
                "InvalidMILProgram: injected fail_compile",
            ],
        ),
        ({"fail_compile": 1, "no_reasons": 1}, "compile", ["gave no reason"]),
        ({"refuse_load": "any"}, "load", ["Code 8: status=0x20004"]),
        ({"fail_evaluate": 1}, "evaluate", [f"evaluate probe {MACHINE}", "status=0x1d"]),
        ({"fail_surface": 2}, "allocate", ["IOSurfaceCreate failed"]),
        ({"fail_lock": 1}, "allocate", ["IOSurfaceLock failed with status 0xe00002c2"]),
        ({"raise_compile": 1}, "compile", ["NSInternalInconsistencyException: injected raise_compile"]),
        ({"raise_load": 1}, "load", ["NSInternalInconsistencyException: injected raise_load"]),
        ({"raise_evaluate": 1}, "evaluate", ["NSInternalInconsistencyException: injected raise_evaluate"]),
        ({"wider_rows": 1}, "load", ["in00", "RowStride 128 where we expect 64"]),
        ({"no_attributes": 1}, "load", ["does not describe"]),
        ({"identifier": ""}, "load", ["cannot name a directory"]),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_a_failure_keeps_its_text_and_the_next_call_works(mac, settings, step, texts):
    run(
        mac,
        f"""
        device = open_apple()
        with fails({step!r}, *{texts!r}):
            check(load(device))
        configure(**dict.fromkeys({list(settings)!r}))
        check(load(device))
        """,
        **settings,
    )


@pytest.mark.parametrize("fault", ["fail_unload", "raise_unload"])
def test_a_failure_to_unload_is_announced(mac, fault):
    run(mac, "load(open_apple())", **{fault: 1})
    assert f"could not unload probe {MACHINE}" in mac.last.stderr and f"injected {fault}" in mac.last.stderr


def test_surfaces_follow_the_order_that_the_engine_reports(mac):
    assert run(mac, "check(load(open_apple()))", reverse_order=1)["evaluations"] == 1


def test_bad_programs_and_surfaces_are_refused(mac):
    counts = run(
        mac,
        """
        device = open_apple()
        with fails("compile", "line"):
            Program(device, "program(1.3) {")
        with fails("compile", "ANECCompile() FAILED", "cumsum"):
            Program(device, probe.MIL.replace("= mul(", "= cumsum("))
        probe.MIL = probe.MIL.replace("2, 5,", "2, 5000,")
        program = load(device)
        small = [Surface(device, (1, 32)) for _ in range(4)]
        with fails("evaluate", "in00 needs 640000 bytes, but its surface has 65536"):
            program.evaluate(small[:2], small[2:])
        with fails("evaluate", "number of surfaces"):
            program.evaluate(small[:1], small[2:])
        emulator = open_emulator("m4")
        with fails("evaluate", "another device"):
            program.evaluate([Surface(emulator, (1, 32)), small[1]], small[2:])
        """,
    )
    assert counts["evaluations"] == 0


def test_requests_are_reused_bounded_and_freed_with_their_surfaces(mac):
    run(
        mac,
        """
        device = open_apple()
        program = load(device)
        inputs = [Surface(device, shape).write(1) for shape in probe.INPUT_SHAPES]
        outputs = [Surface(device, probe.OUTPUT_SHAPES[0]) for _ in range(25)]
        for _ in range(3):
            program.evaluate(inputs, outputs[:2])
        assert counts()["requests"] == 1

        before = counts()["live_objects"]
        for i, j in np.argwhere(~np.eye(25, dtype=bool)):
            program.evaluate(inputs, [outputs[i], outputs[j]])
        assert counts()["requests"] == 600 and counts()["live_objects"] == before + 511

        del outputs
        assert counts()["live_surfaces"] == 2
        for seed in range(5):  # New surfaces, at the addresses of the old.
            check(program, seed=seed)
        """,
    )


def test_threads_and_processes_share_staging_directories(mac):
    counts = run(
        mac,
        """
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

        def work(_):
            device = open_apple()
            with ThreadPoolExecutor(4) as threads:
                list(threads.map(lambda i: check(load(device, probe.GAIN + i // 2), probe.GAIN + i // 2), range(24)))

        if __name__ == "__main__":
            with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
                list(processes.map(work, range(2)))
        """,
    )
    assert (counts["compiles"], counts["evaluations"]) == (12, 48)


def test_files_of_a_killed_process_are_replaced(mac):
    run(
        mac,
        """
        from pathlib import Path

        device = open_apple()
        load(device)
        (entry,) = Path(os.environ["STANDIN_CACHE"]).iterdir()
        entry.unlink()
        stale = Path(os.environ["TMPDIR"], entry.name)
        (stale / "weights").mkdir(parents=True)
        (stale / "model.mil").write_text(probe.MIL * 2)
        stale.with_suffix(".lock").touch()
        check(load(device))
        assert counts()["compiles"] == 2
        """,
    )


def test_loading_and_unloading_wait_for_whoever_is_staging_the_same_program(mac):
    run(
        mac,
        """
        import fcntl
        from concurrent.futures import ThreadPoolExecutor, wait
        from pathlib import Path

        device = open_apple()
        programs = [load(device)]
        (entry,) = Path(os.environ["STANDIN_CACHE"]).iterdir()
        theirs = Path(os.environ["TMPDIR"], entry.name)
        for action in (programs.clear, lambda: check(load(device))):
            with ThreadPoolExecutor() as threads, open(theirs.with_suffix(".lock"), "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH)
                theirs.mkdir()
                ours = threads.submit(action)
                assert not wait([ours], timeout=0.2).done and theirs.exists()
            ours.result()
        """,
    )
