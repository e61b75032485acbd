# Every setting that changes a result; histodg's docs/reference/settings.md explains each.
# A null takes a value that suits the dataset, which each sweep prints. A value that you set wins.

dataset: demo  # the first `histodg add` puts its own here
algorithms: null  # such as [ERM, CORAL]; `histodg algorithms` lists them

# A few large sites are held out in turn, and others are dealt into five folds.
domains:
  folds: null  # another number of folds
  # Name domains to fix their roles instead.
  train: []
  validate: []
  test: []

sweep:
  draws: null
  trials: null
  leave_one_domain_out: false

split:
  by: null  # group or patch
  validation: 0.2

train:
  backbone: null  # null is facebook/dinov2-small, and for the demo an untrained network
  input_size: null
  standardize: null
  frozen: null  # false fine-tunes the backbone
  views: 3
  pooling: attention
  bag_size: 512
  steps: null
  eval_every: null
  balance_classes: null
  borders: null
  zero_head: null
  ssl_weights: null
  # The rest is how the machine is used.
  processes: 1
  runs_per_gpu: 1
  loader_workers: null
  cache_gb: null
  keep_weights: false
  precision: auto
  augment_on: auto
  compile: auto
  capture: auto
  checkpoint_activations: false

# A value set here is not searched. Any name from `histodg algorithms` may be added.
hparams:
  lr: null
  head_lr: null
  weight_decay: null
  dropout: null
  batch_size: null
  penalty_weight: null
  warmup_steps: null

# Other search ranges, such as `lr: {pow10: [-5, -4]}`.
search: {}

report:
  selection: training-domain
  metric: null  # such as auroc, balanced_accuracy, c_index, spearman or kappa
  summary: null  # overall or average
  select_by: null
  part: null  # all or in
  by: sample  # or group: one score a patient
  ensemble: null  # or draws, trials, methods

# Models for `dvc repro` to fit, as in `model: Blend` for model.safetensors.
models: {}

shards:
  patches: 1000
  jpeg_quality: null
  reference: null
  variants: [macenko]

# Where shards that are not in the workspace are cached on their way from the remote.
stream:
  cache_gb: 20
  folder: null

simulator:
  seed: 0
  sites: 4
  slides: 10
  patches: 60
  size: 32
  covariate: 1.0
  prior: 0.0
  posterior: 0.0
  class_conditional: 0.0
