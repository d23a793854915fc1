# The most accurate preset: a larger DINOv2 at its own size. It wants a GPU, or patience.
data: {image_size: 224}
model: {name: vit_base_patch14_dinov2.lvd142m, pretrained: true}
pretrain: {epochs: 0}
finetune: {freeze_backbone: true}
