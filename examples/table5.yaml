# Table 5 of the EgoAdapt paper: the forms of VMMA.
# The paper prints 77.40 and 79.37 for no prompt here, and 78.57 and 83.99 for the same model in Table 6.
head: egoadapt
settings: {preset: paper, pose: sixdrepnet}
unit: frame              # the paper defines its task per frame, and states no other unit
unknown_speakers: true   # as Ego4D's baseline and QuAVF, which it compares with
seeds: [0, 1, 2]
rows:
  - {name: No prompt, settings: {vmma: none}, published: {accuracy: 77.40, map: 79.37}}
  - {name: Fine-grained, settings: {vmma: fine}, published: {accuracy: 81.66, map: 84.53}}
  - {name: Coarse adaptive, settings: {vmma_threshold: adaptive}, published: {accuracy: 81.14, map: 84.83}}
  - {name: Coarse 20%, settings: {vmma_threshold: 0.2}, published: {accuracy: 80.29, map: 84.07}}
  - {name: Coarse 50%, settings: {vmma_threshold: 0.5}, published: {accuracy: 78.18, map: 83.73}}
  - {name: Coarse 70%, settings: {vmma_threshold: 0.7}, published: {accuracy: 78.01, map: 83.50}}
