"""Strategies, their configs, and the CUDA source and launches that they give. No torch here."""

from kgen.generator.defaults import default_config, default_configs, predicted_us, ranked_guesses
from kgen.generator.listing import readable
from kgen.generator.plans import Plan, is_legal, migrate, plan, spaces
from kgen.generator.pytorch_time import pytorch_us
from kgen.generator.registry import STRATEGIES
from kgen.generator.render import headers, standalone
from kgen.generator.strategy import PYTORCH, AddedKnob, Config, Geometry, Launch, RemovedKnob, RenamedKnob, Schedule
from kgen.generator.targets import H100, TARGETS, Ceilings, Target, named_target

__all__ = [
    "H100",
    "PYTORCH",
    "STRATEGIES",
    "TARGETS",
    "AddedKnob",
    "Ceilings",
    "Config",
    "Geometry",
    "Launch",
    "Plan",
    "RemovedKnob",
    "RenamedKnob",
    "Schedule",
    "Target",
    "default_config",
    "default_configs",
    "headers",
    "is_legal",
    "migrate",
    "named_target",
    "plan",
    "predicted_us",
    "pytorch_us",
    "ranked_guesses",
    "readable",
    "spaces",
    "standalone",
]
