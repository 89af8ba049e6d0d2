# Table 2 of the SICNet paper: the conversational branch, the visual one, and both.
head: sicnet
settings: {preset: paper, face: magface, text: "roberta@context_s=10,tokens=true,transcript.source=whisper"}
unit: utterance
unknown_speakers: true   # the paper's counts of utterances include speaker -1
seeds: [0, 1, 2]
rows:
  - {name: Conversation only, settings: {visual: false}, published: {map: 67.17}}
  - {name: Visual only, settings: {text: none}, published: {map: 63.72}}
  - {name: Both, published: {map: 68.98}}
