"""The report as one HTML page, with no script and nothing to fetch."""

from contextlib import ExitStack
from typing import Any

import jinja2

from arm_plugin.auditing.evaluator import Evaluator
from arm_plugin.auditing.examples import CONFIDENCE, Sweep, worst_samples
from arm_plugin.auditing.report import text
from arm_plugin.data.collection import Sample

# Okabe and Ito's, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")


def render_page(data: dict[str, Any], models: list[Evaluator], samples: list[Sample]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("arm_plugin.auditing.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    with ExitStack() as stack:
        for model in models:
            stack.enter_context(model.subject.running())
        examples = [
            (sample.name, [Sweep(model, sample) for model in models])
            for sample in worst_samples(models, samples)
        ]
        return environment.get_template("page.html").render(
            data=data,
            findings=text.findings(data),
            columns=text.columns(data),
            rows=text.rows(data),
            examples=examples,
            confidence=CONFIDENCE[data["task"]],
            colours=[_COLOURS[index % len(_COLOURS)] for index in range(len(models))],
        )
