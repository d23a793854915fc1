"""Render the report's sections as one HTML page."""

import re
import shlex
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from rcal_dist.config import Config
from rcal_dist.config.load import stored_settings
from rcal_dist.data.audit_summary import class_problems, names_in_words
from rcal_dist.data.run_datasets import dataset_specs
from rcal_dist.data.run_files import RunFiles
from rcal_dist.report.balance import balance
from rcal_dist.report.data_issues import data_issues
from rcal_dist.report.quality import quality
from rcal_dist.report.training import training
from rcal_dist.report.typical import typical
from rcal_dist.storage.layout import REPORT_FILE, SUMMARY_FILE, flatten
from rcal_dist.storage.run_folder import RunFolder, command, next_step

MAX_TEXT_LENGTH = 1000


def write_report(config: Config) -> Path:
    run = RunFiles(config)
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader(
            [jinja2.PackageLoader(__package__), jinja2.PackageLoader("rcal_dist", "")]
        ),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "count": lambda value: f"{round(value):,}",
        "quoted": lambda path: shlex.quote(str(path)),
        "text": _shortened,
        "with_code": _with_code,
    }
    settings, summary = flatten(stored_settings(config)), run.json("audit", SUMMARY_FILE)
    page = templates.get_template("page.html").render(
        config=config,
        train=run.train,
        dataset=dataset_specs(config)[0].name,
        date=run.date,
        review=command("review", config.out),
        next_step=next_step(config.out),
        settings={key: value for key, value in settings.items() if value not in (None, [])},
        quality=quality(run),
        data=data_issues(run),
        balance=balance(run),
        typical=typical(run),
        names=names_in_words(summary),
        class_problems=class_problems(summary),
        training=training(run),
    )
    RunFolder(config.out).write_text(REPORT_FILE, page)
    return config.out / REPORT_FILE


def _with_code(text: str) -> Markup:
    """Text between backticks becomes code."""
    return Markup(re.sub(r"`(.*)`", r"<code>\1</code>", str(escape(text))))


def _shortened(value: object) -> str:
    text, half = str(value), MAX_TEXT_LENGTH // 2
    return text if len(text) <= MAX_TEXT_LENGTH else f"{text[:half]}…{text[-half:]}"
