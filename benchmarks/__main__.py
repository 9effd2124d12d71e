"""Run every benchmark, or the named ones: `python -m benchmarks contract freeze`."""

import importlib
import pkgutil
import platform
import sys

import torch

import benchmarks

names = [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]
names = [name for name in names if not name.startswith("_")]
if unknown := set(sys.argv[1:]) - set(names):
    sys.exit(f"no benchmark named {', '.join(sorted(unknown))}; choose from {', '.join(names)}")

print(f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}")
for name in sys.argv[1:] or names:
    importlib.import_module(f"benchmarks.{name}").main()
