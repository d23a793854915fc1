"""The rates and weight decays of fine-tuning, where the settings leave them open."""

from torch import nn

from rcal_dist.config import Config
from rcal_dist.models.classifier import Classifier
from rcal_dist.training.optimizer import ParamGroup, filter_length, has_batch_norm

USUAL_HEAD_LR = {"sgd": 0.2, "adam": 0.003}
ADAPTER_LR, TRANSFORMER_LR = {"sgd": 0.01, "adam": 3e-4}, {"sgd": 1e-3, "adam": 1e-5}
STABLE_SGD_BATCH = 64


def param_groups(config: Config, model: Classifier, num_images: int) -> list[ParamGroup]:
    settings, optimizer, decay = config.finetune, config.finetune_optimizer, config.finetune.head_weight_decay
    decay = _head_prior_precision(config) / num_images if decay is None else decay
    # On a small batch, SGD diverges at the usual rates.
    damping = min(settings.batch_size / STABLE_SGD_BATCH, 1) if optimizer == "sgd" else 1
    head = ParamGroup(model.head, settings.head_lr or damping * USUAL_HEAD_LR[optimizer], decay)
    if settings.head_only:
        return [head]
    rate = settings.backbone_lr or damping * _usual_backbone_lr(config, model.encoder)
    return [ParamGroup(model.encoder, rate, settings.weight_decay), head]


def _head_prior_precision(config: Config) -> float:
    """On fixed features, only decay keeps the head from learning the wrong labels that no audit has removed.

    It pulls towards the class prior, so it can be stronger still where the classes are balanced.
    """
    if config.uses("audit") or not config.finetune.head_only:
        return 6.4
    return 100 if config.uses("calibration") or config.uses("balanced_loss") else 25


def _usual_backbone_lr(config: Config, encoder: nn.Module) -> float:
    """The more a backbone already knows, the less it should move."""
    adam = config.finetune_optimizer == "adam"
    if config.finetune.adapter_rank:
        return ADAPTER_LR[config.finetune_optimizer]
    if config.has_given_weights and not has_batch_norm(encoder):
        return TRANSFORMER_LR[config.finetune_optimizer]
    if config.has_given_weights:
        return (1e-4 if adam else 0.01) * min(filter_length(encoder), 10)
    if adam:
        return 1e-3
    return 0.1 if config.starts_from_scratch else 0.05
