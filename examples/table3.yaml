# Table 3 of the EgoAdapt paper, on val: EgoAdapt beside its baselines. Its EgoT2 row (66.07 and 60.80) is left out.
unit: frame              # the paper defines its task per frame, and states no other unit
unknown_speakers: true   # as Ego4D's baseline and QuAVF, which it compares with
seeds: [0, 1, 2]
rows:
  - {name: Random guess, head: random, published: {accuracy: 33.44, map: 53.82}}
  - {name: Bi-LSTM, head: bilstm, settings: {preset: paper}, published: {accuracy: 64.31, map: 56.50}}
  - {name: QuAVF, head: quavf, settings: {preset: paper}, published: {accuracy: 71.80, map: 71.20}}
  - name: EgoAdapt
    head: egoadapt
    settings: {preset: paper, pose: sixdrepnet, vmma_threshold: adaptive}
    published: {accuracy: 81.14, map: 84.83}
