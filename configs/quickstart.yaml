# A head on a frozen ImageNet backbone: minutes on a laptop. The weights come from the Hugging Face hub.
data: {image_size: 160}
model: {name: resnet18.a1_in1k, pretrained: true}
pretrain: {epochs: 0}
finetune: {freeze_backbone: true}
