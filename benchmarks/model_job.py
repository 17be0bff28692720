"""One model in one process, run in one or more ways. models.py calls a job's methods, and collects what they return."""

import copy
import random
import statistics
import time
import warnings
from collections import Counter, defaultdict
from contextlib import contextmanager, nullcontext

import torch
from whole_models import CASES, KGEN_WAYS

import kgen
import kgen.compile  # registers the backend where kgen is not installed
from kgen.nn import aten
from kgen.nn.passes import KernelWarning
from kgen.nn.profiled import gpu_work
from kgen.problems.pytorch import tf32_allowed
from kgen.selection import background

ROUND_SECONDS = 0.05
MOST_ERROR = 0.5  # eager mode's reaches 0.1 for MobileNetV2 under autocast
NEW_LENGTHS = 100  # that are timed
GPU_CLOCKS_PER_SECOND = 2e9  # at most


class Job:
    def __init__(self, name, device, tiny):
        self.case, self.device, self.tiny = CASES[name], device, tiny
        self.trains = name.endswith("train")
        self.dtype = torch.float32 if self.trains else getattr(torch, name.split()[-1])
        warnings.simplefilter("error", KernelWarning)  # PyTorch's op must not be timed in a failed kernel's place
        torch.manual_seed(0)
        self.layout = torch.channels_last if self.case.channels_last else torch.preserve_format
        self.model = self.case.build().to(device, self.dtype, memory_format=self.layout).train(self.trains)
        self.inputs = self.make_inputs(self.case.tiny_length if tiny else self.case.shape[self.case.length_axis])
        self.exact = None
        self.prepared = {}  # for each way, what to call and its parameters
        self.rounds = defaultdict(list)  # for each way, the seconds of a call in each round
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

    def run(self, way, inputs=None):
        call, parameters = self.prepared[way]
        with self.autocast():
            output = call(*(inputs or self.inputs))
        if self.trains:
            for parameter in parameters:
                parameter.grad = None
            output.float().square().mean().backward()
        return output

    def synchronize(self):
        torch.get_device_module(self.device).synchronize()

    @contextmanager
    def turn(self, way):
        """kgen's kernels are in the dispatcher only for its own ways, since they would slow PyTorch's down."""
        if way in ("enable", "both"):
            kgen.enable()
        try:
            yield
        finally:
            kgen.disable()
            aten.uninstall()

    def prepare(self, way):
        """Compiles, and compares the results with the model's in float32.

        `cpu_s` counts this process's threads, which include kgen's compilers but not Inductor's workers.
        """
        self.exact = self.exact or self.results_in_float32()
        # cuDNN keeps the first plan that it makes for a layer, so this must come before the first call.
        torch.backends.cudnn.benchmark = self.case.lengths is None
        start, cpu_start = time.perf_counter(), time.process_time()
        with self.turn(way):
            model = kgen.convert(copy.deepcopy(self.model)) if way == "convert" else self.model
            self.prepared[way] = self.compiled(way, model), list(model.parameters())
            results = self.results(self.run(way), model)
            self.synchronize()
            facts = {"first_call_s": round(time.perf_counter() - start, 1)}
            self.run(way)
        background.finish(spare=self.case.lengths is not None)  # or kernels would compile while it is timed
        facts |= {kind: relative_error(results[kind], exact) for kind, exact in self.exact.items()}
        if not facts["error"] < MOST_ERROR:
            raise ValueError(f"its output is wrong, so it is not timed: {facts}")
        del results
        if self.device == "cuda":
            torch.cuda.empty_cache()  # the other jobs share the GPU
        return facts | {"cpu_s": round(time.process_time() - cpu_start)}

    def compiled(self, way, model):
        if way == "package":
            return kgen.aoti_load_package(kgen.aoti_compile_and_package(torch.export.export(model, tuple(self.inputs))))
        if way in ("compile", "kgen", "both"):
            backend = "inductor" if way == "compile" else "kgen"
            return torch.compile(model, backend=backend, dynamic=self.case.lengths is not None)
        return model

    def results_in_float32(self):
        """This also loads cuDNN, which is then no part of compiling."""
        exact = copy.deepcopy(self.model).float()
        with tf32_allowed(False):
            output = exact(*(each.float() for each in self.inputs))
            if self.trains:
                output.square().mean().backward()
        return self.results(output, exact)

    def results(self, output, model):
        gradients = {"gradient_error": [each.grad for each in model.parameters()]} if self.trains else {}
        return {"error": [output.detach()]} | gradients

    def wall_seconds(self, way, calls, inputs=None):
        self.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            self.run(way, inputs)
        self.synchronize()
        return (time.perf_counter() - start) / calls

    def time_a_round(self, way):
        with self.turn(way):
            once = min(self.wall_seconds(way, 1) for _ in range(1 if self.rounds[way] else 2))
            calls = round(ROUND_SECONDS / min([once, *self.rounds[way]]))
            self.rounds[way].append(self.wall_seconds(way, 1 if self.tiny else max(min(calls, 50), 2)))
        return {}

    def times(self, way, prefix):
        """By the clock, from the rounds so far, and on the GPU with the host out of the way."""
        wall = statistics.median(self.rounds.pop(way))
        seconds = {"ms": wall}
        with self.turn(way):
            self.run(way)
            if self.device == "cuda":
                seconds["gpu_ms"] = min(self.gpu_seconds(way, wall) for _ in range(2))
            if self.case.lengths:
                lengths = [4, 5] if self.tiny else random.Random(0).sample(self.case.lengths, NEW_LENGTHS)
                each_call = [self.wall_seconds(way, 1, self.make_inputs(length)) for length in lengths]
                seconds |= {"ms": statistics.mean(each_call), "same_length_ms": wall, "worst_ms": max(each_call)}
        return {prefix + name: round(value * 1000, 4) for name, value in seconds.items()}

    def gpu_seconds(self, way, host_seconds):
        """The GPU spins until the host has queued the work."""
        calls = max(min(round(1e-3 / host_seconds), 8), 1)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int(1.5 * calls * host_seconds * GPU_CLOCKS_PER_SECOND))
        start.record()
        for _ in range(calls):
            self.run(way)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / calls

    def tune(self, way, seconds):
        if way in KGEN_WAYS:
            with self.turn(way), self.autocast():
                kgen.tune(self.prepared[way][0], *self.inputs, backward=self.trains, budget=seconds)
        return {}

    def profile(self, way, count):
        """The kernels that take the most time, in µs, with how often each ran. kgen's go by their layers' names."""
        with self.turn(way):
            self.run(way)
            with torch.profiler.profile() as profiler:
                self.run(way)
                self.synchronize()
        events = profiler.profiler.kineto_results.events()
        passes = {event.correlation_id(): event.name() for event in events if event.name().startswith("kgen::")}
        times, launches = Counter(), Counter()
        for kernel, us in gpu_work(events):
            name = passes.get(kernel.linked_correlation_id(), kernel.name())
            times[name] += us
            launches[name] += 1
        ours = sum(us for name, us in times.items() if name.startswith("kgen::"))
        top = [[round(us, 1), launches[name], name[:170]] for name, us in times.most_common(count)]
        return {
            "kernels": launches.total(),
            "kgen_us": round(ours),
            "other_us": round(times.total() - ours),
            "top": top,
        }


def relative_error(got, expected):
    got, expected = (torch.cat([each.detach().float().flatten() for each in side]) for side in (got, expected))
    return float(f"{(got - expected).norm() / expected.norm():.2e}")
