"""Prints an array of a checkpoint, with no help from keel: read_checkpoint.py FOLDER TENSOR"""

import json
import math
import sys
from pathlib import Path

import numpy
import safetensors
from numpy.typing import NDArray


# [read]
def read_array(folder: Path, name: str, field: str = "weights") -> NDArray[numpy.float32]:
    model = json.loads((folder / "manifest.json").read_text())["models"][0]
    shape = next(t["shape"] for t in model["tensors"] if t["names"][0] == name)
    values = numpy.empty(math.prod(shape), numpy.float32)
    for shard in model["shards"]:
        with safetensors.safe_open(folder / shard["file"], "numpy") as file:
            for key in file.keys():
                array, _, offset = key.rpartition("@")
                if array == f"{name}/{field}":
                    piece = file.get_tensor(key)
                    values[int(offset) : int(offset) + len(piece)] = piece
    return values.reshape(shape)


# [end]

if __name__ == "__main__":
    print(read_array(Path(sys.argv[1]), sys.argv[2]))
