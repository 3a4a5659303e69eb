checkpoint: {every: 4, keep: 1}
data: {source: padded.jsonl}
eval: {enabled: false}
model: base
optimizer: {eps: 0.0001}
output: padded
precision: fp32
rope: {factor: 4, type: yarn}
seed: 5
stages:
- batch: 2
  echo: {lookalikes: 2, max_len: 5, min_len: 2, per_4k: 200, weight: 3}
  loss: {hidden: 3, lm: 0.5, logit: 2, relation: 1}
  lr: 0.001
  seq_len: 48
  skip: 0.5
  steps: 10
- lr: 0.0005
  mix:
  - loss: {logit: 1}
    seq_len: 20
    skip: 1
  seq_len: 100
  steps: 6
