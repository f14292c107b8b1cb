"""Peak resident memory of the same LoRA update in PEFT, with gradient checkpointing, to put beside memory.py's.

    python benchmarks/peft_memory.py HuggingFaceTB/SmolLM2-135M --seq-len 2048

It needs the `oracles` extra.
"""

import argparse
import time

import peft
import torch
import transformers
from peak import peak_gb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a hub id or a folder, such as one that memory.py left in its --work")
    parser.add_argument("--seq-len", type=int, default=1024)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()

    base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    base.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    tokens = torch.randint(base.config.vocab_size, (1, args.seq_len))
    began = time.perf_counter()
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    optimizer.step()
    seconds = time.perf_counter() - began
    print(f"{args.model}, {args.seq_len} tokens, {args.dtype}: peak {peak_gb():.2f} GB, update {seconds:.1f} s")


if __name__ == "__main__":
    main()
