"""Whole models from transformers, with random weights: PyTorch against kgen.convert.

    python benchmarks/models.py --dump layers.json     # their layers, for `kgen tune --file`; needs no GPU
    python benchmarks/models.py [hifigan dac wav2vec2 train whisper encodec resnet] [--compile] [--explain]

Each job has its own process. All prepare at once and print their errors, then take turns to print their times.
With an empty cache, most of the wait is compiling: about 50 kernels a job.
"""

import argparse
import copy
import faulthandler
import json
import multiprocessing
import multiprocessing.connection
import os
import statistics
import sys
import time
import traceback
from contextlib import suppress
from functools import partial
from threading import BrokenBarrierError

import torch

import kgen
from kgen.nn.inspection import layer_calls
from kgen.ops.pytorch import tf32_allowed
from kgen.problems.files import write_layers

TIMED = ("hifigan", "dac", "wav2vec2")
SHAPES = {  # the real input, and one that a CPU can run
    "hifigan": ((8, 501, 80), (1, 3, 80)),
    "dac": ((4, 1024, 431), (1, 1024, 2)),
    "wav2vec2": ((8, 160001), (1, 800)),
    "train": ((16, 32, 80), (1, 3, 80)),
    "whisper": ((4, 80, 3000), (1, 80, 3000)),
    "encodec": ((4, 1, 72000), (1, 1, 2560)),
    "resnet": ((32, 3, 224, 224), (2, 3, 32, 32)),
}


def build(name, dtype, device, tiny=False):
    """The model and its input."""
    import transformers as hf

    models = {
        "hifigan": lambda: hf.SpeechT5HifiGan(hf.SpeechT5HifiGanConfig()),
        "dac": lambda: hf.DacModel(hf.DacConfig()).decoder,
        "wav2vec2": lambda: hf.Wav2Vec2Model(hf.Wav2Vec2Config(num_hidden_layers=1)).feature_extractor,
        "whisper": lambda: hf.WhisperModel(hf.WhisperConfig()).encoder,
        "encodec": lambda: hf.EncodecModel(hf.EncodecConfig()),
        "resnet": lambda: hf.ResNetModel(hf.ResNetConfig()),
    }
    torch.manual_seed(0)
    with torch.device(device):
        model, x = models["hifigan" if name == "train" else name](), torch.randn(SHAPES[name][tiny])
    if name == "train":
        model.apply_weight_norm()
    if name == "encodec":  # its random codebooks are all zeros, and would hide the encoder's output
        model = torch.nn.Sequential(model.encoder, model.decoder)
    return model.to(device, dtype).train(name == "train"), x.to(dtype)


def output(model, x):
    y = model(x)
    return y if isinstance(y, torch.Tensor) else y[0]


def relative_error(got, expected):
    return float(f"{(got.float() - expected).norm() / expected.norm():.2e}")


def milliseconds(runs, device, rounds=5):
    """The median wall time of each function, in turns."""
    times = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            torch.get_device_module(device).synchronize()
            start = time.perf_counter()
            for _ in range(3):
                run()
            torch.get_device_module(device).synchronize()
            times[name].append((time.perf_counter() - start) * 1000 / 3)
    return {name: round(statistics.median(each), 3) for name, each in times.items()}


def inference(name, dtype, variants, options):
    """Errors are against the same weights in full float32."""
    original, x = build(name, dtype, options.device, options.tiny)
    converted = kgen.convert(copy.deepcopy(original))
    torch.set_grad_enabled(False)
    with tf32_allowed(False):
        expected = output(copy.deepcopy(original).float(), x.float())
    runs = {}
    for variant in variants:
        model = converted if variant.startswith("kgen") else original
        runs[variant] = partial(output, torch.compile(model, fullgraph=True) if "compiled" in variant else model, x)
    facts = {"error": {variant: relative_error(run(), expected) for variant, run in runs.items()}}
    return runs, facts | (origins(converted, x, options) if "kgen" in variants else {})


def training(name, dtype, variants, options):
    """A step is forward, backward and fused AdamW."""
    original, x = build(name, dtype, options.device, options.tiny)
    models = {"torch": original, "kgen": kgen.convert(copy.deepcopy(original))}
    gradients = [torch.autograd.grad(model(x).sum(), list(model.parameters())) for model in models.values()]
    expected, got = (torch.cat([gradient.flatten() for gradient in each]) for each in gradients)
    facts = {"gradient_difference": relative_error(got, expected)} | origins(models["kgen"], x, options, backward=True)
    runs = {}
    for variant, model in models.items():
        runs[variant] = training_step(model, x)
        runs[variant]()
        if x.is_cuda:
            runs[f"{variant} graph"] = captured(training_step(copy.deepcopy(model), x))
    return runs, facts


def training_step(model, x):
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True, capturable=x.is_cuda)

    def step():
        optimiser.zero_grad()
        (model(x) - 0.1).abs().mean().backward()
        optimiser.step()

    return step


def captured(step):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(), step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    graph.step = step  # keeps the model and the optimiser alive
    return graph.replay


def origins(model, x, options, backward=False):
    """How many layers ran on kernels of each origin, or on PyTorch for each reason."""
    explanation = kgen.explain(model, x, backward=backward)
    if options.explain:
        print(explanation, flush=True)
    reasons = [row.why.split(" for the nearby")[0] for row in explanation.rows]
    return {"layers": {reason: reasons.count(reason) for reason in sorted(set(reasons))}}


def progress(message):
    print(time.strftime("%X"), message, file=sys.stderr, flush=True)


def run_job(job, options, prepared, turn):
    name, dtype, variants = job
    row, runs, start = {"model": name, "dtype": str(dtype).removeprefix("torch.")}, {}, time.perf_counter()
    faulthandler.enable()
    torch.set_num_threads(1)
    progress(f"preparing {name} in {dtype}: {', '.join(variants)}")
    try:
        runs, facts = (training if name == "train" else inference)(name, dtype, variants, options)
        facts["prepared_s"] = round(time.perf_counter() - start, 1)
    except Exception:
        facts = {"failed": traceback.format_exc()[-2000:]}
    print(json.dumps(row | facts), flush=True)
    with suppress(BrokenBarrierError):
        prepared.wait(options.wait)
    if prepared.broken:
        row["warning"] = "timed while another job was still preparing"
    turn.acquire(timeout=30)
    progress(f"timing {name}")
    try:
        row["ms"] = milliseconds(runs, options.device, 1 if options.tiny else 5)
    finally:
        print(json.dumps(row), flush=True)
        turn.release()
    sys.exit("failed" in facts)


def jobs(options):
    for name in options.models:
        for dtype in options.dtypes if name in TIMED else [torch.float32]:
            yield name, dtype, ("torch", "kgen")
            if name in TIMED:
                yield from ((name, dtype, (f"{side} compiled",)) for side in options.compile)


def dump(options):
    entries = []
    for name, dtype, variants in jobs(options):
        if len(variants) == 2:
            model, x = build(name, dtype, "cpu" if name == "encodec" else "meta", options.tiny)  # it reads a buffer
            entries += layer_calls(model, x, backward=name == "train")
    write_layers(options.dump, entries)
    print(f"{len(entries)} entries in {options.dump}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(SHAPES)}; all by default")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="both by default")
    parser.add_argument("--compile", nargs="?", choices=["kgen", "torch", "both"], const="both", help="also compiled")
    parser.add_argument("--explain", action="store_true", help="print kgen.explain for each model")
    parser.add_argument("--dump", metavar="FILE", help="write the models' layers, and time nothing")
    parser.add_argument("--wait", type=float, default=180, help="seconds that a ready job waits for the others")
    parser.add_argument("--tiny", action="store_true", help="small inputs, to try this script on a CPU")
    options = parser.parse_args()
    options.models = options.models or list(SHAPES)
    if unknown := set(options.models) - set(SHAPES):
        parser.error(f"no such model: {', '.join(unknown)}")
    options.dtypes = [getattr(torch, name) for name in ([options.dtype] if options.dtype else ["float32", "bfloat16"])]
    options.compile = {None: [], "both": ["torch", "kgen"]}.get(options.compile, [options.compile])
    options.device = "cuda" if torch.cuda.device_count() else "cpu"
    if options.dump:
        return dump(options)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    context, todo = multiprocessing.get_context("spawn"), list(jobs(options))
    shared = (options, context.Barrier(len(todo)), context.Lock())
    processes = [context.Process(target=run_job, args=(job, *shared)) for job in todo]
    for process in processes:
        process.start()
    running = {process.sentinel: (process, job) for process, job in zip(processes, todo, strict=True)}
    while running:
        for sentinel in multiprocessing.connection.wait(list(running)):
            process, job = running.pop(sentinel)
            process.join()
            if process.exitcode:
                progress(f"{job} ended with exit code {process.exitcode}")
            if process.exitcode and process.exitcode < 0:
                shared[1].abort()  # it will never be ready
    sys.exit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main()
