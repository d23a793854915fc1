# The paper's Clothing1M setting, with no clean training or validation data. Pack with `--short-side 256`.
data: {image_size: 224, crop_fraction: 0.875}
model: {name: resnet50}
pretrain: {epochs: 100, batch_size: 256}
finetune: {epochs: 20, batch_size: 256, optimizer: adam, backbone_lr: 1e-3, head_lr: 1e-3, weight_decay: 0, crop: resized}
