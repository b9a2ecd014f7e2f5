task: translation
train:
- pairs.tsv
mixing: size
out: f2
encoding: utf-8
max_length: 512
overlong: filter
strict: true
subword_sampling: 0.1
preset: tiny
steps: 4
batch_tokens: 128
micro_batch_tokens: 4096
label_smoothing: 0.1
weight_smoothing: 0.1
seed: 1
device: cpu
processes: 1
parallel: data
compile: false
precision: fp32
log_every: 1
valid_every: 100
save_every: 100
keep_checkpoints: 3
vocab:
  kind: bpe
  size: 300
model:
  stacks: encoder-decoder
  layers: 1
  width: 8
  heads: 2
  ffn: 16
  activation: gelu
  gated: true
  norm: rms
  norm_place: sandwich
  norm_eps: 1e-06
  embedding_norm: false
  scale_embeddings: true
  positions: rotary
  bias: false
  output_transform: false
  output_bias: false
  tied: all
  zero_start: false
  init: small
  dropout: 0.0
  attention_dropout: 0.0
  ffn_dropout: 0.0
optimizer:
  name: muon
  lr: 0.02
  betas:
  - 0.85
  - 0.96
  eps: 1e-09
  weight_decay: 0.5
  clip: 1.0
schedule:
  name: linear
  warmup: 0
validation:
  metrics:
  - loss
  patience: 10
  beam: 1
  held_out: 2
decoding:
  beam: 4
  length_penalty: 1.0
  length_ratio: 2.2
  split_sentences: true
  piece_length: 101
