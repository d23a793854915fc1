# For accuracy before time: a larger DINOv2 at its own size. docs/backbones.md shows how to train it too.
data: {image_size: 224}
model: {name: vit_base_patch14_dinov2.lvd142m, pretrained: true}
text: {enabled: true}
pretrain: {epochs: 0}
finetune: {freeze_backbone: true}
