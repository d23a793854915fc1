"""Carry a run's log to one MLflow run, from where the last delivery ended."""

import itertools
import json
import os
import select
import sys
import uuid
from pathlib import Path
from typing import Any

from rcal_dist import atomic
from rcal_dist.distributed import preemption
from rcal_dist.layout import CONFIG_FILE, EVENTS_FILE, LOG_FILE, read_records
from rcal_dist.redaction import redact

SECONDS_BETWEEN_DELIVERIES = 5
# MLflow's limits for one request and one value.
MOST_METRICS, MOST_PARAMS, LONGEST_VALUE = 1000, 100, 6000
CLIENT_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "5",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def connect(uri: str) -> Any:
    """An MLflow client that fails quickly, where the default would retry for minutes."""
    for name, value in CLIENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    import mlflow

    mlflow.set_tracking_uri(uri)
    if (file := _sqlite_file(uri)) and not file.exists():
        # Built aside, because a store whose schema two jobs or a kill have left half made never opens again.
        with atomic.locked(file.with_name(f".{file.name}.lock")):
            if not file.exists():
                from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

                with atomic.replacing(file) as temporary:
                    artifacts = (file.parent / "mlartifacts").as_uri()
                    SqlAlchemyStore(f"sqlite:///{temporary}", artifacts)
    return mlflow.MlflowClient(uri)


def deliver(folder: Path, uri: str, experiment: str) -> None:
    client = connect(uri)
    with atomic.locked(folder / "tracking" / "lock"):
        delivery = _Delivery(client, folder, uri, experiment)
        # Read first, so that the status it may hold never arrives ahead of the metrics before it.
        events = read_records(folder / EVENTS_FILE, delivery.state["events"])
        delivery.send_metrics()
        for event, offset in events:
            delivery.send_event(event)
            delivery.note(events=offset)


class _Delivery:
    def __init__(self, client: Any, folder: Path, uri: str, experiment: str) -> None:
        self.client, self.folder = client, folder
        # Each store gets the whole log.
        self.path, of_release_0_1 = (
            folder / "tracking" / f"{uuid.uuid5(uuid.NAMESPACE_URL, f'{store} {experiment}')}.json"
            for store in (redact(uri), uri)
        )
        if of_release_0_1.exists():
            of_release_0_1.rename(self.path)
        if not self.path.exists():
            atomic.write_json(
                self.path, {"token": uuid.uuid4().hex, "run_id": None, "metrics": 0, "events": 0}
            )
        self.state = json.loads(self.path.read_bytes())
        if self.state["run_id"] is None:
            self.note(run_id=self._find_or_create_run(uri, experiment))
        self.run_id = self.state["run_id"]

    def note(self, **progress: Any) -> None:
        self.state |= progress
        atomic.write_json(self.path, self.state)

    def send_metrics(self) -> None:
        from mlflow.entities import Metric

        records = iter(read_records(self.folder / LOG_FILE, self.state["metrics"]))
        while some := list(itertools.islice(records, MOST_METRICS // 20)):
            metrics = [
                Metric(f"{record['stage']}/{name}", float(value), int(1000 * record["time"]), record["step"])
                for record, _ in some
                for name, value in record.items()
                if name not in ("stage", "step", "time")
            ]
            self.client.log_batch(self.run_id, metrics=metrics)
            self.note(metrics=some[-1][1])

    def send_event(self, event: dict[str, Any]) -> None:
        if "settings" in event:
            settings = {key: redact(v) if isinstance(v, str) else v for key, v in event["settings"].items()}
            self._send_settings(settings, event["attempt"])
        elif event.get("artifact") == CONFIG_FILE:  # It may be the user's own, with a password.
            text = (self.folder / CONFIG_FILE).read_text(encoding="utf-8")
            self.client.log_text(self.run_id, redact(text), CONFIG_FILE)
        elif "artifact" in event:
            if (file := self.folder / event["artifact"]).exists():
                self.client.log_artifact(self.run_id, str(file), event["artifact"].rpartition("/")[0] or None)
        elif event["status"] == "RUNNING":
            self.client.update_run(self.run_id, status="RUNNING")
        else:
            self.client.set_terminated(self.run_id, event["status"])

    def _send_settings(self, settings: dict[str, Any], attempt: int) -> None:
        """Parameters cannot change, so a later value becomes a `changed.` tag. The file has all, uncut."""
        from mlflow.entities import Param

        first = self.client.get_run(self.run_id).data
        values = {key: str(value)[:LONGEST_VALUE] for key, value in settings.items()}
        new = iter([Param(key, value) for key, value in values.items() if key not in first.params])
        while some := list(itertools.islice(new, MOST_PARAMS)):
            self.client.log_batch(self.run_id, params=some)
        for key, value in values.items():
            if first.tags.get(f"changed.{key}", first.params.get(key, value)) != value:
                self.client.set_tag(self.run_id, f"changed.{key}", value)
        self.client.log_dict(self.run_id, settings, f"settings/{attempt}.json")

    def _find_or_create_run(self, uri: str, name: str) -> str:
        """The token finds a run that was created although the answer never came."""
        if found := self.client.get_experiment_by_name(name):
            experiment = found.experiment_id
        else:
            file = _sqlite_file(uri)
            try:
                experiment = self.client.create_experiment(
                    name, file and (file.parent / "mlartifacts").as_uri()
                )
            except Exception:
                if not (found := self.client.get_experiment_by_name(name)):  # Unless another job was first.
                    raise
                experiment = found.experiment_id
        token = self.state["token"]
        runs = self.client.search_runs([experiment], f"tags.rcal_token = '{token}'")
        run = (
            runs[0]
            if runs
            else self.client.create_run(experiment, tags={"rcal_token": token}, run_name=self.folder.name)
        )
        return run.info.run_id


def _sqlite_file(uri: str) -> Path | None:
    return Path(uri.removeprefix("sqlite:///")).absolute() if uri.startswith("sqlite:///") else None


def main(folder: Path, experiment: str) -> int:
    """Deliver every few seconds, and a last time when the job writes to our input or dies."""
    preemption.ignore_signals()
    os.nice(5)

    def job_has_ended(seconds: float) -> bool:
        return bool(select.select([sys.stdin], [], [], seconds)[0])

    last = job_has_ended(0)
    while True:
        try:
            deliver(folder, os.environ["MLFLOW_TRACKING_URI"], experiment)
        except Exception as error:  # Whatever is wrong with the store, the log keeps.
            print(redact(f"{type(error).__name__}: {error}"), flush=True)
            if job_has_ended(0):
                return 1
        else:
            if last:
                return 0
        last = job_has_ended(SECONDS_BETWEEN_DELIVERIES)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2]))
