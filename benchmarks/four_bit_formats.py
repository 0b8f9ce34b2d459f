"""Times each 4-bit checkpoint format against `--quantization int4`, in alternating rounds with no host.

python benchmarks/four_bit_formats.py [--model ID_OR_FOLDER] [--formats gptq nvfp4 ...] [--rounds 3]
    [--write FOLDER] [ROWSxPROMPTxOUTPUT ...]

The formats have dummy weights in the model's shapes, with a 16-bit head. `--write` only makes a model folder
for each, which `ninelives serve FOLDER/FORMAT --load-format dummy` serves.
"""

import argparse
import json
import shutil
import statistics
import tempfile
from itertools import count
from pathlib import Path
from typing import Any

from runner import WORKLOADS, local_folder, time_steps, worker_spec

from ninelives.gpu.worker.startup import start as start_worker

GROUP_SIZE = 64  # the usual 128 does not divide SmolLM2-360M's width


def compressed_tensors(layout: str, **weights: Any) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group"} | weights}
    config = {"format": layout, "config_groups": {"group_0": group}, "ignore": ["lm_head"]}
    return {"quant_method": "compressed-tensors"} | config


FORMATS: dict[str, dict[str, Any]] = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP_SIZE},
    "gptq-act-order": {"quant_method": "gptq", "bits": 4, "group_size": GROUP_SIZE, "desc_act": True},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP_SIZE, "version": "gemm"},
    "compressed-tensors": compressed_tensors("pack-quantized", group_size=GROUP_SIZE),
    "mxfp4": compressed_tensors("mxfp4-pack-quantized", type="float", group_size=32),
    "nvfp4": compressed_tensors("nvfp4-pack-quantized", type="float", group_size=16, strategy="tensor_group"),
}


def write_model(source: str, name: str, parent: Path) -> str:
    """Copy all but the weights, and declare the format in config.json."""
    folder = parent / name
    folder.mkdir(parents=True, exist_ok=True)
    for file in Path(source).glob("*.json"):
        if "safetensors" not in file.name:
            shutil.copyfile(file, folder / file.name)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": FORMATS[name]}))
    return str(folder)


class Worker:
    def __init__(self, folder: str, shapes: list[tuple[int, ...]], quantization: str | None = None) -> None:
        settings = {"kernels": "cpu", "dtype": "bfloat16", "load_format": "dummy"}
        self._spec, self._epochs = worker_spec(folder, shapes, quantization, **settings), count()
        self._runner, _ = start_worker(self._spec, lambda done, total: None)

    def seconds(self, shape: tuple[int, ...]) -> float:
        return sum(time_steps(self._runner, self._spec, next(self._epochs), *shape))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", type=Path)
    options = parser.parse_args()
    source = local_folder(options.model)
    if options.write:
        print(*(write_model(source, name, options.write) for name in options.formats), sep="\n")
        return
    shapes = {workload: tuple(map(int, workload.split("x"))) for workload in options.workloads}
    int4 = Worker(source, list(shapes.values()), "int4")
    for name in options.formats:
        with tempfile.TemporaryDirectory() as parent:
            other = Worker(write_model(source, name, Path(parent)), list(shapes.values()))
        speeds = {
            workload: statistics.median(
                int4.seconds(shape) / other.seconds(shape) for _ in range(options.rounds)
            )
            for workload, shape in shapes.items()
        }
        print(json.dumps({"format": name} | {key: round(one, 2) for key, one in speeds.items()}), flush=True)


if __name__ == "__main__":
    main()
