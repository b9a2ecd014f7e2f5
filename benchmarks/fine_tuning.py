"""SmolLM2-135M learns the E2E descriptions, in full and with LoRA, here and in transformers with peft.

Both sides see the same examples once, in the same tokens, 16 to an update, with the loss on the answers, and in the
precision that is faster on the machine. seqsmith is given no rate. The peer has the best rate of a search, fused AdamW
and batches that are sorted by length, and its padding and tokenising are outside its timing.
"""

import gzip
import json
import os
import sys
import time
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory

import measure

from seqsmith.utils.workers import available_cores

MODEL, BATCH, STEPS, VALIDATED, RANK = "HuggingFaceTB/SmolLM2-135M", 16, 20, 160, 16
UNTIMED = 2  # updates, in which kernels are compiled and the heap grows
PEER_RATES = {0: 2.5e-4, RANK: 3e-3}  # For STEPS updates these beat 4e-4, and with LoRA 1.6e-3 and 5e-3.
# The peer is fastest if glibc keeps what is freed, and smallest if it does not.
CONTENDERS = {
    "seqsmith": ("ours", None),
    "transformers": ("peer", None),
    "transformers, kept heap": ("peer", measure.ALLOCATOR),
}


def clock() -> float:
    """On one thread this is CPU time, which other programs disturb less. Time in the kernel is left out."""
    times = os.times()
    return (
        times.user
        if os.environ.get("OMP_NUM_THREADS") == "1"
        else time.perf_counter() - times.system / available_cores()
    )


def write_sample(data: Path, name: str, count: int, out: Path) -> None:
    sides = (gzip.decompress((data / "e2e" / f"{name}.{side}.gz").read_bytes()) for side in ("mr", "ref"))
    pairs = sorted(set(zip(*(side.decode().splitlines() for side in sides), strict=True)))
    records = (
        json.dumps({"prompt": mr.strip(), "completion": ref.strip()}) for mr, ref in Random(0).sample(pairs, count)
    )
    out.write_text("\n".join(records), encoding="utf-8")


def ours(rank: int, steps: int, changes: dict) -> tuple[list[float], float]:
    """Returns the clock after each update, and the validation loss."""
    import seqsmith

    class Watch(seqsmith.Callback):
        def on_metrics(self, run, metrics):
            if "train/loss" in metrics:
                times.append(clock())
            losses.append(metrics.get("valid/loss"))

    times, losses = [], []
    settings = {
        "train": "train.jsonl",
        "valid": "valid.jsonl",
        "batch_examples": BATCH,
        "steps": steps,
        "device": "cpu",
    }
    seqsmith.continue_training(
        MODEL, **settings | changes, out="run", lora={"rank": rank}, log_every=1, callbacks=[Watch()]
    )
    return times, losses[-1]


def peer(rank: int, steps: int, changes: dict) -> tuple[list[float], float]:
    import torch
    import transformers
    from torch.nn.utils.rnn import pad_sequence

    from seqsmith.utils.devices import DTYPES, choose_precision

    tokenizer, dtype = (
        transformers.AutoTokenizer.from_pretrained(MODEL),
        DTYPES[changes.get("precision") or choose_precision(torch.device("cpu"))],
    )

    def batches(file: str) -> list[dict]:
        rows = []
        for record in map(json.loads, Path(file).read_text("utf-8").splitlines()):
            prompt = [tokenizer.bos_token_id, *tokenizer.encode(record["prompt"] + " =>")]
            answer = [*tokenizer.encode(" " + record["completion"]), tokenizer.eos_token_id]
            rows.append((torch.tensor(prompt + answer), torch.tensor([-100] * len(prompt) + answer)))
        rows.sort(key=lambda row: len(row[0]))
        groups = [list(zip(*rows[start : start + BATCH], strict=True)) for start in range(0, len(rows), BATCH)]
        Random(0).shuffle(groups)
        # The padding comes last, where causal attention needs no mask for it.
        return [
            {"input_ids": pad_sequence(ids, True), "labels": pad_sequence(labels, True, -100)} for ids, labels in groups
        ]

    def loss_of(batch: dict) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            return model(**batch, use_cache=False).loss

    torch.manual_seed(0)
    # Weights that are trained stay in fp32, because bf16 would round most of their updates away.
    options = {"dtype": dtype if rank else torch.float32, "attn_implementation": changes.get("attention", "eager")}
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, **options).train()
    if rank:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))
    trained, times = [weight for weight in model.parameters() if weight.requires_grad], []
    optimizer = torch.optim.AdamW(trained, changes.get("optimizer.lr", PEER_RATES[rank]), weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / steps)
    for batch in batches("train.jsonl"):
        loss_of(batch).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        times.append(clock())
    model.eval()
    with torch.inference_mode():
        scored = [(float(loss_of(one)), int((one["labels"] >= 0).sum())) for one in batches("valid.jsonl")]
    return times, sum(loss * count for loss, count in scored) / sum(count for _, count in scored)


def measured(side: str, rank: int, steps: int, folder: Path, changes: dict, environment=None) -> tuple[float, ...]:
    """Returns the examples a second, the peak megabytes and the validation loss."""
    folder.mkdir()
    write_sample(measure.DATA, "train", steps * BATCH, folder / "train.jsonl")
    write_sample(measure.DATA, "dev", VALIDATED * steps // STEPS, folder / "valid.jsonl")
    command = [sys.executable, Path(__file__).resolve(), side, json.dumps([rank, steps, changes])]
    output, peak = measure.run(command, folder, environment)
    times, loss = json.loads(output.splitlines()[-1])
    return BATCH * (steps - UNTIMED) / (times[-1] - times[UNTIMED - 1]), peak, loss


def main(options) -> None:
    steps = options.steps or STEPS
    for rank in (0, RANK):
        kind = f"LoRA of rank {rank}" if rank else "in full"
        print(f"fine-tuning: {kind}, {steps} updates, median of {options.repeats}")
        results = {name: [] for name in CONTENDERS if options.only in (None, name)}
        for _ in range(options.repeats):
            for name, runs in results.items():
                with TemporaryDirectory() as folder:
                    side, environment = CONTENDERS[name]
                    runs.append(measured(side, rank, steps, Path(folder, "side"), {}, environment))
        medians = {name: [median(values) for values in zip(*runs, strict=True)] for name, runs in results.items()}
        for name, (speed, memory, loss) in medians.items():
            print(f"  {name:<25}{speed:>6.2f} examples/s, {memory:,.0f} MB, validation loss {loss:.4f}", flush=True)
        if not options.only:
            (speed, *speeds), (memory, *memories), _ = zip(*medians.values(), strict=True)
            speed, memory = speed / max(speeds), memory / min(memories)
            print(f"  seqsmith has {speed:.2f}x the best speed in {memory:.2f}x the least memory")


if __name__ == "__main__":
    print(json.dumps({"ours": ours, "peer": peer}[sys.argv[1]](*json.loads(sys.argv[2]))))
