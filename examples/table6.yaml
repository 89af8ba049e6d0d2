# Table 6 of the EgoAdapt paper: VSTR, PSA and VMMA, on and off. Its full model has the adaptive threshold.
head: egoadapt
settings: {preset: paper, pose: sixdrepnet}
unit: frame              # the paper defines its task per frame, and states no other unit
unknown_speakers: true   # as Ego4D's baseline and QuAVF, which it compares with
seeds: [0, 1, 2]
rows:
  - {name: None, settings: {vstr: false, psa: false, vmma: none}, published: {accuracy: 75.33, map: 77.21}}
  - {name: VSTR, settings: {psa: false, vmma: none}, published: {accuracy: 78.31, map: 82.60}}
  - {name: PSA, settings: {vstr: false, vmma: none}, published: {accuracy: 77.26, map: 80.15}}
  - {name: VMMA, settings: {vstr: false, psa: false, vmma_threshold: adaptive}, published: {accuracy: 78.36, map: 82.44}}
  - {name: PSA and VMMA, settings: {vstr: false, vmma_threshold: adaptive}, published: {accuracy: 79.55, map: 83.06}}
  - {name: VSTR and VMMA, settings: {psa: false, vmma_threshold: adaptive}, published: {accuracy: 80.67, map: 83.82}}
  - {name: VSTR and PSA, settings: {vmma: none}, published: {accuracy: 78.57, map: 83.99}}
  - {name: All three, settings: {vmma_threshold: adaptive}, published: {accuracy: 81.14, map: 84.83}}
