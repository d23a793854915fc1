"""The parts of the method, and which of them each recipe has."""

from typing import Literal, get_args

Recipe = Literal["erm", "rcal", "rcal+"]
Part = Literal[
    "contrastive",
    "calibration",
    "beta_term",
    "mixup",
    "two_optimizers",
    "balanced_loss",
    "audit",
    "pseudo_labels",
    "prototypes",
    "teacher",
    "strong_augmentation",
]

PARTS: tuple[Part, ...] = get_args(Part)
RECIPES: dict[Recipe, set[Part]] = {
    "erm": set(),
    "rcal": {"contrastive", "calibration", "beta_term", "mixup", "two_optimizers"},
    "rcal+": {"contrastive", "balanced_loss", "audit", "pseudo_labels", "prototypes", "teacher"},
}
PARTS_OF_BACKBONE: set[Part] = {"beta_term", "two_optimizers", "teacher", "strong_augmentation"}

# Settings that have an effect only with a part, and only when the backbone trains.
SETTINGS_OF_PARTS: dict[Part, list[str]] = {
    "calibration": ["finetune.sampled_weight"],
    "beta_term": ["finetune.beta"],
    "mixup": ["finetune.mixup_alpha"],
    "two_optimizers": ["finetune.sampled_lr"],
}
SETTINGS_OF_BACKBONE = [
    "finetune.backbone_lr",
    "finetune.weight_decay",
    "finetune.crop",
    "finetune.accumulation",
    "finetune.zero_stage",
    "finetune.deepspeed_config",
    "estimate.held_out",
]
