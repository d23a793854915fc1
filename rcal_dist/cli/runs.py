"""Commands that train, and that look after a run."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from rcal_dist.errors import UserError

if TYPE_CHECKING:
    from rcal_dist.config import Config

app = typer.Typer()

Settings = Annotated[
    list[str] | None,
    Argument(
        metavar="[CONFIG] [key=value ...]", help="A YAML file, a preset or a run, then settings to change."
    ),
]

STAGE_HELP = {
    "pretrain": "Run as far as MoCo pretraining.",
    "embed": "Run as far as embedding the training set.",
    "calibrate": "Run as far as the calibrated Gaussians.",
    "finetune": "Run as far as training the classifier.",
    "evaluate": "Run as far as the score on the test set, or its estimate.",
}
SCORES = ("balanced_top1", "top1", "top5", "many", "medium", "few")


@app.command()
def demo(out: Annotated[Path, Option(metavar="RUN", help="The run's folder.")] = Path("runs/demo")) -> None:
    """Try it on digits with a long tail and wrong labels."""
    from rcal_dist.cli.demo import demo

    _print_scores(demo(out))
    print(f"The report is {out / 'report.html'}")


@app.command()
def run(
    settings: Settings = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only print the steps, memory and disk needed.")
    ] = False,
    ranks: Annotated[int, Option(min=1, help="How many ranks the dry run plans for.")] = 1,
) -> None:
    """Run every stage. The same command again resumes."""
    if dry_run:
        from rcal_dist.config import load_config
        from rcal_dist.pipeline.dry_run import describe_costs

        print(describe_costs(load_config(*_split(settings)), ranks))
    elif ranks > 1:
        raise UserError("--ranks is for --dry-run. Start real ranks with torchrun, deepspeed or srun.")
    else:
        _run(settings, last=None)


def _add_stage_command(stage: str) -> None:
    @app.command(stage, help=STAGE_HELP[stage])
    def command(settings: Settings = None) -> None:
        _run(settings, last="head" if stage == "finetune" else stage)


for _stage in STAGE_HELP:
    _add_stage_command(_stage)


@app.command()
def audit(
    embeddings: Annotated[
        Path, Argument(metavar="EMBEDDINGS", help="[N, D] numbers: .npy, .npz, .safetensors, Parquet or CSV.")
    ],
    labels: Annotated[
        Path | None,
        Argument(metavar="[LABELS.csv]", help="A row for each embedding, unless their file has the labels."),
    ] = None,
    *,
    out: Annotated[Path, Option(metavar="DIR", help="Where samples.csv and classes.csv go.")],
    label_column: Annotated[str, Option(help="The table's labels.")] = "label",
) -> None:
    """Find wrong labels from embeddings of your own."""
    from rcal_dist.console import say
    from rcal_dist.data.audit_summary import class_problems, counts_in_words
    from rcal_dist.pipeline.standalone_audit import audit_files
    from rcal_dist.storage.layout import SAMPLES_TABLE

    summary = audit_files(embeddings, labels, label_column, out)
    say("\n".join([f"{out / SAMPLES_TABLE}: {counts_in_words(summary)}", *class_problems(summary)]))


@app.command()
def doctor(settings: Settings = None) -> None:
    """Check that this machine or cluster can run a job."""
    from rcal_dist.cli.doctor import examine
    from rcal_dist.config import load_config

    source, overrides = _split(settings)
    # No dataset is opened, so none need be named.
    if not examine(load_config(source, ["data.train=.", *overrides])):
        raise typer.Exit(1)


def _split(settings: list[str] | None) -> tuple[str | None, list[str]]:
    words: list[str] = []
    for word in settings or []:  # The shell splits an unquoted list at its spaces.
        within_list = words and "=[" in words[-1] and words[-1].endswith(",")
        words.append(f"{words.pop()} {word}" if within_list else word)
    if words and ("=" not in words[0] or os.path.exists(words[0])):  # noqa: PTH110
        return words[0], words[1:]
    return None, words


def _run(settings: list[str] | None, last: str | None) -> None:
    from rcal_dist.config import load_config
    from rcal_dist.console import is_main_rank, say
    from rcal_dist.data.audit_summary import class_problems
    from rcal_dist.data.score_summary import data_needs
    from rcal_dist.distributed import preemption
    from rcal_dist.storage.layout import SUMMARY_FILE, read_json
    from rcal_dist.storage.run_folder import next_step, shortened, time_spent

    config = load_config(*_split(settings))
    with preemption.listening():  # Before the slow imports, so that an early signal is not fatal.
        from rcal_dist.distributed import process
        from rcal_dist.pipeline import runner

        process.keep_freed_memory()
        scores = runner.run(config, last)
    if last not in (None, "evaluate"):
        say(f"The run is in {config.out}")
        return
    if is_main_rank():
        _print_result(config, scores)
        for problem in class_problems(summary := read_json(config.out / "audit" / SUMMARY_FILE)):
            print(f"warning: {problem}")
        for need in data_needs(scores, summary):
            print(need)
    say(f"Time: {time_spent(config.out)}")
    say(f"The model is {shortened(config.out) / 'model'}")
    say(f"The report is {shortened(config.out) / 'report.html'}")
    say(f"Next: {next_step(shortened(config.out))}")


def _print_result(config: "Config", scores: dict[str, Any]) -> None:
    from rcal_dist.data.run_datasets import dataset_specs
    from rcal_dist.data.score_summary import estimate_in_words

    if "top1" in scores:
        extra = scores.get("extra_tests", {})
        _print_scores({dataset_specs(config)[1].name if extra else config.recipe: scores} | extra)
        return
    if "estimate" in scores:
        print(estimate_in_words(scores["estimate"]), f"  by {scores['estimate']['method']}", sep="\n")
    else:
        print("There is no data.test, and no estimate, so the run has no score.")
    for caveat in scores.get("caveats", []):
        print(f"warning: {caveat}")


def _print_scores(rows: dict[str, dict[str, Any]]) -> None:
    from rcal_dist.console import table
    from rcal_dist.data.score_summary import sizes_differ

    names = SCORES if any(map(sizes_differ, rows.values())) else SCORES[:3]
    cells = [
        [title, *("-" if scores[name] is None else f"{scores[name]:.1f}" for name in names)]
        for title, scores in rows.items()
    ]
    print(table(["", *(name.rjust(6) for name in names)], cells))
    for caveat in dict.fromkeys(caveat for scores in rows.values() for caveat in scores.get("caveats", [])):
        print(f"warning: {caveat}")
