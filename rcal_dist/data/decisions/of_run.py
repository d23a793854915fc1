"""A run's own file of decisions, into which it copies those of the run that it was made from."""

from contextlib import closing
from pathlib import Path

from rcal_dist.config import Config
from rcal_dist.console import say
from rcal_dist.data.decisions.store import Store
from rcal_dist.data.made_datasets import MadeDatasets
from rcal_dist.errors import UserError
from rcal_dist.storage.layout import DECISIONS_FILE
from rcal_dist.storage.run_folder import command, shortened


def other_files(config: Config) -> list[Path]:
    """Those to copy decisions from. It refuses to go on without a file that should be there."""
    own, named = config.out / DECISIONS_FILE, config.data.decisions
    if named and not named.is_file() and (config.is_given("data.decisions") or not own.is_file()):
        raise UserError(f"data.decisions: {named} does not exist.")
    for run in (config.out, *config.made_from) if config.data.use_decisions and not named else ():
        if not (run / DECISIONS_FILE).is_file() and MadeDatasets.of(run).took_decisions:
            raise UserError(
                f"{run / DECISIONS_FILE} is missing, and the run was trained on its decisions. Restore it, "
                f"or go on without them: {command('run', run, 'data.use_decisions=false')}"
            )
    files = (file for file in (named, *(run / DECISIONS_FILE for run in config.made_from)) if file)
    return [
        file for file in dict.fromkeys(map(Path.resolve, files)) if file.is_file() and file != own.resolve()
    ]


def own_file(config: Config) -> Path:
    """It need not exist."""
    path = config.out / DECISIONS_FILE
    for file in other_files(config):
        with closing(Store(file)) as other, closing(Store(path, writable=True)) as own:
            with own.transaction():
                copied = own.take_from(other)
            if copied:
                say(f"decisions: copied from {shortened(file)}")
    return path


def read_store(path: Path) -> Store:
    """Empty if nobody has reviewed yet."""
    return Store(path if path.exists() else None)
