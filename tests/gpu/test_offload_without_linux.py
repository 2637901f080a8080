"""Offloading with what Windows lacks taken away, and reflinks where a file system has them."""

import mmap
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from against_stock import llama, tokens
from offloaded_models import bytes_at, layers

import fxpasses
from fxpasses.runtime.stores import disk, linux

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("own_runtime")]
AS_ON_WINDOWS = """
import ctypes, mmap, os, sys, warnings
import torch
torch.ones(1).cuda()

load = ctypes.CDLL.__init__
def only_by_name(library, name, *args, **kwargs):
    load(library, os.fspath(name), *args, **kwargs)
ctypes.CDLL.__init__ = only_by_name
for name in "pread preadv pwrite posix_fallocate posix_fadvise O_DIRECT fork".split():
    delattr(os, name)
for name in [each for each in dir(mmap) if each.startswith(("MADV_", "MAP_", "PROT_"))]:
    delattr(mmap, name)
for name in ["triton", "fcntl", *(each for each in sys.modules if each.startswith("triton."))]:
    sys.modules[name] = None

import fxpasses
from against_stock import llama, tokens
from offloaded_models import bytes_at, inputs_for, layers, resident_and_offloaded, transformer

warnings.simplefilter("ignore")
x = torch.randn(2, 512, device="cuda", dtype=torch.bfloat16)
for options in ({"compress": True}, {"max_pinned_bytes": "4MiB"}):
    models = resident_and_offloaded(layers(24, 512).bfloat16().requires_grad_(), 0.3, **options)
    for model in models:
        model(x).sum().backward(), torch.optim.AdamW(model.parameters()).step()
    assert torch.equal(models[0](x), models[1](x))
assert bytes_at(model, "disk") and bytes_at(model, "pinned")
del models, model
with torch.no_grad():
    resident, model = resident_and_offloaded(transformer("mixtral", intermediate_size=256))
    assert torch.equal(resident(**(inputs := inputs_for("mixtral"))).logits, model(**inputs).logits)
"""


def test_a_model_runs_and_trains_with_neither_linuxs_calls_nor_triton():
    pytest.importorskip("transformers")
    done = subprocess.run(
        [sys.executable, "-c", AS_ON_WINDOWS], cwd=Path(__file__).parents[1], capture_output=True
    )
    assert not done.returncode, done.stderr.decode()


@pytest.fixture
def written(monkeypatch):
    """Stands in for a file system with reflinks, and lists the sizes that are written all the same."""
    sizes, write = [], disk.DiskFile.write

    def clone_range(descriptor, request, arguments):
        source, source_offset, nbytes, offset = struct.unpack("qQQQ", arguments)
        assert not any(each % mmap.PAGESIZE for each in (source_offset, nbytes, offset))
        os.pwrite(descriptor, os.pread(source, nbytes, source_offset), offset)

    monkeypatch.setattr(linux, "_ioctl", lambda: clone_range)
    monkeypatch.setattr(disk.DiskFile, "write", lambda *args: (sizes.append(len(args[2])), write(*args)))
    return sizes


@pytest.mark.skipif(not os.path.exists("/proc/self/pagemap"), reason="nothing tells which pages were written")
@pytest.mark.parametrize("max_pinned_bytes", [0, "4MiB"])
def test_a_checkpoint_is_shared_and_not_written_again(max_pinned_bytes, written, tmp_path):
    resident, model, x = layers(12, 512), layers(12, 512), torch.randn(2, 512, device="cuda")
    safetensors.torch.save_file(resident.state_dict(), path := tmp_path / "model.safetensors")
    model.load_state_dict(safetensors.torch.load_file(path), assign=True)
    for each in (resident, model):
        each[-2][0].weight[100].zero_()  # so that this one is no longer the file's
    fxpasses.offload(model, "3MiB", max_pinned_bytes)
    path.write_bytes(b"")
    assert sum(written) < 1.2 * 2**20 and bytes_at(model, "disk") > 6 * 2**20
    for _ in range(2):
        assert torch.equal(model(x), resident.cuda()(x))
        for weight in (*model.parameters(), *resident.parameters()):
            weight.mul_(0.5)


@pytest.mark.skipif(not os.path.exists("/proc/self/pagemap"), reason="nothing tells which pages were written")
@pytest.mark.parametrize("max_pinned_bytes", [0, "4MiB"])
@torch.no_grad()
def test_a_loaders_checkpoint_is_shared_too(max_pinned_bytes, written, tmp_path):
    resident = llama(hidden_size=256, intermediate_size=512, num_hidden_layers=16)
    resident.save_pretrained(tmp_path)
    before = fxpasses.testing.link_bytes()
    with fxpasses.offload_on_load("4MiB", max_pinned_bytes):
        model = type(resident).from_pretrained(tmp_path, device_map="auto")
    (tmp_path / "model.safetensors").write_bytes(b"")
    downloaded = fxpasses.testing.link_bytes()[1] - before[1]
    assert sum(written) + downloaded < 0.4 * bytes_at(model, "disk")
    for _ in range(2):
        assert torch.equal(model(tokens()).logits, resident.cuda()(tokens()).logits)
        for weight in (*model.parameters(), *resident.parameters()):
            weight.mul_(0.5)
