# Table 4 of the EgoAdapt paper: modalities and backbones. Section 4.7.1 follows QuAVF's set-up for one modality, and
# TalkNet's cross-attention and self-attention for two. The last row is also the first of Table 6: EgoAdapt with none of
# its three modules. TalkNet's own front end is trained, so its rows put its temporal network on CLIP's lip features.
head: egoadapt
settings: {preset: paper, vstr: false, psa: false, vmma: none}
unit: frame              # the paper defines its task per frame, and states no other unit
unknown_speakers: true   # as Ego4D's baseline and QuAVF, which it compares with
seeds: [0, 1, 2]
rows:
  - {name: ViT, head: quavf, settings: {face: clip, audio: none}, published: {accuracy: 67.25, map: 62.51}}
  - {name: Whisper, head: quavf, settings: {face: none}, published: {accuracy: 75.64, map: 77.55}}
  - {name: ViT and WavLM, settings: {audio: wavlm}, published: {accuracy: 72.69, map: 72.96}}
  - {name: TalkNet and WavLM, head: talknet, settings: {audio: wavlm}, published: {accuracy: 72.52, map: 72.59}}
  - {name: TalkNet and Whisper, head: talknet, published: {accuracy: 73.65, map: 77.51}}
  - {name: ViT and Whisper, published: {accuracy: 75.33, map: 77.21}}
