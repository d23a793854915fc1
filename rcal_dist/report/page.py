"""Put the four answers on one page."""

from pathlib import Path

import jinja2

from rcal_dist.config import Config
from rcal_dist.config.load import stored_settings
from rcal_dist.config.schema import flatten
from rcal_dist.layout import REPORT_FILE
from rcal_dist.report.balance import balance
from rcal_dist.report.data_issues import data_issues
from rcal_dist.report.quality import quality
from rcal_dist.report.run_files import RunFiles
from rcal_dist.report.training import training
from rcal_dist.run_folder import RunFolder

LONGEST_TEXT = 200


def write_report(config: Config) -> Path:
    run = RunFiles(config)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"count": lambda value: f"{round(value):,}", "text": _shortened}
    settings = flatten(stored_settings(config))
    page = templates.get_template("page.html").render(
        config=config,
        train=run.train,
        settings={key: value for key, value in settings.items() if value not in (None, [])},
        quality=quality(run),
        data=data_issues(run),
        balance=balance(run),
        training=training(run),
    )
    RunFolder(config.out).write_text(REPORT_FILE, page)
    return config.out / REPORT_FILE


def _shortened(value: object) -> str:
    text, half = str(value), LONGEST_TEXT // 2
    return text if len(text) <= LONGEST_TEXT else f"{text[:half]}…{text[-half:]}"
