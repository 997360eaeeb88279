"""A server that forks ranks imports this module first, so that no rank spends seconds on imports."""

import gc
import importlib

gc.disable()  # Imports make little garbage, and looking for it takes a quarter of their time.
for name in ["torch._dynamo", "torch.distributed.tensor", "tests.reference"]:
    importlib.import_module(name)
gc.enable()
gc.freeze()  # Or each rank would copy all of these objects, just to look for garbage among them.
