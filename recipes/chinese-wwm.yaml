# BERT's shape with whole-word masks, on Chinese Wikipedia, for GPUs.
task: mlm
train: zhwiki/train.jsonl
out: runs/chinese-wwm
preset: bert-base
vocab: {path: google-bert/bert-base-chinese}
max_length: 512
epochs: 10
batch_tokens: 65536
optimizer: {name: adamw, lr: 4e-4, weight_decay: 0.01}
