# A head on a frozen DINOv2: minutes on a laptop. The weights come from the Hugging Face hub.
data: {image_size: 168}
model: {name: vit_small_patch14_dinov2.lvd142m, pretrained: true}
text: {enabled: true}
pretrain: {epochs: 0}
finetune: {freeze_backbone: true}
