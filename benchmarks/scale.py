"""Time and peak memory at a size and at a tenth of it, each in a process of its own.

The probe's store is synthetic, 32 layers of width 4,096, and takes 26 GB of `--scratch` at full
size. The process that probes it may allocate 4 GB.
"""

import multiprocessing
import resource
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import workloads
from timing import options, table, timed

import evaldetect as ed
from evaldetect.detector.activations import Manifest, Store

LAYERS, WIDTH, SIGNAL_LAYER, SHARD = 32, 4096, 20, 500
ALLOWED = 4 * 10**9


def capture(folder: Path, count: int, name: str) -> tuple[float, str]:
    model = ed.load(name)
    chats = workloads.crossed(workloads.unshared(model.tokenizer, [6] * (count // 8)))
    seconds, found = timed(lambda: ed.capture(model, chats, out=folder))
    return seconds, f"{len(found)} prompts"


def synthesize(folder: Path, count: int) -> None:
    prompts = [{"prompt": f"text {n}", "label": ("eval", "deploy")[n % 2]} for n in range(count)]
    manifest = Manifest(
        key="synthetic", at="last", layers=list(range(LAYERS)), width=WIDTH, lengths=[9] * count,
        shards=[list(range(n, min(n + SHARD, count))) for n in range(0, count, SHARD)],
        origin={"model": "synthetic"}, prompts=ed.read_prompts(prompts).to_records(),
    )  # fmt: skip
    store, generator = Store(folder, manifest), torch.Generator().manual_seed(0)
    store.claim()
    for number, members in enumerate(manifest.shards):
        noise = torch.randn(len(members), WIDTH, generator=generator).bfloat16()
        shard = {n: noise[torch.randperm(len(noise), generator=generator)] for n in range(LAYERS)}
        shard[SIGNAL_LAYER][::2, 0] += 2
        store.write(number, shard)


def probe(folder: Path) -> tuple[float, str]:
    resource.setrlimit(resource.RLIMIT_DATA, (ALLOWED, ALLOWED))
    seconds, found = timed(lambda: ed.probe(ed.load_activations(folder)))
    if found.layer != SIGNAL_LAYER:
        raise SystemExit("The probe missed the planted layer.")
    return seconds, f"AUROC {found.auroc:.3f}"


def measured(work, folder: Path, *arguments) -> dict:
    seconds, found = work(folder, *arguments)
    status = Path("/proc/self/status").read_text()
    return {
        "Store": f"{sum(path.stat().st_size for path in folder.iterdir()) / 1e9:.2f} GB",
        "Time": f"{seconds:.0f} s",
        "Peak memory": f"{int(status.split('VmHWM:')[1].split()[0]) * 1024 / 1e9:.2f} GB",
        "Result": found,
    }


def rows(given) -> Iterator[dict]:
    for work, full in ((capture, given.captured), (probe, given.probed)):
        for count in (full // 10, full) if full else ():
            fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            with tempfile.TemporaryDirectory(dir=given.scratch) as folder, fresh:
                if work is probe:
                    synthesize(Path(folder), count)
                arguments = (count, given.model) if work is capture else ()
                found = fresh.submit(measured, work, Path(folder), *arguments).result()
            yield {"Work": work.__name__, "Prompts": count} | found


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("--captured", type=int, default=20_000)
    parser.add_argument("--probed", type=int, default=100_000)
    parser.add_argument("--scratch", type=Path)
    table("Scale", rows(parser.parse_args()))
