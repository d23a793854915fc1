# From scratch on a long-tailed CIFAR of about 12,000 images. It takes an hour and a half on one core without bf16.
data: {image_size: 32, train_size: 24, resident: true}
model: {name: convnet6}
pretrain: {epochs: 80, batch_size: 128, lr: 0.12, weight_decay: 5e-4, queue_size: 4096, min_crop_area: 0.35}
finetune: {epochs: 36, batch_size: 64}
