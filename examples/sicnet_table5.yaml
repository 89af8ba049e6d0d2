# Table 5 of the SICNet paper: the four special tokens, and the source of the text.
# Each row reads its own recipe of `roberta`. docs/sicnet.md has the commands that extract them.
head: sicnet
settings: {preset: paper, visual: false}
unit: utterance
unknown_speakers: true   # the paper's counts of utterances include speaker -1
seeds: [0, 1, 2]
rows:
  - name: Dataset's text without tokens
    settings: {text: "roberta@context_s=10,tokens=false,transcript.source=dataset"}
    published: {map: 58.83}
  - name: Dataset's text with tokens
    settings: {text: "roberta@context_s=10,tokens=true,transcript.source=dataset"}
    published: {map: 63.92}
  - name: Whisper's text with tokens
    settings: {text: "roberta@context_s=10,tokens=true,transcript.source=whisper"}
    published: {map: 67.17}
