"""One self-contained HTML page from winners and trials."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2
import pygments
from markupsafe import Markup
from pygments.formatters import HtmlFormatter
from pygments.lexers import CudaLexer

from kgen.cache import Status, Trial, Winner
from kgen.generator import PYTORCH, Target, headers, is_legal, plan
from kgen.generator.targets import KNOWN_GPUS
from kgen.problems import Call
from kgen.problems.files import input_text
from kgen.report import search, wording

MAX_LAYERS = 500


@dataclass(frozen=True)
class Section:
    winner: Winner
    trials: list[Trial]
    target: Target | None  # None for a GPU model that kgen has no data for

    @property
    def timed(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.time_us]

    @property
    def kernel_trial(self) -> Trial | None:
        """The winner's own trial, which knows its registers. Its exact variant may have none."""
        return next((trial for trial in reversed(self.trials) if trial.config == self.winner.config), None)

    @property
    def failures(self) -> Counter[str]:
        return Counter(trial.status.replace("_", " ") for trial in self.trials if trial.status != Status.OK)

    @property
    def source(self) -> str | None:
        """Of the winner or, where PyTorch won, of the runner-up."""
        winner = self.winner
        config = winner.runner_up if winner.config == PYTORCH else winner.config
        if not winner.problem.layer.is_defined:
            return None
        if not (config and self.target and is_legal(winner.problem, config, self.target) and winner.shape[0]):
            return None
        return plan(winner.problem, config, self.target, Call(winner.shape)).source


def render_report(winners: Sequence[Winner], trials: Iterable[Trial], local: Iterable[Target] = ()) -> str:
    """Shows the MAX_LAYERS winners that take the longest. `local` adds GPU models to those that kgen knows."""
    targets = KNOWN_GPUS | {target.name: target for target in local}
    by_key = defaultdict(list)
    for trial in trials:
        by_key[trial.problem, trial.gpu, trial.shape].append(trial)
    shown = sorted(winners, key=lambda winner: -(winner.time_us or 0))[:MAX_LAYERS]
    sections = [Section(winner, _latest(by_key[winner.key]), targets.get(winner.gpu)) for winner in shown]
    speedups = [winner.torch_us / winner.time_us for winner in winners if winner.torch_us and winner.time_us]

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": wording.duration, "input": _input_of, "cuda": _highlighted}
    return environment.get_template("page.html.jinja").render(
        winners=winners,
        sections=sections,
        speedups=speedups,
        mean_speedup=statistics.geometric_mean(speedups) if speedups else None,
        headers=headers(),
        code_styles=[
            Markup("\n".join(HtmlFormatter(style=s).get_token_style_defs("pre"))) for s in ("default", "github-dark")
        ],
        search=search,
        wording=wording,
        PYTORCH=PYTORCH,
    )


def _latest(trials: list[Trial]) -> list[Trial]:
    """Times from before a change of the templates describe other kernels. Only a correct kernel's time counts."""
    recent = [trial for trial in trials if trial.revision == trials[-1].revision and trial.status != Status.ILLEGAL]
    kernels = [trial for trial in recent if trial.config != PYTORCH]
    return [trial if trial.status == Status.OK else replace(trial, time_us=None) for trial in kernels]


def _input_of(winner: Winner) -> str:
    return input_text(winner.problem.layer, winner.shape)


def _highlighted(source: str) -> Markup:
    """Names, punctuation, operators and spaces stay plain: their tags would be half of the page."""
    html = pygments.highlight(source, CudaLexer(), HtmlFormatter(nowrap=True))
    return Markup(re.sub(r'<span class="[npow]">([^<]*)</span>', r"\1", html))
