# data/dvc.yaml makes the shards; these stages train on them and report.
stages:
  check:
    desc: Refuse wrong settings before any work. Its output never changes; it only orders the stages.
    cmd: python -m stages.check
    deps: [data/datasets.yaml, plugins]
    params: [dataset, algorithms, sweep, split, train, hparams, search, report, shards, simulator]
    outs:
      # In git, so that a clone which pulls or streams its shards has it too.
      - data/checked: {cache: false, persist: true}

  watch:
    desc: Note what DVC cannot watch, such as installed code, and weights that may lie anywhere.
    cmd: python -m stages.watch
    always_changed: true
    deps: [data/checked]
    outs:
      - data/watched/code: {cache: false, persist: true}
      - data/watched/design: {cache: false, persist: true}
      - data/watched/reference: {cache: false, persist: true}
      - data/watched/weights: {cache: false, persist: true}

  embed:
    desc: With train.frozen, the backbone's features of every patch. Otherwise nothing.
    cmd: python -m stages.embed
    deps:
      - data/checked
      - data/watched/code
      - data/watched/design
      - data/watched/reference
      - data/watched/weights
      - data/index/${dataset}
      - plugins
    params: [dataset, algorithms, sweep, train, shards.reference, shards.jpeg_quality]
    outs:
      # Not deleted before the stage runs, so that pulled features are kept.
      - data/features: {persist: true}

  train:
    desc: Every run of the chosen algorithms. Finished runs come from the run store.
    cmd: python -m stages.train
    deps:
      - data/checked
      - data/watched/code
      - data/watched/design
      - data/watched/reference
      - data/watched/weights
      - data/index/${dataset}
      - data/features
      - plugins
    params:
      [dataset, algorithms, sweep, split, train, hparams, search, shards.reference, shards.jpeg_quality]
    outs:
      - metrics/runs: {cache: false}
      - metrics/predictions

  report:
    desc: The table of held-out scores.
    cmd: python -m stages.report
    deps: [data/watched/code, data/watched/design, metrics/runs]
    params: [report]
    outs:
      - metrics/table.md: {cache: false}
      - metrics/table.csv: {cache: false}
      - metrics/curves.csv: {cache: false}
    metrics:
      - metrics/summary.json: {cache: false}

  fit:
    foreach: ${models}
    do:
      desc: A model for use, trained on every site. `histodg auto` asks for one.
      cmd: python -m stages.fit ${key}
      deps: [data/watched/code, data/watched/weights, metrics/runs]
      params: [models, dataset, algorithms, sweep, split, train, hparams, search, report]
      outs:
        # Not deleted before the stage runs, so that a failure leaves the last model.
        - ${key}.safetensors: {persist: true}

plots:
  - held_out:
      template: stages/scores.vl.json
      x: domain
      y: {metrics/table.csv: score}
      title: Score on each held-out domain, by report.metric
  - validation_score:
      template: stages/curves.vl.json
      x: step
      y: {metrics/curves.csv: validation_score}
      title: Validation score
  - validation_loss:
      template: stages/curves.vl.json
      x: step
      y: {metrics/curves.csv: validation_loss}
      title: Validation loss
  - training_loss:
      template: stages/curves.vl.json
      x: step
      y: {metrics/curves.csv: training_loss}
      title: Training loss
