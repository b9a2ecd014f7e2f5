# About 5.9 million pairs, for GPUs.
train: [wmt17/train.en, wmt17/train.de]
valid: [wmt17/valid.en, wmt17/valid.de]
out: runs/wmt17
preset: base
vocab: {size: 32000}
max_length: 256
epochs: 12
batch_tokens: 32768
model: {dropout: 0.1}
decoding: {beam: 6, length_penalty: 0.6}
