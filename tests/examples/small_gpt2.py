"""Writes a seeded GPT-2 whose weights are large enough for its output to depend on its input."""

import json
import random
import struct

WIDTH = 128


def small_gpt2(folder, vocabulary=256, blocks=(0, 1), scaled: bool = False):
    shapes = {"wte.weight": [vocabulary, WIDTH], "wpe.weight": [64, WIDTH]}
    layers = {"ln_f": [WIDTH]}
    for block in blocks:
        layers |= {
            f"h.{block}.ln_1": [WIDTH],
            f"h.{block}.attn.c_attn": [WIDTH, 3 * WIDTH],
            f"h.{block}.attn.c_proj": [WIDTH, WIDTH],
            f"h.{block}.ln_2": [WIDTH],
            f"h.{block}.mlp.c_fc": [WIDTH, 4 * WIDTH],
            f"h.{block}.mlp.c_proj": [4 * WIDTH, WIDTH],
        }
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    if scaled:
        shapes["wpe.weight_scale"] = [1]

    generator = random.Random(1)
    header, data = {}, b""
    for name, shape in shapes.items():
        count = shape[0] * (shape[1] if len(shape) == 2 else 1)
        centre = 1 if "ln_" in name and name.endswith("weight") else 0
        values = (centre + 0.3 * (generator.random() - 0.5) for _ in range(count))
        start, data = len(data), data + struct.pack(f"<{count}f", *values)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    path = folder / f"gpt2-{vocabulary}-{blocks[-1]}.safetensors"
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path
