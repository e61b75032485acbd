# Stages depend on a fingerprint of the raw files and on a format number, not on those files or on
# code: a clone without raw data keeps the shards that it pulled, and an edit rebuilds nothing.
# The index is an output of its own, so that training can depend on it and stream the shards.
vars:
  - datasets.yaml
  - ../params.yaml:shards
  - format: 1

stages:
  # The locks give an empty folder for each output that is not built yet, so that `dvc pull` passes.
  # This output takes that folder to the remote even when only this file's stages are pushed.
  empty:
    cmd: mkdir -p index/_empty
    outs: [index/_empty]

  simulate:
    foreach: ${simulated}
    do:
      wdir: ..
      cmd: python -m stages.simulate ${format}
      deps: [data/checked]
      params: [simulator, shards.patches, shards.jpeg_quality]
      outs: [data/shards/demo/original, data/index/demo/original]

  pack:
    foreach: ${registered}
    do:
      wdir: ..
      cmd: python -m stages.pack ${format} ${item}
      deps:
        - data/checked
        - data/sources/${item}.json
      params: [shards.patches, shards.jpeg_quality]
      outs:
        - data/shards/${item}/original
        - data/index/${item}/original

  subsample:
    foreach: ${full}
    do:
      wdir: ..
      cmd: python -m stages.subsample ${format} ${item}
      deps:
        - data/index/${item}/original
      params: [shards.patches]
      outs:
        - data/shards/${item}_small/original
        - data/index/${item}_small/original

  normalize:
    matrix:
      dataset: ${datasets}
      variant: ${shards.variants}
    wdir: ..
    cmd: python -m stages.normalize ${format} ${item.dataset} ${item.variant}
    deps:
      - data/index/${item.dataset}/original
      - data/watched/reference
    params: [shards.reference, shards.jpeg_quality]
    outs:
      - data/shards/${item.dataset}/${item.variant}
      - data/index/${item.dataset}/${item.variant}
