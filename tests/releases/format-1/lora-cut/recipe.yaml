model: /srv/format-1/base
output: lora-cut
seed: 5
precision: fp32
attention: auto
sliding_window: keep
trust_remote_code: false
rope: {type: yarn, factor: 4.0}
tune: {method: lora, rank: 2, dropout: 0.1}
data:
  source: [text.jsonl]
  split: train
  validation_split: validation
  repeat: false
optimizer:
  clip: 5.0
  betas: [0.9, 0.999]
  eps: 0.0001
  weight_decay: 0.0
parallel: {queue: 2, timeout: 1800.0, restarts: 3}
memory: {recompute: auto, frozen: auto}
checkpoint: {every: 4, keep: 1}
eval:
  enabled: true
  seed: 0
  short_len: 32
  short_windows: 4
  long_windows: 1
  lengths: [256]
  samples: 2
stages:
- seq_len: 48
  batch: 2
  loss: {relation: 1.0, logit: 2.0, lm: 0.5, hidden: 3.0}
  relation_weights: {q: 1.0, k: 1.0, v: 1.0}
  layers: final
  long_teacher: {allow_out_of_range: false}
  skip: {share: 0.5, gaps: 2}
  echo: {per_4k: 200.0, min_len: 2, max_len: 5, lookalikes: 2, weight: 3.0}
  steps: 10
  lr: 0.001
  warmup: 4
  final_lr_ratio: 0.1
  mix: []
- seq_len: 100
  batch: 1
  loss: {relation: 1.0, logit: 0.0, lm: 0.0, hidden: 0.0}
  relation_weights: {q: 1.0, k: 1.0, v: 1.0}
  layers: final
  long_teacher: {allow_out_of_range: false}
  steps: 6
  lr: 0.0005
  warmup: 4
  final_lr_ratio: 0.1
  mix:
  - seq_len: 20
    batch: 1
    loss: {relation: 0.0, logit: 1.0, lm: 0.0, hidden: 0.0}
    relation_weights: {q: 1.0, k: 1.0, v: 1.0}
    layers: final
    long_teacher: {allow_out_of_range: false}
    skip: {share: 1.0, gaps: 2}
