# The paper's CIFAR-10 setting. Make the dataset with `rcal pack` and `rcal derive`.
# On a GPU, add runtime.compile=true.
data: {image_size: 32, resident: true}
model: {name: resnet32}
parts: {strong_augmentation: true}
pretrain: {epochs: 1000, batch_size: 256, lr: 0.06, weight_decay: 5e-4, queue_size: 4096}
finetune: {epochs: 100, batch_size: 128}
