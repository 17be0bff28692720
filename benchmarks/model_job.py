"""One model, run one way, in a process of its own. models.py calls its methods, and collects what they return."""

import copy
import json
import random
import statistics
import tempfile
import time
import warnings
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import torch
from whole_models import CASES, PYTORCH_WAYS

import kgen
import kgen.compile  # registers the backend where kgen is not installed
from kgen.nn.passes import KernelWarning
from kgen.problems.pytorch import tf32_allowed
from kgen.selection import background

TIMED_SECONDS = 0.3
NEW_LENGTHS = 100  # that are timed
GPU_CLOCKS_PER_SECOND = 2e9  # at most
LAUNCH_EVENTS, GPU_EVENTS = ("cuda_runtime", "cuda_driver"), ("kernel", "gpu_memcpy", "gpu_memset")


class Job:
    def __init__(self, name, way, device, tiny):
        self.case, self.way, self.device, self.tiny = CASES[name], way, device, tiny
        self.trains = name.endswith("train")
        self.dtype = torch.float32 if self.trains else getattr(torch, name.split()[-1])
        warnings.simplefilter("error", KernelWarning)  # PyTorch's op must not be timed in a failed kernel's place
        torch.manual_seed(0)
        self.layout = torch.channels_last if self.case.channels_last else torch.preserve_format
        self.model = self.case.build().to(device, self.dtype, memory_format=self.layout).train(self.trains)
        self.parameters = list(self.model.parameters())
        self.inputs = self.make_inputs(self.case.tiny_length if tiny else self.case.shape[self.case.length_axis])
        self.call = self.model
        torch.set_grad_enabled(self.trains)

    def make_inputs(self, length):
        shape = list(self.case.shape)
        shape[0], shape[self.case.length_axis] = min(shape[0], 2) if self.tiny else shape[0], length
        if self.tiny and len(shape) == 4:
            shape[3] = length
        made = (torch.randn(shape, device=self.device) for _ in range(self.case.inputs))
        return [each.to(self.dtype, memory_format=self.layout) for each in made]

    def autocast(self):
        return torch.autocast(self.device, torch.bfloat16) if self.trains else nullcontext()

    def run(self, inputs=None):
        with self.autocast():
            output = self.call(*(inputs or self.inputs))
        if self.trains:
            for parameter in self.parameters:
                parameter.grad = None
            output.float().square().mean().backward()
        return output

    def synchronize(self):
        torch.get_device_module(self.device).synchronize()

    def build(self):
        """Runs the model in float32 and in eager mode. That also loads cuDNN, which is then no part of compiling."""
        exact = copy.deepcopy(self.model).float()
        with tf32_allowed(False):
            output = exact(*(each.float() for each in self.inputs))
            if self.trains:
                output.square().mean().backward()
        self.exact = self.results(output, exact)
        # cuDNN keeps the first plan that it makes for a layer, so this must come before the first call.
        torch.backends.cudnn.benchmark = self.way in PYTORCH_WAYS and self.case.lengths is None
        self.eager = self.results(self.run(), self.model)
        return errors(self.eager, self.exact, "eager_{}")

    def compile(self):
        """`cpu_s` counts this process's threads, which include kgen's compilers but not Inductor's workers."""
        start, cpu_start = time.perf_counter(), time.process_time()
        if self.way in ("enable", "both"):
            kgen.enable()
        if self.way in ("compile", "kgen", "both"):
            backend = "inductor" if self.way == "compile" else "kgen"
            self.call = torch.compile(self.model, backend=backend, dynamic=self.case.lengths is not None)
        elif self.way == "package":
            program = torch.export.export(self.model, tuple(self.inputs))
            self.call = kgen.aoti_load_package(kgen.aoti_compile_and_package(program))
        elif self.way == "convert":
            self.call = kgen.convert(self.model)
        results = self.results(self.run(), self.model)
        self.synchronize()
        facts = {"first_call_s": round(time.perf_counter() - start, 1)}
        facts |= errors(results, self.exact, "{}") | errors(results, self.eager, "{}_from_eager")
        del results, self.exact, self.eager
        self.run()
        background.finish()  # kernels for other sizes would compile while it is timed
        if self.device == "cuda":
            torch.cuda.empty_cache()  # the other jobs share the GPU
        return facts | {
            "ready_s": round(time.perf_counter() - start, 1),
            "cpu_s": round(time.process_time() - cpu_start),
        }

    def results(self, output, model):
        gradients = {"gradient_error": [each.grad for each in model.parameters()]} if self.trains else {}
        return {"error": [output.detach()]} | gradients

    def wall_seconds(self, calls, inputs=None):
        self.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            self.run(inputs)
        self.synchronize()
        return (time.perf_counter() - start) / calls

    def time(self):
        """By the clock, and on the GPU with the host out of the way."""
        facts = {}
        self.run()
        once = self.wall_seconds(1)
        calls = 1 if self.tiny else max(min(round(TIMED_SECONDS / 5 / once), 50), 2)
        wall = statistics.median(self.wall_seconds(calls) for _ in range(5))
        if self.case.lengths:
            lengths = [4, 5] if self.tiny else random.Random(0).sample(self.case.lengths, NEW_LENGTHS)
            each_call = [self.wall_seconds(1, self.make_inputs(length)) for length in lengths]
            facts = {"same_length_ms": milliseconds(wall), "worst_ms": milliseconds(max(each_call))}
            wall = statistics.mean(each_call)
        if self.device == "cuda":
            facts["gpu_ms"] = milliseconds(min(self.gpu_seconds(once) for _ in range(3)))
        return {"ms": milliseconds(wall)} | facts

    def gpu_seconds(self, host_seconds):
        """The GPU spins until the host has queued the work."""
        calls = max(min(round(1e-3 / host_seconds), 8), 1)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int(1.5 * calls * host_seconds * GPU_CLOCKS_PER_SECOND))
        start.record()
        for _ in range(calls):
            self.run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / calls

    def tune(self, seconds):
        with self.autocast():
            kgen.tune(self.call, *self.inputs, backward=self.trains, budget=seconds)
        return {f"tuned_{name}": value for name, value in self.time().items()}

    def start_profiler(self):
        """Its first use takes seconds, which all jobs can spend at once."""
        with torch.profiler.profile():
            torch.ones(1, device=self.device)
        return {}

    def profile(self, count):
        """The kernels that take the most time, in µs, with how often each ran. kgen's go by their layers' names."""
        with torch.profiler.profile() as profiler:
            self.run()
            self.synchronize()
        with tempfile.NamedTemporaryFile(suffix=".json") as trace:
            profiler.export_chrome_trace(trace.name)
            events = json.loads(Path(trace.name).read_text())["traceEvents"]
        ranges = [
            event for event in events if event.get("name", "").startswith("kgen::") and event.get("cat") == "cpu_op"
        ]
        launched_at = {e["args"]["correlation"]: e["ts"] for e in events if e.get("cat") in LAUNCH_EVENTS}
        times, launches = Counter(), Counter()
        for kernel in (event for event in events if event.get("cat") in GPU_EVENTS):
            at = launched_at.get(kernel["args"]["correlation"], -1)
            name = next((e["name"] for e in ranges if e["ts"] <= at <= e["ts"] + e["dur"]), kernel["name"])
            times[name] += kernel["dur"]
            launches[name] += 1
        ours = sum(us for name, us in times.items() if name.startswith("kgen::"))
        top = [[round(us, 1), launches[name], name[:170]] for name, us in times.most_common(count)]
        return {
            "kernels": launches.total(),
            "kgen_us": round(ours),
            "other_us": round(times.total() - ours),
            "top": top,
        }


def errors(got, expected, name):
    return {name.format(kind): relative_error(got[kind], expected[kind]) for kind in expected}


def relative_error(got, expected):
    got, expected = (torch.cat([each.detach().float().flatten() for each in side]) for side in (got, expected))
    return float(f"{(got - expected).norm() / expected.norm():.2e}")


def milliseconds(seconds):
    return round(seconds * 1000, 4)
