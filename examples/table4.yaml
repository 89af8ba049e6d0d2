# Table 4 of the EgoAdapt paper: modalities, with none of VSTR, PSA and VMMA.
# Its three rows with WavLM or TalkNet are left out, as egocache has neither.
head: egoadapt
settings: {preset: paper, vstr: false, psa: false, vmma: none}
seeds: [0, 1, 2]
rows:
  - {name: Visual only (ViT), settings: {audio: none}, published: {accuracy: 67.25, map: 62.51}}
  - {name: Audio only (Whisper), settings: {visual: false}, published: {accuracy: 75.64, map: 77.55}}
  - {name: ViT and Whisper, published: {accuracy: 75.33, map: 77.21}}
