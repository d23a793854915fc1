# All of WebVision 1.0: 2.4 million images in 1,000 classes, for 8 GPUs or more.
data: {image_size: 224, crop_fraction: 0.875}
model: {name: resnet50}
pretrain: {epochs: 100, batch_size: 1024}
finetune: {epochs: 60, batch_size: 1024, backbone_lr: 0.04, weight_decay: 1e-4, crop: resized, mixup_alpha: 0.2, zero_stage: 1}
