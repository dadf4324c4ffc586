"""Python runs this at its start, so every process under scripts/simulate.py gets the card when it imports torch."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType


class _Torch(SourceFileLoader):
    @classmethod
    def find_spec(cls, name: str, *_: object) -> ModuleSpec | None:
        if spec := PathFinder.find_spec(name) if name == "torch" else None:
            spec.loader = cls(name, str(spec.origin))
        return spec

    def exec_module(self, module: ModuleType) -> None:
        from no_gpu.driver import Driver

        folder = Path(os.environ["SIMULATED_CARD"])
        os.environ["TRITON_INTERPRET"] = "1"
        os.environ["TORCH_DISABLE_NATIVE_JIT"] = "1"  # torch has room for one Python kernel an operator, and it is ours
        driver = Driver(folder, folder / "cache")
        super().exec_module(module)
        from no_gpu.simulation import simulate

        simulate(driver)


sys.meta_path.insert(0, _Torch)
