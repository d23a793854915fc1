"""Everything that rcal knows about the files of earlier releases. The rest of the code sees only today's.

A run's folder, an export or a half-packed dataset is brought up to date once, before it is first changed.
Tensor files and settings are converted as they are read.

    0.1   Stage records of format 1 name their inputs by fingerprints. Folders have no ledger.
    0.2   Records of format 2. `finetune` also holds the finished model and the second audit. A decision is
          on all exact copies of an image, and a run takes decisions only from `data.decisions`.
"""

import contextlib
import json
import re
import shutil
import sqlite3
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from rcal_dist.errors import UserError
from rcal_dist.storage import atomic, layout
from rcal_dist.storage.layout import FINDINGS_FILE, LOG_FILE, MODEL_FILE, PREVIOUS, RECORD_FILE, UNFINISHED
from rcal_dist.storage.ledger import (
    ANY_CONTENT,
    UNKNOWN_CONTENT,
    OwnedFolder,
    file_digest,
    file_number,
    fingerprint,
)
from rcal_dist.storage.run_folder import LOGS, REMEDY, as_yaml, busy, free_path

Json = dict[str, Any]

# Each stage, with the files that it wrote.
STAGES = {
    "pretrain": ["backbone.safetensors", LOG_FILE],
    "embed": ["embeddings.npy"],
    "lof": ["lof.safetensors"],
    "audit": [FINDINGS_FILE, "samples.csv", "classes.csv", "summary.json"],
    "calibrate": ["samples.npy", "statistics.safetensors", "calibration.json"],
    "finetune": [MODEL_FILE, LOG_FILE],
    "evaluate": ["metrics.json"],
}


def upgrade_run(run: Path, datasets: Iterable[Path], open_dataset: Callable[[Path], Any]) -> None:
    """`datasets` are where the run's datasets may have moved to. After a kill, it goes on where it was."""
    if not layout.past_settings(run) or (OwnedFolder(run).ledger.exists() and not any(_old_folders(run))):
        return
    with atomic.locked(run / layout.LOCK_FILE, wait=False) as held:
        if not held:
            raise busy(run)
        _records_1_to_2(run, _open_datasets(run, datasets, open_dataset))
        _adopt_run(run)
        for stage, folder, record in list(_old_folders(run)):
            record |= {"format_version": 3, "inputs": _one_input_a_part(record["inputs"])}
            if stage == "finetune":
                _split_finetune(run, folder, record)
            else:
                _write_record(folder, record)


def _stage_folders(run: Path) -> Iterator[tuple[str, Path, Json]]:
    """In the stages' order, each with its record, which may be empty."""
    for stage in STAGES:
        pattern = f"{stage}-{'[0-9a-f]' * 16}*"
        found = [run / stage, *(run / PREVIOUS).glob(pattern), *(run / UNFINISHED).glob(pattern)]
        for folder in filter(Path.is_dir, found):
            with contextlib.suppress(ValueError, TypeError):  # The user's own.
                yield stage, folder, dict(layout.read_json(folder / RECORD_FILE))


def _old_folders(run: Path) -> Iterator[tuple[str, Path, Json]]:
    return (found for found in _stage_folders(run) if found[2].get("format_version") in (1, 2))


def _write_record(folder: Path, record: Json) -> None:
    """A folder in `unfinished/` has a ledger only once its work is done."""
    files = OwnedFolder(folder)
    with atomic.replacing(folder / RECORD_FILE) as temporary:
        atomic.write_json(temporary, record)
        if files.ledger.exists():
            files.record({RECORD_FILE: file_digest(temporary)})


# From 0.2.


def _one_input_a_part(inputs: Json) -> Json:
    parts = {f"parts.{part}": True for part in inputs.get("parts", [])}
    kept = {key: value for key, value in inputs.items() if key != "parts"}
    return {key: value or None if key.startswith("parts.") else value for key, value in kept.items()} | parts


def _split_finetune(run: Path, folder: Path, record: Json) -> None:
    """Into `finetune`, `reaudit` and `head`. A frozen backbone has only the last."""
    inputs, versions = record["inputs"], record["versions"]
    frozen = inputs.get("finetune.freeze_backbone") and not inputs.get("finetune.adapter_rank")
    if folder.parent.name == UNFINISHED and OwnedFolder(folder).ledger.exists():  # It lacked only its rename.
        folder = folder.rename(free_path(run / PREVIOUS / folder.name))
    suffix = folder.name.removeprefix("finetune")

    def copy_to(stage: str, names: list[str], version: int) -> None:
        target, files = folder.with_name(stage + suffix), [n for n in names if (folder / n).exists()]
        if layout.read_json(target / RECORD_FILE).get("fingerprint") == record["fingerprint"]:
            return
        if target.exists():
            raise UserError(f"{target} was not written by rcal, which now needs that name. {REMEDY}")
        with OwnedFolder(run).scratch() as scratch:
            (new := scratch / stage).mkdir()
            for name in files:
                shutil.copy2(folder / name, new / name)
            if folder.parent.name != UNFINISHED:
                OwnedFolder(new).record({name: file_digest(new / name) for name in files})
            _write_record(new, record | {"versions": versions | {stage: version}})
            new.rename(target)

    if frozen:
        names = [LOG_FILE, MODEL_FILE, layout.CHECKPOINT_FILE]
        copy_to("head", names, 1)
        for name in [*names, OwnedFolder(folder).ledger.name, RECORD_FILE]:
            (folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # The user's own files stay.
            folder.rmdir()
        return
    if folder.parent.name != UNFINISHED:
        copy_to("head", [MODEL_FILE], 1)
        if (folder / FINDINGS_FILE).exists():
            copy_to("reaudit", [FINDINGS_FILE], versions.get("audit", 1))
    (folder / FINDINGS_FILE).unlink(missing_ok=True)
    _write_record(folder, record)


def fit_of_run(run: Path) -> Json:
    """A run that an earlier release began goes on cropping its images, or it would train anew."""
    return {"data.fit": "crop"} if any("data.fit" not in job for job in layout.past_settings(run)) else {}


def run_settings(run: Path, settings: Json) -> Json:
    """An old `config.yaml` leaves unset the parts that its release chose by rules. Set them as trained."""
    jobs = layout.past_settings(run)
    settings = fit_of_run(run) | settings
    if not jobs or "release" in jobs[-1] or "parts.contrastive" not in settings:
        return settings
    begun = [
        (f, r) for stage, f, r in _stage_folders(run) if stage == "finetune" and f.parent.name != PREVIOUS
    ]
    if not begun:
        return settings
    _, record = max(begun, key=lambda found: (found[0].parent == run, found[0].stat().st_mtime_ns))
    inputs, trained = record.get("inputs", {}), {}
    if inputs.get("parts.strong_augmentation"):
        trained["parts.strong_augmentation"] = True
    given_weights = jobs[-1]["model.pretrained"] or jobs[-1]["model.weights"]
    if not inputs.get("parts.teacher") and jobs[-1]["recipe"] == "rcal+" and not given_weights:
        trained["parts.teacher"] = False
    if jobs[-1]["recipe"] == "rcal":
        trained["parts.two_optimizers"] = False
    return settings | {key: value for key, value in trained.items() if settings.get(key, "null") == "null"}


def decisions(db: sqlite3.Connection, schema: Iterable[str], tick: float) -> None:
    """Within a transaction."""
    actions = db.execute("SELECT id, time, sampled, undone FROM actions ORDER BY id").fetchall()
    rows = db.execute("SELECT action, hash, key, was, label FROM decisions ORDER BY action").fetchall()
    for statement in "DROP TABLE decisions", "DROP TABLE actions", "DROP TABLE IF EXISTS skips", *schema:
        db.execute(statement)
    last = 0.0
    for action, time, *rest in actions:  # Their order was that of their numbers, whatever the clock said.
        db.execute(
            "INSERT INTO actions VALUES (?, ?, ?, ?, 1)", [action, last := max(time, last + tick), *rest]
        )
    files: dict[tuple[int, str], int] = {}
    for action, image, key, was, label in rows:
        file = files.setdefault((image, key), file_number(image, key, was, 0))
        db.execute("INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?)", [image, file, key, was])
        db.execute("INSERT INTO decisions VALUES (?, ?, ?, ?, ?, ?)", [action, image, key, was, label, file])


def made_datasets(run: Path, stored: Json) -> Json:
    """Format 1 still names the dataset with the decisions after a job that took none."""
    if stored.get("format_version") == 1 and not (layout.past_settings(run) or [{}])[-1].get(
        "data.decisions"
    ):
        stored["datasets"] = {key: name for key, name in stored["datasets"].items() if " " not in key}
    return stored


def load_task(task: Any, state: Json, format_version: int) -> None:
    """From a checkpoint. Earlier ones held buffers that tasks no longer have."""
    own = task.state_dict()
    dropped = {"strong_augmentation", "target_classes", "target_weights", "log_prior"} - own.keys()
    if "squared_length" in own and "squared_length" not in state:  # β was for features of unit length.
        state = state | {"squared_length": own["squared_length"].new_ones(())}
    # Format 1 lacks the buffers that never changed then, and was saved before the key encoder's update.
    task.load_state_dict({k: v for k, v in state.items() if k not in dropped}, strict=format_version > 1)
    if format_version == 1:
        import torch

        with torch.no_grad():
            task.after_step()


def findings(arrays: Json) -> Json:
    import numpy as np

    renamed = {"rival": "alternative_label", "rival_probability": "alternative_probability"}
    found = {renamed.get(name, name): array for name, array in arrays.items()}
    if (joint := found.pop("joint", None)) is not None:  # 0.1 counted rows by (true class, label).
        np.fill_diagonal(flips := joint.T.copy(), 0)
        found["confused_with"] = np.argsort(-flips)[:, :3]
        found["confused_count"] = np.take_along_axis(flips, found["confused_with"], 1)
        found |= {"class_sizes": joint.sum(1), "flips": flips.sum(1), "junk": 0 * flips.sum(1)}
        found["outlier_probability"] = found["outlier"].astype(np.float32)
    return found


def predictions(arrays: Json) -> Json:
    return {"systematic_error" if name == "allowance" else name: array for name, array in arrays.items()}


# From 0.1.

SECTION_OF = {
    **dict.fromkeys(["image_size", "crop_fraction", "flip", "resident"], "data"),
    **dict.fromkeys(["neighbors", "exact"], "calibrate"),
}
PARTS_OF_RECIPES = {
    "erm": "",
    "rcal": "contrastive calibration beta_term mixup",
    "rcal+": "contrastive balanced_loss audit pseudo_labels prototypes",
}
NOT_SETTINGS = "seed", "images", "labels", "weights", "parts", "gradient_clipping", "test", "extra_tests"
NOT_FINGERPRINTED = "reuse", "accumulation", "zero_stage", "deepspeed_config"
EXPORTED_FILES = (
    r"model\.(json|safetensors|onnx)|timm/(config\.json|model\.safetensors)|mlflow/"
    r"(MLmodel|conda\.yaml|python_env\.yaml|requirements\.txt|data/.*\.safetensors|code/rcal_dist/.*)"
)


def _adopt(folder: Path, names: Iterable[str]) -> None:
    """Start a ledger with these files, as they are now."""
    if not (files := OwnedFolder(folder)).ledger.exists():
        digests = {name: file_digest(folder / name) for name in names if (folder / name).is_file()}
        if digests:
            files.record(digests)


def _adopt_run(run: Path) -> None:
    if (files := OwnedFolder(run)).ledger.exists():
        return
    model, shown = run / "finetune" / MODEL_FILE, run / layout.CURRENT_MODEL
    unedited = {
        layout.REPORT_FILE: True,
        layout.CONFIG_FILE: _is_dump_of(run / layout.CONFIG_FILE, layout.past_settings(run)[-1]),
        layout.CURRENT_MODEL: model.is_file()
        and shown.is_file()
        and file_digest(model) == file_digest(shown),
    }
    present = {name: same for name, same in unedited.items() if (run / name).is_file()}
    digests = {name: file_digest(run / name) if same else UNKNOWN_CONTENT for name, same in present.items()}
    files.record(digests | dict.fromkeys(LOGS, ANY_CONTENT))


def _is_dump_of(file: Path, settings: Json) -> bool:
    try:
        tree = yaml.safe_load(file.read_bytes())
        return (
            as_yaml(tree).encode() == file.read_bytes() and layout.flatten(tree).items() <= settings.items()
        )
    except (OSError, yaml.YAMLError, AttributeError):
        return False


def adopt_export(folder: Path, about: Json) -> None:
    """`about` is what its `model.json` holds."""
    if "digest" not in about and about.keys() >= {"format_version", "backbone", "crop_fraction", "classes"}:
        names = (path.relative_to(folder).as_posix() for path in folder.rglob("*"))
        _adopt(folder, (name for name in names if re.fullmatch(EXPORTED_FILES, name)))


def adopt_dataset(folder: Path) -> None:
    """Of a folder that is known to be a dataset, finished or not."""
    # Lazy: this runs for every shard that is written, and only a folder without a ledger needs the list.
    begun = chain([folder / "manifest.json"], folder.glob("*.parquet"), folder.glob("shards/*.tar"))
    _adopt(folder, (path.relative_to(folder).as_posix() for path in begun))


def delivery_state(path: Path, uri: str, experiment: str, unnamed: str) -> Json:
    """What an MLflow store has received. 0.1 named the file by the URI with its password, and had one run."""
    with_password = path.with_stem(str(uuid.uuid5(uuid.NAMESPACE_URL, f"{uri} {experiment}")))
    if with_password.exists():
        with_password.rename(path)
    state = layout.read_json(path)
    if only_run := state.pop("run_id", None):
        state["runs"] = state.get("runs", {}) | {unnamed: only_run}
    return state


def _open_datasets(run: Path, moved: Iterable[Path], open_dataset: Callable[[Path], Any]) -> list[Any]:
    named = [
        [job["data.train"], job["data.test"], *job["data.extra_tests"]] for job in layout.past_settings(run)
    ]
    opened = []
    for folder in {*moved, *(Path(each) for names in named for each in names if isinstance(each, str))}:
        with contextlib.suppress(UserError, OSError):
            opened.append(open_dataset(folder))
    return [dataset for dataset in opened if "images_fingerprint" in dataset.manifest]


def _records_1_to_2(run: Path, datasets: list[Any]) -> None:
    """A record of format 1 has its own inputs, and the fingerprint of each stage that it read."""
    digests = {each.manifest["images_fingerprint"]: each.images_digest for each in datasets}
    digests |= {each.manifest["fingerprint"]: each.labels_digest for each in datasets}
    known: dict[str, Json] = {}  # The converted inputs, by fingerprint.
    for stage, folder, record in _stage_folders(run):
        if not record and folder.parent.name == UNFINISHED:
            record = _identify(run, stage, folder.name.removeprefix(f"{stage}-"), datasets)
        if record.get("format_version") == 1:
            if folder.parent.name != UNFINISHED:
                _adopt(folder, [RECORD_FILE, *STAGES[stage]])
            inputs = _inputs_1_to_2(stage, record["inputs"], known, digests)
            record |= {"format_version": 2, "inputs": inputs, "versions": {}, "release": "0.1.0"}
            _write_record(folder, record)
        if "inputs" in record:
            known[record["fingerprint"]] = record["inputs"]


def _inputs_1_to_2(stage: str, old: Json, known: Mapping[str, Json], digests: Mapping[str, str]) -> Json:
    inputs: Json = {}
    for key, value in old.items():
        if key.endswith(" stage"):
            borrowed = {"reused pretraining": value} if key == "pretrain stage" else {}
            inputs = known.get(value, borrowed) | inputs
        elif key in ("images", "labels", "test"):
            inputs[key] = digests.get(value, value)
        elif key == "extra_tests":
            inputs[key] = {name: digests.get(test, test) for name, test in value.items()}
        elif key == "weights" and isinstance(value, int):
            inputs[key] = f"{value:016x}"
        elif key == "model":
            inputs |= {"model.name": value, "pretraining": stage == "pretrain" or "pretrain stage" in old}
        else:
            inputs[key if key in NOT_SETTINGS else f"{SECTION_OF.get(key, stage)}.{key}"] = value
    if stage == "calibrate":
        inputs["audited"] = "audit stage" in old
    return inputs


def _identify(run: Path, stage: str, wanted: str, datasets: list[Any]) -> Json:
    """An unfinished folder had no record. Find the job whose settings give its fingerprint."""
    for settings in layout.past_settings(run):
        for dataset in datasets:
            with contextlib.suppress(KeyError, OSError, ValueError):
                if fingerprint(inputs := _inputs_of_0_1(run, stage, settings, dataset.manifest)) == wanted:
                    return {"format_version": 1, "fingerprint": wanted, "inputs": inputs}
    return {}


def _inputs_of_0_1(run: Path, stage: str, settings: Json, manifest: Json) -> Json:
    """Of `pretrain`, `embed` or `finetune`. The other stages take minutes, and start again."""
    switches = {key.removeprefix("parts."): on for key, on in settings.items() if key.startswith("parts.")}
    usual, frozen = PARTS_OF_RECIPES[settings["recipe"]].split(), settings["finetune.freeze_backbone"]
    uses = {part: part in usual if on is None else on for part, on in switches.items()}
    uses["contrastive"] &= bool(settings["pretrain.epochs"] or settings["pretrain.reuse"])
    uses["beta_term"] &= not frozen
    uses["pseudo_labels"] &= uses["audit"]

    weights, start = settings["model.weights"], f"random, seed {settings['seed']}"
    inputs = {
        "images": manifest["images_fingerprint"],
        "model": settings["model.name"],
        "weights": int(file_digest(Path(weights)), 16)
        if weights
        else "hub"
        if settings["model.pretrained"]
        else start,
        "image_size": settings["data.image_size"],
        "crop_fraction": settings["data.crop_fraction"],
    }
    reads = {"pretrain": stage != "pretrain" and uses["contrastive"]}
    if stage != "embed":
        own = {key.partition(".")[2]: value for key, value in settings.items() if key.startswith(f"{stage}.")}
        inputs |= {key: value for key, value in own.items() if key not in NOT_FINGERPRINTED}
        inputs |= {
            "seed": settings["seed"],
            "flip": settings["data.flip"],
            "resident": settings["data.resident"],
        }
    if stage == "finetune":
        file = settings["finetune.deepspeed_config"]
        inputs |= {
            "labels": manifest["fingerprint"],
            "parts": [part for part, used in uses.items() if used],
            "gradient_clipping": json.loads(Path(file).read_bytes()).get("gradient_clipping", 0)
            if file
            else 0,
        }
        stored = frozen or uses["beta_term"] or uses["calibration"]
        reads |= {"embed": stored, "audit": uses["audit"], "calibrate": uses["calibration"]}
    for read in filter(reads.get, reads):
        holder = Path((read == "pretrain" and settings["pretrain.reuse"]) or run)
        inputs[f"{read} stage"] = layout.read_json(holder / read / RECORD_FILE)["fingerprint"]
    return inputs
