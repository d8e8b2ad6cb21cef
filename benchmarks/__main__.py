import argparse
import os
import platform
from importlib.metadata import version

import torch
import transformers

from benchmarks.attribution import ig
from benchmarks.costs import busy, groups, prefix, store
from benchmarks.extraction import forced, long, scale, short, stock
from benchmarks.generation import generate
from benchmarks.harness import CUDA, DTYPE
from benchmarks.monitoring import monitor, scorer
from benchmarks.serving import plugin, serve
from benchmarks.sweep import large, sweep
from benchmarks.thinker import smollm3, thinker
from benchmarks.workloads import HOME

EVERY = (
    short,
    long,
    stock,
    forced,
    prefix,
    scale,
    store,
    ig,
    sweep,
    large,
    busy,
    generate,
    thinker,
    smollm3,
    monitor,
    scorer,
    plugin,
    serve,
    groups,
)
SECTIONS = {section.__name__: section for section in EVERY}
PACKAGES = ("torch", "transformers", "nnsight", "transformer-lens", "lmprobe", "captum", "scikit-learn")

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Measure probekit beside its peers.")
parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
names = parser.parse_args().sections or list(SECTIONS)
if unknown := set(names) - set(SECTIONS):
    parser.error(f"there is no section {unknown.pop()}")

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
HOME.mkdir(parents=True, exist_ok=True)
processor = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"
print(torch.cuda.get_device_name() if CUDA else processor, f"{torch.get_num_threads()} threads", DTYPE, sep=", ")
print(", ".join(f"{package} {version(package)}" for package in PACKAGES))
for name in names:
    print(f"\n{name}", flush=True)
    SECTIONS[name]()
