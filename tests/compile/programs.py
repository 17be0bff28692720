"""Random models: convolutions among elementwise ops, views, pads, crops, gates and reductions."""

import math
import re

import torch
import torch.nn.functional as F

PADDING_MODES = ("constant", "reflect", "replicate", "circular")
UNARY = (
    *(f"F.{name}({{x}})" for name in ("relu", "silu", "gelu", "elu", "softplus", "mish", "hardswish", "relu6")),
    *(f"{{x}}.{name}()" for name in ("tanh", "sigmoid", "abs", "neg", "cos", "clone")),
    "F.leaky_relu({x}, 0.1)",
    "F.gelu({x}, approximate='tanh')",
    "{x} / 3 - 0.5",
    "1 - {x}.clamp(-1, 0.5) ** 2",
    "({x} * {x} + 1).rsqrt()",
)
BINARY = (
    "{x} + {a}",
    "{a} + {x}",
    "{x} * {a}",
    "torch.sub({a}, {x}, alpha=2)",
    "{x} / ({a}.abs() + 1)",
    "{x} + torch.sin({a} * {x}) ** 2 / ({a}.exp() + 1e-9)",
    "{x}.masked_fill({a} > 0.25, 0)",
    "{x} * ({a} < 0.5)",
    "torch.maximum({x}, {a})",
    "({x}.transpose(1, 2) * {a}.transpose(1, 2)).contiguous().transpose(1, 2)",
    "({x}.unsqueeze(2) + {a}.unsqueeze(2)).squeeze(2)",
)
RESHAPING = (
    "{x} - {x}.mean(2, keepdim=True)",
    "{x} * {x}.mean(1, keepdim=True).sigmoid()",
    "{x}.flip(2)",
    "{x}[..., 1:]",
    "{x}[..., :-2]",
    "{x}[..., ::2]",
    "F.glu({x}, 1)",
    "{x}.chunk(2, 1)[0].tanh() * {x}.chunk(2, 1)[1].sigmoid()",
    *(f"F.pad({{x}}, {sizes}, {mode!r})" for sizes in ((2, 0), (1, 2)) for mode in ("constant", "reflect")),
    *(f"F.pad({{x}}, (2, 1), {mode!r})" for mode in ("replicate", "circular")),
    "F.pad({x}, (1, 1), value=0.5)",
    "F.pad({x}, (2, -1))",
)
PLANAR = (
    *(f"F.pad({{x}}, {sizes}, {mode!r})" for sizes in ((0, 1, 0, 1), (1, 1, 2, 0)) for mode in PADDING_MODES),
    "{x}[:, :, 1:-1]",
    "{x}[:, :, :-1, :-1]",
    "{x}.transpose(2, 3)",
    "{x} * {x}.mean((2, 3), keepdim=True).sigmoid()",
    "{x}.contiguous()",
    "{x}.contiguous(memory_format=torch.channels_last)",
    "torch.cat([{x}, {x}.relu()], 1)",
    "F.group_norm({x}, 2)",
    "F.layer_norm({x}.permute(0, 2, 3, 1), {x}.shape[1:2]).permute(0, 3, 1, 2)",
    "F.interpolate({x}, scale_factor=(1, 2))",
    "F.avg_pool2d({x}, 3, 1, 1)",
    "F.pixel_shuffle({x}, 2)",
)


class Program:
    """`function(*inputs)` runs `source`. It is built a line at a time, and lines that PyTorch rejects are dropped."""

    def __init__(self, random, device, dtype=torch.float32, convolutions=2, rank=1):
        self.random, self.device, self.dtype, self.rank = random, device, dtype, rank
        self.names, self.lines, self.values = {"torch": torch, "F": F}, [], []
        self.arguments = []
        batch, channels = random.choice([1, 2, 3]), random.choice([2, 4, 6, 16])
        sizes = [random.randint(12, 30)] if rank == 1 else [random.randint(7, 12) for _ in range(2)]
        self.values.append(self.new_input(batch, channels, *sizes))
        for _ in range(convolutions):
            self.add_neighbours()
            while not self.add(self.convolution):
                pass
        self.add_neighbours()
        read = {name for line in self.lines for name in re.findall(r"\bv\d+", line.partition("=")[2])}
        unread = [name for name in self.values[1:] if name not in read]
        outputs = dict.fromkeys([*unread, *random.sample(self.values[1:], random.choice([0, 0, 1]))])
        body = "\n    ".join([*self.lines, f"return {', '.join(outputs)}"])
        self.source = f"def function({', '.join(self.arguments)}):\n    {body}\n"
        self.inputs, space = [self.names[name] for name in self.arguments], {"torch": torch, "F": F}
        exec(self.source, space)
        self.function = space["function"]

    def new_input(self, *shape, scale=1.0):
        tensor = (torch.randn(shape) * scale).to(self.device, self.dtype)
        may_be_channels_last = len(shape) == 4 or (len(shape) == 3 and scale == 1)
        if may_be_channels_last and self.random.random() < 0.3:
            tensor = tensor.movedim(1, -1).contiguous().movedim(-1, 1)
        if scale != 1 or len(shape) == 1:  # a weight or a bias, whose sizes then stay fixed under dynamic shapes
            tensor = torch.nn.Parameter(tensor)
        self.arguments.append(name := f"t{len(self.arguments)}")
        self.names[name] = tensor
        return name

    def add(self, write):
        known, x = len(self.arguments), self.random.choice([*self.values[-1:] * 8, *self.values[-3:]])
        text, name = write(x, self.names[x].shape), f"v{len(self.lines)}"
        try:
            self.names[name] = eval(text, self.names)
        except (RuntimeError, IndexError, ValueError):
            self.names[name] = None
        if self.names[name] is not None and not (self.names[name].abs() < 1e3).all():  # gradients could overflow
            self.names[name] = None
        same_channels = "chunk" not in text or self.names[x].shape[1] % 2 == 0
        if self.names[name] is None or min(self.names[name].shape[2:]) < 6 - self.rank or not same_channels:
            del self.arguments[known:]
            return False
        self.lines.append(f"{name} = {text}")
        self.values.append(name)
        return True

    def add_neighbours(self):
        for _ in range(self.random.randint(0, 4)):
            forms = self.random.choice([UNARY, BINARY, BINARY, RESHAPING, PLANAR if self.rank == 2 else RESHAPING])
            self.add(lambda x, shape, forms=forms: self.fill(self.random.choice(forms), x, shape))

    def fill(self, form, x, shape):
        if "{a}" not in form:
            return form.format(x=x)
        earlier = [name for name in self.values if self.names[name].shape == shape]
        if self.random.random() < 0.45:
            return form.format(x=x, a=self.random.choice(earlier))
        axes = self.random.choice(["", "c", "c", "n", "l", "nc", "nl", "cl", "ncl", "ncl"])
        sizes = [size if axis in axes else 1 for axis, size in zip("nc" + "l" * self.rank, shape, strict=True)]
        return form.format(x=x, a=self.new_input(*sizes))

    def convolution(self, x, shape):
        random, channels = self.random, shape[1]
        taps, stride, dilation = random.choice([1, 3, 3, 4]), random.choice([1, 1, 1, 2]), random.choice([1, 1, 2])
        groups = random.choice([1, 1, channels])
        out = channels if groups > 1 else random.choice([channels, channels, 2 * channels, 1])
        transposed, padding = random.random() < 0.25, random.choice([0, *[dilation * (taps - 1) // 2] * 2, taps - 1])
        kernel = [taps] if self.rank == 1 else [random.choice([taps, taps, 1]), taps]
        sizes = (channels, out // groups) if transposed else (out, channels // groups)
        w = self.new_input(*sizes, *kernel, scale=0.9 / (math.prod(kernel) * channels / groups) ** 0.5)
        bias = self.new_input(out) if random.random() < 0.6 else None
        geometry = f"stride={stride}, padding={padding}, dilation={dilation}, groups={groups}"
        return f"F.{'conv_transpose' if transposed else 'conv'}{self.rank}d({x}, {w}, {bias}, {geometry})"
