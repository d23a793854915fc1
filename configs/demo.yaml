# What `rcal demo` runs: 28 px digits, in minutes on a CPU.
data: {image_size: 28, flip: false, resident: true}
model: {name: convnet6}
pretrain: {epochs: 18, batch_size: 128, lr: 0.12, min_crop_area: 0.5}
finetune: {epochs: 10, batch_size: 64}
