# The paper's WebVision-50 setting. Pack with `--subset 50 --short-side 320`.
data: {image_size: 299, crop_fraction: 0.934}
model: {name: inception_resnet_v2}
pretrain: {epochs: 200, batch_size: 256}
finetune: {epochs: 100, batch_size: 64, weight_decay: 1e-4, crop: resized}
