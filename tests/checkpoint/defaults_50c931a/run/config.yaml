name: sft
run_dir: run
seed: 0
step: null
sample: null
model:
  name: model
  revision: null
  trust_remote_code: false
  chat_template: null
  template_args: {}
  attention: auto
  dropout: 0.0
  gradient_checkpointing: false
  lean_layers: true
  compile: false
lora:
  enabled: false
  rank: 16
  alpha: 32.0
  dropout: 0.0
  target_modules: null
data:
  path: chats.jsonl
  kind: records
  config: null
  split: null
  revision: null
  domain: null
  system: null
  raw: false
  columns:
    messages: null
    prompt: null
    input: null
    response: null
    reasoning: null
    system: null
    tools: null
    text: null
    domain: null
    id: null
    group: null
  sources: {}
  max_length: 2048
  overflow: drop
  max_dropped_fraction: 0.2
  bad_rows: error
  train_on: assistant
  train_on_eos: true
  special_tokens: escape
  cache_dir: null
  val_fraction: 0.02
  val_path: null
  val_max_samples: null
  exclude: []
batch:
  tokens_per_step: 16384
  tokens_per_micro_batch: null
  length_buckets: null
  weight_by: effective
packing:
  strategy: bfd
  allow_split: false
  share_prefixes: auto
  require: false
trainer:
  strategy: auto
  devices: null
  num_nodes: null
  shard_size: null
  precision: 32-true
  deterministic: false
  max_steps: null
  max_tokens: null
  epochs: null
  val_every_steps: 100
  timeout_minutes: 30.0
optimizer:
  lr: 2.0e-05
  weight_decay: 0.0
  max_grad_norm: 1.0
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-08
scheduler:
  name: cosine
  warmup_steps: null
  min_lr_ratio: 0.1
  decay_fraction: 0.2
checkpoint:
  every_steps: null
  every_minutes: 30.0
  keep: 2
  keep_best: true
  resume_from: null
logger:
  name: none
  project: null
  entity: null
  send_text: true
  report: true
  generations: 4
preview:
  samples: '5'
profile:
  group_by: []
verify:
  packs: 2
  at_start: true
evaluate:
  max_samples: null
  max_new_tokens: 128
  batch_size: 32
export:
  checkpoint: null
  dtype: null
  merge_lora: true
