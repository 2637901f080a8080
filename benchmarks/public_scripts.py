"""Runs the scripts of pytorch/examples, unmodified, under `fxpasses check`, on tiny random datasets.

    git clone https://github.com/pytorch/examples && python -m benchmarks.public_scripts examples [NAME ...]

They need torchvision, requests and six. The clone is copied first, and stays as it is.
"""

import json
import random
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

TWO_RANKS = "--devices 2 -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
TINY_LM = "--accel --data ../data/text --epochs 1 --emsize 8 --nhid 8 --batch_size 2"
# The folder, and what follows `fxpasses check --json`.
SCRIPTS = {
    "mnist": ("mnist", "main.py --epochs 1 --save-model"),
    "mnist-rnn": ("mnist_rnn", "main.py --epochs 1 --accel"),
    "forward-forward": ("mnist_forward_forward", "main.py --epochs 3"),
    "siamese": ("siamese_network", "main.py --epochs 1"),
    "vae": ("vae", "main.py --epochs 1 --batch-size 10"),
    "dcgan": (
        "dcgan",
        "--devices 2 main.py --accel --ngpu 2 --dataset folder --dataroot ../data/val --ngf 4 --ndf 4",
    ),
    "imagenet": ("imagenet", "main.py ../data -a shufflenet_v2_x0_5 --epochs 1 -b 2 -j 1"),
    "super-resolution": (
        "super_resolution",
        "main.py --accel --upscale_factor 4 --batchSize 2 --nEpochs 1 --threads 1",
    ),
    "gat": ("gat", "main.py --epochs 2 --val-every 1 --hidden-dim 2 --num-heads 1"),
    "lstm-model": ("word_language_model", f"main.py {TINY_LM}"),
    "transformer-model": ("word_language_model", f"main.py {TINY_LM} --model Transformer"),
    "generate": ("word_language_model", "generate.py --accel --data ../data/text --words 5"),
    "single-gpu": ("distributed/ddp-tutorial-series", "single_gpu.py 1 1 --batch_size 256"),
    "multigpu": ("distributed/ddp-tutorial-series", "--devices 2 multigpu.py 1 1 --batch_size 256"),
    "multigpu-torchrun": (
        "distributed/ddp-tutorial-series",
        f"{TWO_RANKS} multigpu_torchrun.py 1 1 --batch_size 256",
    ),
    "ddp": ("distributed/ddp", f"{TWO_RANKS} example.py"),
    "fsdp2": ("distributed/FSDP2", f"{TWO_RANKS} example.py --mixed-precision --explicit-prefetching"),
    "tensor-parallel": ("distributed/tensor_parallelism", f"{TWO_RANKS} tensor_parallel_example.py"),
    "sequence-parallel": ("distributed/tensor_parallelism", f"{TWO_RANKS} sequence_parallel_example.py"),
}


def write_datasets(root: Path) -> None:
    for folder in ("data", "mnist_forward_forward/data"):
        for part in ("train", "t10k"):
            _write_digits(root / folder / "MNIST/raw", part)
    for folder in (
        "data/train/a",
        "data/val/a",
        *(f"super_resolution/dataset/BSDS300/images/{part}" for part in ("train", "test")),
    ):
        (root / folder).mkdir(parents=True)
        for number in range(4):
            Image.fromarray(np.random.randint(256, size=(256, 256, 3), dtype=np.uint8)).save(
                root / folder / f"{number}.jpg"
            )
    (root / "data/text").mkdir()
    for part in ("train", "valid", "test"):
        (root / f"data/text/{part}.txt").write_text(" ".join(random.choices("abcdefgh", k=150)))
    papers = range(1700)
    (root / "gat/cora").mkdir()
    (root / "gat/cora/cora.content").write_text("".join(f"{n} 1 {n % 2} topic{n % 3}\n" for n in papers))
    (root / "gat/cora/cora.cites").write_text("".join(f"{n} {n // 2}\n" for n in papers))


def _write_digits(folder: Path, part: str, count: int = 40) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    images = struct.pack(">4i", 0x803, count, 28, 28) + random.randbytes(count * 28 * 28)
    (folder / f"{part}-images-idx3-ubyte").write_bytes(images)
    labels = struct.pack(">2i", 0x801, count) + bytes(number % 10 for number in range(count))
    (folder / f"{part}-labels-idx1-ubyte").write_bytes(labels)


def is_clean(name: str, root: Path) -> bool:
    folder, arguments = SCRIPTS[name]
    command, start = (
        [sys.executable, "-m", "fxpasses", "check", "--json", *arguments.split()],
        time.monotonic(),
    )
    done = subprocess.run(command, cwd=root / folder, capture_output=True, text=True, check=False)
    report = json.loads(done.stdout)
    verdict = report["error"] or (f"{len(report['hazards'])} hazards" if report["checked"] else "unchecked")
    print(
        f"{name:20}{verdict}, {len(report['slowdowns'])} slow lines, {time.monotonic() - start:.0f} s",
        flush=True,
    )
    if done.returncode:
        print(done.stderr[-3000:], json.dumps(report["hazards"], indent=1), flush=True)
    return report["checked"] and not done.returncode


def main(clone: str, *names: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        root = shutil.copytree(clone, Path(folder, "examples"))
        write_datasets(root)
        return 0 if all([is_clean(name, root) for name in names or SCRIPTS]) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
