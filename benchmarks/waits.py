"""Everything but the steady update that a user waits for, beside transformers, PEFT or plain JAX.

    python benchmarks/waits.py                     # SmolLM2-135M and 1,024 tokens; prints a table
    python benchmarks/waits.py --quick             # a tiny random model, in a minute or two
    python benchmarks/waits.py generate --model llama-1b

Each cell is a process of its own with empty caches, so it includes importing and loading. It gives seconds on the
clock, and in brackets on all CPUs together. A run of ours ends only once it has scored and checked its new weights.
It needs the `oracles` and `test` extras. Unless it runs on a Mac, the device is the emulator.
"""

import argparse
import json
import os
import pydoc_data.topics
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "Write a long story about a lighthouse."
METRICS = "metrics.jsonl"  # Of a run. It says when the update was made.
# What is scored before the first update. A run's default is 2,048 tokens.
HELD_OUT_ROWS = {"first update": 0, "first update, after a held-out loss": 2}
RESNET = Path(__file__).with_name("other_models.py")


def ours(task: str, args: argparse.Namespace) -> None:
    """Through the library."""
    import jax

    import jax_ane as ane
    from jax_ane import models

    if task in HELD_OUT_ROWS:
        options = {"lora": 8, "batch": 1, "seq_len": args.tokens, "steps": 1, "sample_tokens": 0}
        options["eval_tokens"] = HELD_OUT_ROWS[task] * args.tokens
        ane.train(model=args.model, data=args.work / "text.txt", out=args.out, **options)
        return
    bits = {"audit": None, "export": None, "generate, 4 bits": 4}.get(task, 16)
    config, params = models.load(args.model, bits=bits)
    tokens = jax.numpy.arange(args.tokens + 1)[None] % config.vocab_size
    if task == "held-out loss":
        float(jax.jit(lambda params: models.loss(config, params, tokens))(params))
    elif task.startswith("generate"):
        list(models.generate(config, params, models.load_tokenizer(args.model).encode(PROMPT), args.new_tokens))
    elif task == "export":
        models.save(args.out, config, params)
    elif task == "audit":
        ane.audit(lambda params, tokens: models.loss(config, params, tokens, offload=False), params, tokens[:, :65])


def theirs(task: str, args: argparse.Namespace) -> None:
    """With transformers and PEFT, in float32 on the CPU."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = torch.arange(args.tokens)[None] % model.config.vocab_size
    if task in HELD_OUT_ROWS:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear")).train()
        with torch.no_grad():
            for _ in range(HELD_OUT_ROWS[task]):
                model(tokens, labels=tokens, use_cache=False).loss.item()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        torch.optim.AdamW(p for p in model.parameters() if p.requires_grad).step()
        updated = time.time()
        model.save_pretrained(args.out)
        (args.out / METRICS).write_text(json.dumps({"time": updated}))
    elif task == "held-out loss":
        with torch.no_grad():
            model(tokens, labels=tokens, use_cache=False).loss.item()
    elif task in ("generate", "chat"):
        lengths = {"min_new_tokens": args.new_tokens, "max_new_tokens": args.new_tokens}
        model.generate(**tokenizer(PROMPT, return_tensors="pt"), do_sample=True, **lengths)
    elif task == "export":
        model.save_pretrained(args.out)


def table(args: argparse.Namespace) -> dict[str, list[list[str] | None]]:
    """For each task, the arguments to Python that do it through the command, the library and another library."""
    model, text, out = ["--model", args.model], ["--data", f"{args.work}/text.txt"], ["--out", "out"]
    length, new = ["--seq-len", str(args.tokens)], ["--max-tokens", str(args.new_tokens)]
    one_update = ["--lora", "8", "--batch", "1", "--steps", "1", "--sample-tokens", "0", *out]
    commands = {
        **{
            task: ["train", *text, *length, *one_update, "--eval-tokens", str(rows * args.tokens)]
            for task, rows in HELD_OUT_ROWS.items()
        },
        "held-out loss": ["eval", *text, *length, "--batch", "1", "--max-tokens", str(args.tokens)],
        "generate": ["generate", "--prompt", PROMPT, *new],
        "chat": ["chat", *new],
        "export": ["export", "--format", "hf", *out],
    }
    passed_on = [*model, *out, "--work", str(args.work), "--tokens", str(args.tokens), "--new-tokens", new[1]]
    inside = lambda side, task: [__file__, task, "--inside", side.__name__, *passed_on]
    rows: dict[str, list[list[str] | None]] = {
        task: [
            ["-m", "jax_ane.cli", *commands[task], *model] if task in commands else None,
            None if task == "chat" else inside(ours, task),
            None if task in ("generate, 4 bits", "audit") else inside(theirs, task),
        ]
        for task in ("load", *HELD_OUT_ROWS, "held-out loss", "generate", "generate, 4 bits", "chat", "export", "audit")
    }
    return rows | {"ResNet-18, 4 updates": [None, *([str(RESNET), "steps", *flag] for flag in ([], ["--plain"]))]}


def timed(arguments: list[str] | None) -> str:
    if arguments is None:
        return ""
    cpu_seconds = lambda: sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"JAX_ANE_CACHE_DIR": folder, "JAX_ENABLE_COMPILATION_CACHE": "false"}
        began, cpu_began = time.time(), cpu_seconds()
        done = subprocess.run(
            [sys.executable, *arguments], input=PROMPT, cwd=folder, env=environment, capture_output=True, text=True
        )
        ended = time.time()
        updated = [json.loads(path.read_text())["time"] for path in Path(folder).glob(f"out/{METRICS}")]
    if done.returncode:
        sys.exit(f"{arguments} failed:\n{done.stderr}")
    seconds = ", ends at ".join(f"{moment - began:.1f}" for moment in [*updated, ended])
    return f"{seconds} ({cpu_seconds() - cpu_began:.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", help="the beginnings of the rows' names (default: all)")
    parser.add_argument("--model", default=MODEL, help="a hub id, a folder, or a shape of `bench step` to write")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--quick", action="store_true", help="a tiny model, few tokens and no ResNet")
    parser.add_argument("--work", type=Path, default=Path("build/waits"), help="where random models go")
    parser.add_argument("--inside", choices=("ours", "theirs"), help=argparse.SUPPRESS)
    parser.add_argument("--out", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        return (ours if args.inside == "ours" else theirs)(args.tasks[0], args)

    from memory import random_checkpoint

    from jax_ane.bench.jobs import SHAPES

    if args.quick:
        args.model, args.tokens, args.new_tokens = "tiny", 64, 8
    args.work = args.work.resolve()
    args.work.mkdir(parents=True, exist_ok=True)
    (args.work / "text.txt").write_text("\n".join(pydoc_data.topics.topics.values())[:50_000])
    if args.model in SHAPES:
        args.model = str(random_checkpoint(args.model, args.work))
    elif Path(args.model).exists():
        args.model = str(Path(args.model).resolve())  # The cells run in folders of their own.
    print("| Task | `jax-ane` | Library | transformers, PEFT or plain JAX |\n|---|---|---|---|")
    for task, cells in table(args).items():
        if task.startswith(tuple(args.tasks) or "") and not (args.quick and task.startswith("ResNet")):
            print("|", " | ".join([task, *map(timed, cells)]), "|", flush=True)


if __name__ == "__main__":
    main()
