name: sft
run_dir: run
seed: 0
step: null
sample: null
model:
  name: model
  revision: null
  adapter: null
  trust_remote_code: false
  chat_template: null
  template_args: {}
  attention: auto
  dropout: 0.0
  gradient_checkpointing: auto
  lean_layers: true
  compile: auto
  quantize: null
  freeze: []
  add_tokens: []
  config: {}
lora:
  enabled: false
  rank: 16
  alpha: 32.0
  dropout: 0.0
  target_modules: null
  options: {}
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
    weight: null
  encoding: null
  filter: null
  format:
    prompt: null
    response: null
  fraction: null
  max_rows: null
  sources: {}
  transform: {}
  dedupe: false
  decontaminate: []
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
  val_revision: null
  val_max_samples: null
  exclude: []
batch:
  tokens_per_step: 16384
  tokens_per_micro_batch: auto
  length_buckets: null
  weight_by: effective
packing:
  strategy: bfd
  allow_split: false
  share_prefixes: auto
  require: false
trainer:
  strategy: auto
  accelerator: auto
  devices: null
  num_nodes: null
  shard_size: null
  context_parallel: 1
  cpu_offload: false
  precision: 32-true
  memory_limit_gib: null
  deterministic: false
  max_steps: null
  max_tokens: null
  epochs: null
  val_every_steps: 100
  profiler: null
  timeout_minutes: 30.0
optimizer:
  _target_: torch.optim.AdamW
  lr: 2.0e-05
  weight_decay: 0.0
  max_grad_norm: 1.0
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-08
  arguments: {}
scheduler:
  name: cosine
  warmup_steps: null
  warmup_ratio: null
  min_lr_ratio: 0.1
  decay_fraction: 0.2
checkpoint:
  every_steps: null
  every_minutes: 30.0
  keep: 2
  keep_best: true
  background: false
  resume_from: null
logger:
  name: none
  project: null
  entity: null
  send_text: true
  report: true
  generations: 4
prepare:
  weights: false
loss: {}
callbacks: {}
loggers: {}
preview:
  samples: '5'
profile:
  group_by: []
  gpu: null
  price_per_hour: null
verify:
  packs: 2
  at_start: true
evaluate:
  max_samples: null
  max_new_tokens: 128
  batch_size: 32
  metrics:
  - exact_match
  temperature: 0.0
  top_p: 1.0
  num_answers: 1
  k:
  - 1
  allow_code_execution: false
  timeout_seconds: 10.0
  memory_mib: 2048
export:
  checkpoint: null
  dtype: null
  path: null
  hub_id: null
  hub_private: true
  check: true
  merge_lora: true
