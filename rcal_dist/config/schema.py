"""The sections of the settings, with each type, default and meaning. docs/settings.md is made from them."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
)
from pydantic import NonNegativeInt as Count
from pydantic import PositiveInt as Positive

Location = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
Source = Path | str  # Text is a URL.
Fraction = Annotated[float, Field(ge=0, le=1)]


def _listed(value: object) -> object:
    return [value] if isinstance(value, str | Path) else value


def _source(value: object) -> object:
    if isinstance(value, list | tuple):
        sources = tuple(dict.fromkeys(map(_single_source, value)))
        if not sources:
            raise ValueError("the list is empty")
        return sources if len(sources) > 1 else sources[0]
    return _single_source(value)


def _single_source(value: object) -> Source:
    if not isinstance(value, str | Path):
        raise ValueError("expected a path or a URL")
    text = str(value).removeprefix("file://")
    return text if "://" in text else Path(text).expanduser().absolute()


def _image_size(pixels: int) -> int:
    if 0 < pixels < 8:
        raise ValueError("it must be at least 8")
    return pixels


Sources = Annotated[Source | tuple[Source, ...], BeforeValidator(_source)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)


class Parts(Section):
    """A switch for each part of the method. One that is left unset follows the recipe."""

    contrastive: bool | None = None
    """MoCo pretraining (the paper's CL)."""
    calibration: bool | None = None
    """Train the head on features sampled from calibrated Gaussians (DC)."""
    beta_term: bool | None = None
    """Penalise the distance between an image's feature and its pretrained embedding (REG)."""
    mixup: bool | None = None
    """Mixup: train on weighted sums of two images and of their labels."""
    two_optimizers: bool | None = None
    """Give the sampled features an optimizer of their own, and take the paper's rates and schedule."""
    balanced_loss: bool | None = None
    """Logit adjustment: add the log class prior to the logits in training."""
    audit: bool | None = None
    """Weight labels by the audit's trust in them, and take the prior and the Gaussians from trusted ones."""
    pseudo_labels: bool | None = None
    """Train doubtful images towards the class that the audit or the teacher suggests."""
    prototypes: bool | None = None
    """Average the trained head with a nearest-class-mean classifier."""
    teacher: bool | None = None
    """Let an averaged teacher revise the audit as the backbone trains. Unset: not from given weights."""
    strong_augmentation: bool | None = None
    """Also rotate and shear training images, and grey out a square. It pays on a long schedule."""


class Data(Section):
    """The datasets, and how images are read."""

    train: Sources
    """A dataset, or anything that `rcal pack` or `rcal index` takes, or a list of them."""
    test: Sources | None = None
    """The same, to score the model on. It never steers training. Unset: the score is estimated."""
    extra_tests: Annotated[tuple[Sources, ...], BeforeValidator(_listed)] = ()
    """More test sets, each reported under the last part of its path."""
    decisions: Location | None = None
    """Another run's or audit's `decisions.sqlite`. Each job adds what is new in it to the run's own."""
    use_decisions: bool = True
    """Apply the run's decisions from `rcal review` to `data.train`."""
    class_map: Location | None = None
    """A table `from,to` that renames and merges classes, in every source. An empty `to` drops one."""
    classes: Location | None = None
    """A file of class names, one a line, for classes that have no labelled image yet."""
    label_column: str | None = None
    """The labels' column or field in `data.train`, if that is not yet a dataset. Unset: `label`."""
    group_column: str | None = None
    """A column or field of `data.train` whose rows belong together: a patient, a video, a product."""
    split: str | None = None
    """Which of its splits to take, such as `train` or `train+val`."""
    test_label_column: str | None = None
    """The labels' column or field in the test sets."""
    test_split: str | None = None
    """Which of their splits to take."""
    path_column: str | None = None
    """The column of a table that names the files. Unset: the one that leads to images."""
    image_size: Annotated[int, Field(ge=0, le=2048), AfterValidator(_image_size)] = 224
    """Side of the square that the model sees, in pixels. 0: the size that the backbone was trained at."""
    train_size: Annotated[int, Field(ge=8, le=2048)] | None = None
    """Side of MoCo's crops, in pixels. Smaller is faster. Unset: `data.image_size`."""
    fit: Literal["squash", "crop"] | None = None
    """An image is squashed to a square, or cropped. Unset: squashed, unless `crop_fraction` is below 1."""
    crop_fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Share of the short side that the central crop keeps."""
    flip: bool = True
    """Mirror images at random in training. Switch it off for digits and text."""
    workers: Count | None = None
    """Data loader processes for each rank. Unset: chosen from the cores and the device."""
    resident: bool = False
    """Decode the training set once and keep it on the device. For small sets of small images."""
    cache_dir: Location | None = None
    """Where a node keeps pieces of remote shards. Unset: under the system's temporary folder."""
    cache_gb: PositiveFloat = 20
    """Size limit of that cache, in GB."""
    cache_embeddings: bool = True
    """Keep a frozen backbone's embeddings for other runs, under `RCAL_CACHE_DIR` or `~/.cache/rcal`."""

    @property
    def fitted_by(self) -> Literal["squash", "crop"]:
        return self.fit or ("crop" if self.crop_fraction < 1 else "squash")


class Model(Section):
    """The backbone."""

    name: str = "resnet18"
    """Any timm name, a `transformers` model such as `facebook/dinov2-small`, `resnet32` or `convnet6`."""
    pretrained: bool = False
    """Start from the model's published weights, on the Hugging Face hub."""
    weights: Location | None = None
    """Start from the weights in this safetensors file."""


class Text(Section):
    """Reading the class names, with an image-text model."""

    enabled: bool = False
    """Check each image against its class's name, in the audit. On in `quickstart` and `best`."""
    model: str = "google/siglip2-base-patch16-224"
    """An image-text model from `transformers`: its name on the hub, or its folder."""
    descriptions: Location | None = None
    """A table `label,description`, with any number of rows a class, to use in place of its name."""
    exclude: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    """Phrases for what you do not want, such as `[soup, a packet, a drawing]`."""


class Pretrain(Section):
    """MoCo v2."""

    epochs: Count = 200
    """Passes over the training set. 0 skips the stage."""
    batch_size: Annotated[int, Field(ge=4)] = 256
    """Images a step, over all ranks. On a smaller set, the default or a preset's value is lowered to fit."""
    lr: PositiveFloat = 0.03
    """Peak learning rate at batch 256; it is scaled in proportion to the batch."""
    weight_decay: NonNegativeFloat = 1e-4
    """L2 penalty on weight matrices and kernels."""
    temperature: PositiveFloat = 0.2
    """Temperature of the contrastive loss (τ in the MoCo paper)."""
    key_momentum: Fraction | None = None
    """Momentum of the key encoder's moving average (MoCo's m). Unset: 0.999, or less on a short schedule."""
    queue_size: Positive = 65536
    """Negatives in the queue. It never holds more than there are training images."""
    bn_groups: Annotated[int, Field(ge=2)] = 2
    """Least number of BatchNorm groups in a batch. Each rank makes at least one."""
    min_crop_area: Annotated[float, Field(gt=0, le=1)] = 0.2
    """Smallest fraction of the image's area that a random crop shows."""
    reuse: Location | None = None
    """Another run's folder: take its pretrained backbone in place of this stage."""


class Calibrate(Section):
    """Outlier removal and the class Gaussians."""

    neighbors: Annotated[int, Field(ge=1, le=2000)] = 20
    """Neighbours that the Local Outlier Factor compares an image with (its k)."""
    exact: bool = False
    """Use exact neighbour search in large classes too, where the default is approximate."""
    outlier_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Fraction of each class, by highest LOF, left out of its Gaussian. Unused with `parts.audit`."""
    q: Positive = 3
    """Number of nearest head classes that calibrate a tail class (the paper's q)."""
    gamma: Fraction = 0.1
    """Weight of those head classes in a tail class's mean and covariance (γ)."""
    alpha: NonNegativeFloat = 0.01
    """Added to every entry of a covariance (α), in units of a feature's mean square coordinate."""
    weighting: Literal["distance", "inverse_distance", "uniform"] = "distance"
    """How those head classes are weighted (ω). In the paper, the weight grows with distance."""
    samples_per_class: Positive | None = None
    """Features drawn from each Gaussian. Unset: up to 4,096, by the number of images and classes."""


class Finetune(Section):
    """Training the classifier."""

    epochs: Positive = 30
    """Passes over the training set."""
    batch_size: Annotated[int, Field(ge=2)] = 128
    """Images a step, over all ranks and accumulated passes. It is lowered as `pretrain.batch_size` is."""
    accumulation: Positive = 1
    """Passes that a step is split into, to fit a device's memory."""
    freeze_backbone: bool = False
    """Leave the backbone's weights as they are. Without adapters, the head trains on stored embeddings."""
    adapter_rank: Count = 0
    """Train low-rank adapters (LoRA) of this rank in place of the backbone's weights. 0: no adapters."""
    optimizer: Literal["sgd", "adam"] | None = None
    """SGD with momentum 0.9, or AdamW. Unset: `adam` to train a backbone from given weights, else `sgd`."""
    backbone_lr: PositiveFloat | None = None
    """Peak learning rate of the backbone. Unset: by where its weights come from; see the method's page."""
    head_lr: PositiveFloat | None = None
    """Peak learning rate of the head. Unset: 0.003 with Adam; 0.2 with SGD, or less on a batch under 64."""
    sampled_lr: PositiveFloat = 0.001
    """Constant rate of the second optimizer, which learns from the sampled features."""
    weight_decay: NonNegativeFloat = 5e-4
    """Decay of the backbone's weight matrices and kernels."""
    head_weight_decay: NonNegativeFloat | None = None
    """Decay of the head. Unset: 6.4 / images, or up to 100 / images when frozen without the audit."""
    milestones: tuple[PositiveFloat, ...] = ()
    """Epochs at which the rates fall tenfold. Empty: a cosine, or each fifth with two optimizers."""
    crop: Literal["shift", "resized"] = "shift"
    """Move the central crop by up to an eighth, or take a crop of random area and shape."""
    mixup_alpha: PositiveFloat = 1.0
    """Mixup's weights are drawn from Beta(a, a), with this as a."""
    beta: NonNegativeFloat = 0.5
    """β: weight of the squared distance between a feature and its stored value, at their raw length."""
    sampled_weight: NonNegativeFloat = 1.0
    """Factor on the loss of the sampled features."""
    zero_stage: Annotated[int, Field(ge=0, le=2)] = 0
    """DeepSpeed's ZeRO stage."""
    deepspeed_config: Location | None = None
    """A DeepSpeed JSON file, merged over the generated one."""

    @property
    def head_only(self) -> bool:
        return self.freeze_backbone and not self.adapter_rank


class Estimate(Section):
    """The score of a run that has no `data.test`."""

    enabled: bool = True
    """Estimate the score from the training set's own labels."""
    held_out: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """Share of the images that a backbone or its adapters do not train on, so that they can be scored."""
    verified_at_random: bool | None = None
    """Whether the `verified` images were drawn at random. Unset: yes, unless they differ from the rest."""


class Checkpoint(Section):
    """Saving work in progress. A stop signal always saves."""

    every_steps: Positive = 1000
    """Steps between checkpoints."""


class Runtime(Section):
    """Devices and ranks."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes CUDA when it is there. On a Mac, it embeds on Apple's GPU."""
    precision: Literal["auto", "fp32", "bf16", "int8"] = "auto"
    """`auto`: bf16 if there is any; on most CPUs, int8 for the image-text model. `int8`: a backbone too."""
    compile: bool = False
    """Train the backbone through `torch.compile`."""
    cuda_graphs: bool | None = None
    """On CUDA, replay each training step as one graph. Unset: on one rank, yes."""
    deterministic: bool = False
    """On CUDA, use only kernels that repeat bit for bit. The CPU's always do."""
    timeout_seconds: PositiveFloat = 300
    """How long a rank waits for a silent peer before it ends."""


class Tracking(Section):
    """MLflow. Metrics are always written to the run's folder too."""

    enabled: bool = True
    """Send the run to MLflow."""
    uri: str | None = None
    """The store. Unset: `MLFLOW_TRACKING_URI`, or else `mlflow.db` beside the run's folder."""
    experiment: str = "rcal"
    """The MLflow experiment's name. On Databricks, one that is no absolute path goes under `/Shared/`."""
    log_model: bool = False
    """Log the model in MLflow's own format, ready to register as `runs:/RUN_ID/model`."""
    every_steps: Positive = 50
    """Steps between logged training metrics."""
