# BART's shape, noise and optimizer, on WikiText-103, for GPUs.
task: denoising
train: wikitext-103/train.txt
valid: wikitext-103/validation.txt
out: runs/bart-wikitext
preset: bart-base
vocab: {size: 32000}
max_length: 512
epochs: 10
batch_tokens: 65536
optimizer: {name: adamw, lr: 4e-4, weight_decay: 0.01}
