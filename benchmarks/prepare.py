"""How fast data is prepared: against TRL, as rows and shards grow, and for very long records.

python -m benchmarks.prepare DATA_DIR     # DATA_DIR holds gsm8k_train.jsonl and gsm8k_test.jsonl
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
from PIL import Image

from sft_app.config import Config
from sft_app.config.model import ModelConfig
from sft_app.data.chat.tokenizer import load_tokenizer
from sft_app.data.prepare import prepare_data

WORDS = ["what", "is", "the", "sum", "of", "seven", "apples", "and", "nine", "pears", "in", "total", "today"]
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def write_rows(path, rows):
    with path.open("w", encoding="utf-8") as out:
        out.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def as_chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}


def ours(path, model, template=None, test_file=None):
    """Seconds from a cold cache, loading the tokenizer included; samples; supervised tokens."""
    with tempfile.TemporaryDirectory() as cache:
        config = Config(model=ModelConfig(name=model, chat_template=template))
        config.data.path, config.data.cache_dir = str(path), cache
        config.data.max_length, config.data.val_fraction = 2**20, 0
        if test_file:
            config.data.dedupe, config.data.decontaminate = True, [str(test_file)]
        start = time.perf_counter()
        corpus = prepare_data(config.data, config.model, keep_long=config.packing.cuts_samples).train
        return time.perf_counter() - start, len(corpus), int(corpus.supervised.sum())


def theirs(path, model, processes):
    """The same for TRL. Only reading the file and its own preparation count, and it does not pack."""
    import datasets
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    class Timed(SFTTrainer):
        def _prepare_dataset(self, *args, **kwargs):
            start = time.perf_counter()
            prepared = super()._prepare_dataset(*args, **kwargs)
            self.seconds = time.perf_counter() - start
            return prepared

    datasets.disable_progress_bars()
    tokenizer = load_tokenizer(ModelConfig(name=model))
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    placeholder = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        dataset = datasets.Dataset.from_json(str(path), cache_dir=folder)
        reading = time.perf_counter() - start
        settings = {"assistant_only_loss": True, "max_length": None, "dataset_num_proc": processes}
        arguments = SFTConfig(folder, use_cpu=True, bf16=False, report_to="none", **settings)
        trainer = Timed(placeholder, arguments, train_dataset=dataset, processing_class=tokenizer)
        targets = sum(label != -100 for labels in trainer.train_dataset["labels"] for label in labels)
        return reading + trainer.seconds, len(trainer.train_dataset), targets


def compare(args, folder):
    problems = [
        json.loads(line) for line in (args.data_dir / "gsm8k_train.jsonl").read_text("utf-8").split("\n") if line
    ]
    rows = (problems[number % len(problems)] for number in range(args.rows))
    path = write_rows(folder / "gsm8k.jsonl", (as_chat(row["question"], row["answer"]) for row in rows))
    contenders = {"sft_app": lambda: ours(path, args.model)}
    cores = len(os.sched_getaffinity(0))
    for processes in [None, *sorted({count for count in (cores // 2, cores, 2 * cores) if count > 1})]:
        contenders[f"TRL, dataset_num_proc={processes}"] = lambda processes=processes: theirs(
            path, args.model, processes
        )

    load_tokenizer(ModelConfig(name=args.model))  # pays for the imports
    rates, targets = {name: [] for name in contenders}, {}
    for _ in range(args.rounds):
        for name, run in contenders.items():
            seconds, samples, targets[name] = run()
            rates[name].append(samples / seconds)
    print(f"{args.rows:,} GSM8K rows (the file repeated), {cores} cores, {args.rounds} rounds in turns")
    for name, values in rates.items():
        spread = f"{min(values):,.0f} to {max(values):,.0f}"
        print(f"  {name:28} {statistics.median(values):7,.0f} rows/s ({spread}), {targets[name]:,} supervised tokens")
    print("  TRL also supervises the newline after each stop token, which is one token more per row.")
    own, *others = map(statistics.median, rates.values())
    print(f"  {own / max(others):.2f} times TRL's best")


def anonymous_bytes(pid):
    """Memory that no file backs, over a process and its children. A page they share counts once."""
    total = 0
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        try:
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
        except OSError:  # it has just ended
            continue
        total += sum(1024 * int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
    return total


def measure(title, args, path, **options):
    """In a fresh process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pid = pool.submit(os.getpid).result()
        pool.submit(load_tokenizer, ModelConfig(name=args.model)).result()
        peak = before = anonymous_bytes(pid)
        future = pool.submit(ours, path, args.model, **options)
        while not future.done():
            peak = max(peak, anonymous_bytes(pid))
            time.sleep(0.2)
    seconds, samples, _ = future.result()
    print(f"{title}: {seconds:.1f} s, {samples:,} samples, {(peak - before) / 2**30:.2f} GiB more", flush=True)


def short_chats(count):
    rng = random.Random(0)
    for n in range(count):
        yield as_chat(f"{n} " + " ".join(rng.choices(WORDS, k=8)), " ".join(rng.choices(WORDS, k=4)))


def scale(args, folder):
    for count in (args.scale_rows // 10, args.scale_rows):
        path, test_file = write_rows(folder / "short.jsonl", short_chats(count)), args.data_dir / "gsm8k_test.jsonl"
        measure(f"{count:,} short chats, with dedupe and decontamination", args, path, test_file=test_file)


def images(args, folder):
    """Distinct PNG files of 64 pixels in 16 sizes, for SmolVLM."""
    args, rng, rows = argparse.Namespace(model=VISION_MODEL), random.Random(0), []
    for count in (10_000, 100_000):
        for n in range(len(rows), count):
            size = 64 + n % 4, 64 + n // 4 % 4
            Image.frombytes("L", size, rng.randbytes(size[0] * size[1])).save(folder / f"{n}.png")
            rows.append({"image": f"{n}.png", "question": " ".join(rng.choices(WORDS, k=8)), "answer": str(n)})
        measure(f"{count:,} images", args, write_rows(folder / "images.jsonl", rows))


def shards(args, folder):
    for count in (1_000, 10_000):
        (own := folder / str(count)).mkdir()
        for number, row in enumerate(short_chats(count)):
            write_rows(own / f"{number}.jsonl", [row])
        measure(f"{count:,} shards of one chat", args, own)


def long_chat(args, folder):
    rng = random.Random(0)
    for count in (args.turns // 10, args.turns):
        turns = (" ".join(rng.choices(WORDS, k=20)) for _ in range(count))
        measure(f"One chat of {count:,} turns, 20 words each", args, write_rows(folder / "a.jsonl", [as_chat(*turns)]))


def large_record(args, folder):
    text = " ".join(random.Random(0).choices(["apples", "seventeen", "altogether"], k=850_000))
    measure(f"One record of {len(text) / 1e6:.0f} MB", args, write_rows(folder / "b.jsonl", [as_chat(text, "Yes.")]))


def main():
    parts = {"trl": compare, "scale": scale, "shards": shards, "chat": long_chat, "record": large_record}
    parts |= {"images": images}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("--model", default=ModelConfig().name)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rows", type=int, default=10_000, help="for the comparison with TRL")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale-rows", type=int, default=1_000_000, help="the larger of the two sizes")
    parser.add_argument("--turns", type=int, default=5000, help="the longer of the two chats")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in args.parts:
            parts[name](args, Path(folder))


if __name__ == "__main__":
    main()
