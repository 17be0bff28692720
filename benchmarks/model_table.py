"""Rewrites the tables of whole models in README.md and docs/performance.md from the stored results.

python benchmarks/model_table.py
"""

import json
import re
from pathlib import Path

from whole_models import CASES, GROUPS

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks/results/models.json"
HEADLINES = {
    "hifigan bfloat16": "HiFi-GAN, bfloat16",
    "hifigan_b1 float16": "HiFi-GAN at batch 1, float16",
    "dac_decoder float32": "DAC's decoder, float32",
    "wav2vec2_features bfloat16": "Wav2Vec2's feature extractor, bfloat16",
    "bigvgan_blocks float32": "BigVGAN's blocks, float32",
    "resnet50 float16": "ResNet-50, float16",
    "mobilenetv2 float16": "MobileNetV2, float16",
    "hifigan train": "HiFi-GAN, forward and backward",
    "dac_decoder train": "DAC's decoder, forward and backward",
}
HEADER = '| Model | Eager | `kgen.enable()` | `torch.compile` | `backend="kgen"` | Over PyTorch\'s best |\n'
WAYS = ("eager", "enable", "compile", "kgen")


def table(labels: dict[str, str]) -> str:
    times = {(row["model"], row["way"]): row["ms"] for row in json.loads(RESULTS.read_bytes()) if "ms" in row}
    lines = [HEADER, "|---|---:|---:|---:|---:|---:|\n"]
    for name, label in labels.items():
        found = eager, _, inductor, ours = [times.get((name, way)) for way in WAYS]
        if not any(found):
            continue
        cells = [f"{ms:#.3g}" if ms else "" for ms in found]
        gain = f"{min(eager, inductor) / ours:.2f}x" if inductor and ours else ""
        lines.append(f"| {label} | {' | '.join(cells)} | {gain} |\n")
    return "".join(lines)


def pages() -> dict[Path, str]:
    """Each page as it should be."""
    names = [name for group in ("audio", "train", "others", "images", "image_training") for name in GROUPS[group]]
    every = {name: f"{name}, {'x'.join(map(str, CASES[name].shape))}" for name in names}
    return {
        path: re.sub(re.escape(HEADER) + r"(?:\|.*\n)*", table(labels), path.read_text("utf-8"))
        for path, labels in ((ROOT / "README.md", HEADLINES), (ROOT / "docs/performance.md", every))
    }


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, "utf-8")
