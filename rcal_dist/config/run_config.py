"""A run's settings, and what follows from them: the parts that it uses, and the stages that it needs."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PrivateAttr

from rcal_dist.config.recipes import (
    PARTS,
    PARTS_OF_BACKBONE,
    RECIPES,
    SETTINGS_OF_BACKBONE,
    SETTINGS_OF_PARTS,
    Part,
    Recipe,
)
from rcal_dist.config.schema import (
    Calibrate,
    Checkpoint,
    Data,
    Estimate,
    Finetune,
    Location,
    Model,
    Parts,
    Pretrain,
    Runtime,
    Section,
    Text,
    Tracking,
)
from rcal_dist.storage.layout import flatten


class Config(Section):
    """A run."""

    out: Location = Field(Path("runs/rcal"), validate_default=True)
    """The run's folder. All ranks must see it."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds the initial weights, the order of the images and every augmentation."""
    recipe: Recipe = "rcal+"
    """`erm` is plain cross-entropy, `rcal` is the paper, and `rcal+` is ours."""
    parts: Parts = Parts()
    data: Data
    model: Model = Model()
    text: Text = Text()
    pretrain: Pretrain = Pretrain()
    calibrate: Calibrate = Calibrate()
    finetune: Finetune = Finetune()
    estimate: Estimate = Estimate()
    checkpoint: Checkpoint = Checkpoint()
    runtime: Runtime = Runtime()
    tracking: Tracking = Tracking()

    _given: frozenset[str] = PrivateAttr(frozenset())
    _made_from: tuple[Path, ...] = PrivateAttr(())

    @property
    def made_from(self) -> tuple[Path, ...]:
        """The other runs whose settings this job took, and so whose decisions."""
        return self._made_from

    def in_folder(self, out: Path) -> "Config":
        """As a run that is made from this one."""
        moved = self.model_copy(update={"out": out})
        moved._made_from = (self.out, *self.made_from)
        return moved

    def is_given(self, key: str) -> bool:
        """Whether the user set it for this job, so that it must be obeyed or refused.

        A default, a preset's value or a run's earlier setting gives way where it cannot apply.
        """
        return key in self._given

    @property
    def has_given_weights(self) -> bool:
        return bool(self.model.pretrained or self.model.weights)

    @property
    def starts_from_scratch(self) -> bool:
        """Whether the backbone is still random when fine-tuning begins."""
        return not (self.uses("contrastive") or self.has_given_weights)

    @property
    def audits_labels(self) -> bool:
        """The paper's recipe does not train on the audit, but its report shows one."""
        return self.uses("audit") or self.recipe == "rcal"

    @property
    def reads_names(self) -> bool:
        return self.text.enabled and self.audits_labels

    @property
    def learns_from_unlabelled(self) -> bool:
        """A model's own guesses teach it little, so it takes a teacher or the class names."""
        return self.uses("pseudo_labels") and (self.uses("teacher") or self.reads_names)

    @property
    def last_audit(self) -> str:
        return "reaudit" if self.uses("teacher") else "audit"

    @property
    def final_features(self) -> str:
        """The stage that has the embeddings which the finished model makes."""
        return "embed" if self.finetune.head_only else "reembed"

    @property
    def has_balanced_logits(self) -> bool:
        """Whether the model takes all classes to be equally common."""
        return self.uses("balanced_loss") or self.uses("calibration")

    @property
    def pretrains_itself(self) -> bool:
        """Then no other run has its backbone."""
        return self.uses("contrastive") and not self.pretrain.reuse

    @property
    def parts_used(self) -> list[Part]:
        return [part for part in PARTS if self.uses(part)]

    def uses(self, part: Part) -> bool:
        return self.asks_for(part) and not self.lacks_for(part)

    def asks_for(self, part: Part) -> bool:
        switch: bool | None = getattr(self.parts, part)
        if switch is not None:
            return switch
        # With given weights the audit has good features from the start, and a teacher adds only time.
        return part in RECIPES[self.recipe] and not (part == "teacher" and self.has_given_weights)

    def lacks_for(self, part: Part) -> str | None:
        """What a part needs, if these settings do not have it."""
        if part == "contrastive" and not (self.pretrain.epochs or self.pretrain.reuse):
            return "pretrain.epochs above 0"
        if part in PARTS_OF_BACKBONE and self.finetune.head_only:
            return "a backbone that trains (finetune.freeze_backbone=false)"
        if part in ("pseudo_labels", "teacher") and not self.uses("audit"):
            return "parts.audit=true"
        if part == "two_optimizers" and (self.uses("teacher") or not self.uses("calibration")):
            return "parts.calibration=true, and no teacher"
        return None

    @property
    def unused_settings(self) -> list[str]:
        """Those that only a part or a kind of training reads which this run does not have."""
        unused = [key for part, keys in SETTINGS_OF_PARTS.items() if not self.uses(part) for key in keys]
        return [*unused, *SETTINGS_OF_BACKBONE] if self.finetune.head_only else unused

    def batch_size(self, section: Literal["pretrain", "finetune"], images: int) -> int:
        """Unless it was given, one that is too large falls to a power of two, which ranks can share."""
        size: int = getattr(self, section).batch_size
        if size > images and not self.is_given(f"{section}.batch_size"):
            size = 2 ** (images.bit_length() - 1)
        return size

    def run_holding(self, stage: str) -> Path:
        return (stage == "pretrain" and self.pretrain.reuse) or self.out

    def select(self, *names: str, without: Collection[str] = ()) -> dict[str, Any]:
        """The named settings and sections, under dotted keys."""
        return {
            key: value
            for key, value in flatten(self.model_dump(mode="json")).items()
            if {key, key.partition(".")[0]} & set(names) and key not in without
        }
