"""Compiles samples' kernels for a GPU that is not here, in a process of their own."""

import dataclasses
import functools
import gc
import os
import re
import shutil
import subprocess
import sys
from importlib import util
from pathlib import Path

_SAMPLE = "\nsample: "


def ptx_of(names, card, compiled_as=None):
    """Each sample's kernels. They have `card`'s tiles, whatever they are compiled as."""
    # With a folder to dump to, Mosaic would spend half of its time on other dumps.
    settings = os.environ | {"MOSAIC_GPU_DUMP_PTX": "1", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", __name__, card, compiled_as or card, *names]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, env=settings, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    parts = (part.split("\n", 1) for part in done.stdout.split(_SAMPLE)[1:])
    kernels = {name: re.split(r"(?m)^(?=\.version )", text)[1:] for name, text in parts}
    assert sorted(kernels) == sorted(names) and all(kernels.values())
    return kernels


def kernel_around(decoder, architecture):
    """The smallest kernel that runs a weight decoder's assembly and keeps its 32 results."""
    inputs = (f"ld.param.b32 r{32 + i}, [in+{4 * i}];" for i in range(3))
    outputs = (f"st.global.b32 [at+{4 * i}], r{i};" for i in range(32))
    lines = [
        f".version 8.0\n.target {architecture}\n.address_size 64",
        ".visible .entry decode(.param .b64 out, .param .align 4 .b8 in[12]) {",
        ".reg .b32 r<35>; .reg .b64 at; ld.param.b64 at, [out];",
        *(*inputs, decoder.replace("$", "r"), *outputs),
        "ret; }",
    ]
    return "\n".join(lines)


def spilled_bytes(ptx, architecture, optimised=True):
    """Fails if `ptxas` refuses the kernel."""
    wheels = (Path(root) for root in util.find_spec("nvidia").submodule_search_locations)
    tool = next((one for root in wheels for one in root.glob("*/bin/ptxas")), shutil.which("ptxas"))
    level = "-O3" if optimised else "-O1"  # That takes less time than -O0.
    flags = ["-v", f"-arch={architecture}", level, "-o", os.devnull]
    done = subprocess.run([tool, *flags, "-"], input=ptx, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return int(re.search(r"(\d+) bytes spill stores", done.stderr)[1])


def main(card, compiled_as, *names):
    gc.set_threshold(50_000)  # As in conftest.py.
    import jax

    from jaxinfer.planning.absent import absent_devices
    from jaxinfer.planning.cards import find_card
    from pallas_kernels.check.samples import samples

    target = find_card(card).target
    # A Spark's programs need an Arm host to compile on, and its kernels do not.
    (device,) = absent_devices(dataclasses.replace(find_card(compiled_as), integrated=False))
    there = jax.sharding.SingleDeviceSharding(device)
    for sample in (sample for sample in samples(every=True) if sample.name in names):
        print(_SAMPLE + sample.name, flush=True)
        types = jax.eval_shape(functools.partial(sample.inputs, target))
        run = jax.jit(functools.partial(sample.run, target, sample.sequences))
        run.lower(*jax.tree.map(lambda x: x.update(sharding=there), types)).compile()


if __name__ == "__main__":
    main(*sys.argv[1:])
